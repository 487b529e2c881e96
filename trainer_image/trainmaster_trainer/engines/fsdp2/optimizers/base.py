"""What an optimizer's algorithm must provide."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

State = dict[str, torch.Tensor]


class Slot(NamedTuple):
    """One parameter that has a gradient, with this rank's shards of that and of its state."""

    parameter: torch.Tensor
    gradient: torch.Tensor
    state: State


class Algorithm(Protocol):
    together: int  # how many parameters `update` should get at once, where that is limited

    def state_like(self, parameter: torch.Tensor) -> State:
        """On the meta device, and for this rank's shard. It starts as zeros, and may differ in its last size only."""

    def update(self, slots: Sequence[Slot], learning_rate: float) -> None: ...


def sharded_like(parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """`shard` as this rank's part of a tensor that is spread as the parameter is. It stays on its own device."""
    if not isinstance(parameter, DTensor) or not shard.ndim:
        return shard
    last = parameter.shape[-1] if shard.shape[-1] == parameter.to_local().shape[-1] else shard.shape[-1]
    whole = torch.empty(*parameter.shape[:-1], last, device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), shard.dtype)
    return DTensor(shard, DTensorSpec(parameter.device_mesh, parameter.placements, meta), requires_grad=False)
