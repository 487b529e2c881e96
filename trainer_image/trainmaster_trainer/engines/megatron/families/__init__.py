"""The model families that Megatron trains."""

from typing import Any

from trainmaster_trainer.engines.megatron.families.base import MegatronFamily, unsupported
from trainmaster_trainer.engines.megatron.families.bert import Bert
from trainmaster_trainer.engines.megatron.families.gpt2 import Gpt2
from trainmaster_trainer.engines.megatron.families.llama import Llama

_FAMILIES = {
    "llama": Llama(),
    "qwen2": Llama(has_qkv_bias=True),
    "gpt2": Gpt2(),
    "bert": Bert(is_post_norm=True),
    "megatron-bert": Bert(is_post_norm=False),
}


def megatron_family(config: Any) -> MegatronFamily:
    if config.model_type not in _FAMILIES:
        raise unsupported(f"{config.model_type} model")
    return _FAMILIES[config.model_type]
