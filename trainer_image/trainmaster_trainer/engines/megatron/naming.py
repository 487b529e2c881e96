"""Which Hugging Face tensors make up each of Megatron's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

# Transformer Engine keeps a norm inside the linear layer that follows it.
FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


@dataclass(frozen=True)
class WeightMap:
    """`stored` are the Hugging Face tensors whose rows are interleaved, in `groups` runs each, to make `name`."""

    name: str  # with the layer's number in the whole model
    stored: tuple[str, ...]
    split: Literal["rows", "columns", "vocabulary"] | None = None  # over the tensor ranks
    groups: int = 1
    transposed: bool = False
    fused: int = 1  # parts that lie side by side in one stored tensor

    def _parts(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        upright = [tensor.t() if self.transposed else tensor for tensor in tensors]
        return [part.unflatten(0, (self.groups, -1)) for tensor in upright for part in tensor.chunk(self.fused)]

    def join(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(self._parts(tensors), dim=1).flatten(0, 1)

    def separate(self, whole: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
        sizes = [part.shape[1] for part in self._parts(like)]
        parts = [part.flatten(0, 1) for part in whole.unflatten(0, (self.groups, -1)).split(sizes, dim=1)]
        tensors = [torch.cat(parts)] if self.fused > 1 else parts
        return [tensor.t() if self.transposed else tensor for tensor in tensors]


def module_maps(name: str, *stored: str, split: Any = None, **layout: Any) -> Iterator[WeightMap]:
    """A weight and a bias. The bias of a layer split by columns is whole on every rank."""
    yield WeightMap(f"{name}.weight", tuple(f"{each}.weight" for each in stored), split, **layout)
    yield WeightMap(
        f"{name}.bias", tuple(f"{each}.bias" for each in stored), None if split == "columns" else split, **layout
    )
