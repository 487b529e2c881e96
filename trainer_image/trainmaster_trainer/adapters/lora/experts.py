"""Runs experts whose weights are adapted or quantized."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from trainmaster_trainer.adapters.lora import nf4
from trainmaster_trainer.models.expert_exchange import recomputed
from trainmaster_trainer.models.experts import own_experts, own_weights, project, run_experts
from trainmaster_trainer.models.grouped import grouped_product

_RANK_ALIGNMENT = 8  # of torch's grouped product


def expert_factors(down: torch.Tensor, up: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """From PEFT's two matrices: (experts, inputs, rank) and (experts, rank, outputs)."""
    return down.unflatten(0, (count, -1)).mT, up.unflatten(1, (-1, count)).permute(2, 1, 0)


def _update(wrapper: Any, experts: Any, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    down, up = (part["default"].weight.to(rows.dtype) for part in (wrapper.lora_A, wrapper.lora_B))
    down, up = (each[own_experts(experts)] for each in expert_factors(down, up, experts.num_experts))
    down, up = (F.pad(each, (0, 0, 0, -up.shape[1] % _RANK_ALIGNMENT)).contiguous() for each in (down.mT, up))
    return grouped_product(grouped_product(rows, down.mT, ends) * wrapper.scaling["default"], up, ends)


def _forward(experts: Any, wrappers: list[Any], *inputs: Any, **named: Any) -> torch.Tensor:
    dtype, shapes = (inputs[0] if inputs else named["hidden_states"]).dtype, dict(experts.packed_shapes)

    def projection(name: str, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        weights = own_weights(experts, name)
        if name in shapes:
            weights = nf4.dequantize(weights, (ends.shape[0], *shapes[name][1:]), dtype, torch.compiler.is_compiling())
        rows = rows.to(weights.dtype)
        output = project(experts, weights, rows, ends)
        for wrapper in wrappers:
            if wrapper.parameter_name == name:
                # In 16 bits a small update would be rounded away, whether added to the weights or to their output.
                output = output.float() + _update(wrapper, experts, rows, ends)
        return output

    return run_experts(experts, *inputs, **named, projection=projection)  # type: ignore[misc]


def _in_place_of(outermost: Any, *inputs: Any, **named: Any) -> torch.Tensor:
    wrappers: list[Any] = []
    experts = outermost
    while hasattr(experts, "base_layer"):
        wrappers, experts = [*wrappers, experts], experts.base_layer
    if not experts.packed_shapes:
        return _forward(experts, wrappers, *inputs, **named)
    # Recomputed, so that the unpacked weights are not kept for the backward pass.
    return recomputed(lambda *given: _forward(experts, wrappers, *given, **named), hasattr(experts, "expert_group"))(
        *inputs
    )


def take_over(outermost: Any, experts: Any, packed_shapes: dict[str, tuple[int, ...]]) -> None:
    """`outermost`: the experts, or PEFT's wrapper of them, which would add the update to the weights."""
    if packed_shapes or outermost is not experts:
        # The compiler would build a graph for each layer if the partial held these, or were a bound method.
        experts.packed_shapes = tuple(packed_shapes.items())
        outermost.forward = partial(_in_place_of, outermost)
