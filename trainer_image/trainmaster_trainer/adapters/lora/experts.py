"""Runs experts whose weights are adapted or quantized, without keeping a second copy of them for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from trainmaster_trainer.adapters.lora import nf4


def expert_factors(down: torch.Tensor, up: torch.Tensor, count: int, is_transposed: bool) -> tuple[torch.Tensor, ...]:
    """From PEFT's two matrices: two for each expert, whose product has the shape of its weight."""
    down, up = down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 0, 1)
    return (down.mT, up.mT) if is_transposed else (up, down)


class _WithWeights:
    """Stands in for the module in its own forward pass."""

    def __init__(self, experts: Any, weights: dict[str, torch.Tensor]) -> None:
        self._experts, self._weights = experts, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._experts, name)


def _forward(experts: Any, wrappers: list[Any], *inputs: Any, **named: Any) -> Any:
    fused = torch.compiler.is_compiling()
    weights = {name: nf4.dequantize(getattr(experts, name), shape, fused) for name, shape in experts.packed_shapes}
    for wrapper in wrappers:
        name, down, up = wrapper.parameter_name, wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
        weight = weights.get(name, getattr(experts, name))
        factors = expert_factors(down.to(weight.dtype), up.to(weight.dtype), weight.shape[0], experts.is_transposed)
        weights[name] = torch.baddbmm(weight, factors[0], factors[1], alpha=wrapper.scaling["default"])
    return type(experts).forward(_WithWeights(experts, weights), *inputs, **named)


def _recomputed(outermost: Any, *inputs: Any, **named: Any) -> Any:
    wrappers: list[Any] = []
    experts = outermost
    while hasattr(experts, "base_layer"):
        wrappers, experts = [*wrappers, experts], experts.base_layer
    return checkpoint(lambda *given: _forward(experts, wrappers, *given, **named), *inputs, use_reentrant=False)


def take_over(outermost: Any, experts: Any, packed_shapes: dict[str, tuple[int, ...]]) -> None:
    """`outermost`: the experts, or PEFT's wrapper of them, whose own way of adding the update cannot be compiled."""
    if packed_shapes or outermost is not experts:
        # The compiler would build a graph for each layer if the partial held these, or were a bound method.
        experts.packed_shapes = tuple(packed_shapes.items())
        outermost.forward = partial(_recomputed, outermost)
