"""A file for each model family that differs from a plain causal language model."""

from typing import Any

import transformers

from trainmaster_trainer.models.families.base import Family
from trainmaster_trainer.models.families.bert import Bert, MegatronBert
from trainmaster_trainer.models.families.mamba import Mamba
from trainmaster_trainer.models.families.multimodal import Multimodal
from trainmaster_trainer.models.families.roberta import Roberta
from trainmaster_trainer.models.families.vision import Gemma3, QwenVision, Vision

__all__ = ["Family", "family_of"]
_FAMILIES: dict[str, Family] = {"bert": Bert(), "megatron-bert": MegatronBert()}
_FAMILIES |= dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), Roberta())
_FAMILIES |= dict.fromkeys(("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"), Mamba())
_FAMILIES |= dict.fromkeys(("idefics3", "smolvlm", "llava", "mistral3"), Vision()) | {"gemma3": Gemma3()}
_FAMILIES |= dict.fromkeys(
    ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenVision()
)


def family_of(config: Any) -> Family:
    if "text_config" in config.sub_configs and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return _FAMILIES.get(config.model_type) or Multimodal()
    return _FAMILIES.get(config.model_type) or Family()
