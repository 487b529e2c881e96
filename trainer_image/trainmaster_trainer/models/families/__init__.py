"""A file for each model family that differs from a plain causal language model."""

from typing import Any

from trainmaster_trainer.models.families.base import Family
from trainmaster_trainer.models.families.bert import Bert, MegatronBert
from trainmaster_trainer.models.families.roberta import Roberta

__all__ = ["Family", "family_of"]
_FAMILIES: dict[str, Family] = {"bert": Bert(), "megatron-bert": MegatronBert()}
_FAMILIES |= dict.fromkeys(("roberta", "xlm-roberta", "camembert"), Roberta())


def family_of(config: Any) -> Family:
    return _FAMILIES.get(config.model_type) or Family()
