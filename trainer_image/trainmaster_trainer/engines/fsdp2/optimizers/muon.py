"""torch's Muon, for sharded matrices. Each is orthogonalized whole, by one rank, while others take the next ones."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import _muon
from torch.overrides import TorchFunctionMode

from trainmaster.api.recipe import Optimizer
from trainmaster_trainer.engines.fsdp2.optimizers.base import Slot, State, sharded_like
from trainmaster_trainer.engines.fsdp2.sharding import local, whole
from trainmaster_trainer.models.anatomy import expert_matrices, find_blocks, linear_layers

_MOMENTUM = 0.95
_LARGEST_IN_BF16_ON_A_CPU = 256 * 256
_COEFFICIENTS = (_muon.DEFAULT_A, _muon.DEFAULT_B, _muon.DEFAULT_C)


def hidden_matrices(model: Any) -> set[torch.Tensor]:
    """Those of the blocks' linear layers, adapters included, and of their experts."""
    matrices = {*(layer.weight for layer in linear_layers(model).values()), *expert_matrices(model).values()}
    return matrices & {parameter for block in find_blocks(model) for parameter in block.parameters()}


class _ProductsInFp32(TorchFunctionMode):
    """Most CPUs multiply bf16 twenty times slower. The results are rounded to it all the same."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function.__name__ in ("matmul", "addmm"):
            return function(*(each.float() for each in arguments), **named or {}).bfloat16()
        return function(*arguments, **named or {})


def _orthogonalize(matrices: torch.Tensor) -> None:
    """In place, and each expert by itself."""
    is_slow = matrices.is_cpu and matrices.shape[-2:].numel() > _LARGEST_IN_BF16_ON_A_CPU
    with _ProductsInFp32() if is_slow else contextlib.nullcontext():
        for matrix in matrices.view(-1, *matrices.shape[-2:]):
            matrix.copy_(_muon._zeropower_via_newtonschulz(matrix, _COEFFICIENTS, _muon.DEFAULT_NS_STEPS, _muon.EPS))


def _is_cut(parameter: torch.Tensor) -> bool:
    """Whether some rank holds a part of a matrix. Whole experts need no other rank."""
    if not isinstance(parameter, DTensor):
        return False
    spread = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return any(size > 1 and getattr(placement, "dim", -1) >= parameter.ndim - 2 for size, placement in spread)


def _own_part(parameter: Any, matrix: torch.Tensor) -> torch.Tensor:
    return distribute_tensor(matrix, parameter.device_mesh, parameter.placements, src_data_rank=None).to_local()


class Muon:
    def __init__(self, settings: Optimizer) -> None:
        self._decay, self.together = settings.weight_decay, dist.get_world_size()

    def state_like(self, parameter: torch.Tensor) -> State:
        return {"momentum": torch.empty_like(local(parameter), device="meta")}

    def update(self, slots: Sequence[Slot], learning_rate: float) -> None:
        for start in range(0, len(slots), self.together):
            cut = []
            for slot in slots[start : start + self.together]:
                momentum = slot.state["momentum"].lerp_(slot.gradient, 1 - _MOMENTUM)
                direction = slot.gradient.lerp(momentum, _MOMENTUM).bfloat16().contiguous()
                if _is_cut(slot.parameter):
                    cut.append((slot.parameter, direction))
                else:
                    _orthogonalize(direction)
                    self._apply(slot.parameter, direction, learning_rate)
            self._update_cut(cut, learning_rate)

    def _update_cut(self, directions: list[tuple[torch.Tensor, torch.Tensor]], learning_rate: float) -> None:
        own = None
        for owner, (parameter, direction) in enumerate(directions):
            gathered = whole(sharded_like(parameter, direction))
            own = gathered.contiguous() if owner == dist.get_rank() else own
        if own is not None:
            _orthogonalize(own)
        for owner, (parameter, direction) in enumerate(directions):
            matrix = own if own is not None and owner == dist.get_rank() else direction.new_empty(parameter.shape)
            dist.broadcast(matrix, owner)
            self._apply(parameter, _own_part(parameter, matrix), learning_rate)

    def _apply(self, parameter: torch.Tensor, direction: torch.Tensor, learning_rate: float) -> None:
        # Steps of AdamW's size, so that one learning rate serves both.
        rate = _muon._adjust_lr(learning_rate, "match_rms_adamw", parameter.shape[-2:])
        local(parameter).mul_(1 - learning_rate * self._decay).add_(direction, alpha=-rate)
