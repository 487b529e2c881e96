"""What it takes to build a model family from Megatron's layers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.engines.megatron.naming import WeightMap

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_ACTIVATIONS: dict[str, Any] = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}
_ACTIVATIONS |= dict.fromkeys(TANH_GELUS, partial(F.gelu, approximate="tanh"))


def unsupported(what: str) -> Failure:
    return Failure(Reason.UNSUPPORTED_MODEL, f"spec.parallelism.engine: megatron has no {what}. Use fsdp2.")


def activation(name: str) -> Any:
    if name not in _ACTIVATIONS:
        raise unsupported(f"activation {name}")
    return _ACTIVATIONS[name]


class MegatronFamily(ABC):
    has_rope = False
    is_post_norm = False

    @abstractmethod
    def settings(self, config: Any, fused: bool) -> Json:
        """Its keys of TransformerConfig."""

    @abstractmethod
    def weight_maps(self, config: Any, tensor_size: int) -> Iterator[WeightMap]:
        """It may list tensors that a model lacks, such as biases."""

    def embedding_dropout(self, config: Any) -> float | None:
        """If it is not the hidden dropout."""
        return None
