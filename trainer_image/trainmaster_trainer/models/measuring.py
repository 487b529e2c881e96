"""Measures what the planner has no formula for, by running one block of each kind on the meta device."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trainmaster.planning.measured import Held, Measurement, PerToken
from trainmaster.planning.shapes import Matrices
from trainmaster_trainer.models import anatomy
from trainmaster_trainer.models.packing import obstacle_to_packing

_LENGTHS = (256, 512)  # two, to tell what grows with the length
_HELD: tuple[Held, ...] = ("eager", "compiled", "selective", "widest")
_KEPT_WHEN_SELECTIVE = {"linear", "addmm", "scaled_dot_product_attention"}
# A compiler fuses all else, and keeps what goes into and comes out of these.
_PRODUCTS = {*_KEPT_WHEN_SELECTIVE, "matmul", "__matmul__", "bmm", "baddbmm", "einsum", "conv1d"}
_PRODUCTS |= {"grouped_product.default"}
_STAND_INS = {"__bool__": False, "item": 0, "__int__": 0}  # a meta tensor has no values


class _FusedAttention(torch.autograd.Function):
    """On the meta device torch's own would hold the scores, which the kernels do not."""

    @staticmethod
    def forward(context: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        context.save_for_backward(query, key, value, output)
        return output


class _Meter(TorchFunctionMode):
    def __init__(self, block: torch.nn.Module) -> None:
        self._weights = {parameter.untyped_storage() for parameter in block.parameters()}
        self.held: dict[Held, set[torch.UntypedStorage]] = {what: set() for what in _HELD}

    def note(self, what: Held, *values: Any) -> None:
        tensors = (each for each in tree_leaves(values) if torch.is_tensor(each) and each.requires_grad)
        self.held[what] |= {tensor.untyped_storage() for tensor in tensors} - self._weights

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if (name := function.__name__) == "scaled_dot_product_attention":
            result = _FusedAttention.apply(*arguments[:3])
        else:
            result = function(*arguments, **named or {})
        if name in _PRODUCTS:
            # Of attention's scores and their softmax, it keeps only one.
            self.note("compiled", arguments, None if "matmul" in name else result)
            self.note("selective", result if name in _KEPT_WHEN_SELECTIVE else None)
        return result

    def numbers(self) -> list[float]:
        sizes = {what: [storage.nbytes() / 2 for storage in storages] for what, storages in self.held.items()}
        return [*(sum(sizes[what]) for what in _HELD[:-1]), max(sizes["compiled"], default=0)]


class _WithoutValues(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function.__name__ in _STAND_INS and arguments[0].is_meta:
            return _STAND_INS[function.__name__]
        return function(*arguments, **named or {})


def _kind(block: torch.nn.Module) -> object:
    flags = [value for module in block.modules() for value in vars(module).values() if isinstance(value, bool | str)]
    return tuple(flags), tuple(parameter.shape for parameter in block.parameters())


def _held_per_token(model: Any, blocks: list[torch.nn.Module], length: int) -> np.ndarray:
    """For each block, and each of _HELD."""
    found: dict[object, tuple[Any, list[float]]] = {}

    def measured(block: torch.nn.Module, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if kinds[block] not in found:
            meter = _Meter(block)
            with meter, torch.autograd.graph.saved_tensors_hooks(partial(meter.note, "eager"), torch.as_tensor):
                output = forward(*arguments, **named)
            found[kinds[block]] = output, meter.numbers()
        return found[kinds[block]][0]

    kinds = {block: _kind(block) for block in blocks}
    for block in blocks:
        block.forward = partial(measured, block, partial(type(block).forward, block))
    with _WithoutValues(), torch.enable_grad():
        model(input_ids=torch.zeros(1, length, dtype=torch.int64, device="meta"), use_cache=False)
    return np.array([found[kinds[block]][1] for block in blocks]) / length


def _activations(model: Any, blocks: list[torch.nn.Module], widths: float) -> np.ndarray:
    """For each block and each of _HELD, a constant and a slope."""
    with contextlib.suppress(Exception):  # some layers need values, and models raise what they like
        short, long = (_held_per_token(model, blocks, length) for length in _LENGTHS)
        slope = ((long - short) / (_LENGTHS[1] - _LENGTHS[0])).clip(0)
        slope[:, -1] = np.where(slope[:, -1], long[:, -1] / _LENGTHS[1], 0)  # at real lengths, the scores are widest
        return np.stack([long - slope * _LENGTHS[1], slope], axis=-1).clip(0)
    return np.array([[(share * widths, 0) for share in (1.5, 1, 0.5, 0.25)]])


def _per_token(rows: np.ndarray) -> dict[Held, PerToken]:
    return {what: (round(row[0]), round(row[1], 2)) for what, row in zip(_HELD, rows.tolist(), strict=True)}


def _summed(weights: list[tuple[str, torch.Tensor]]) -> dict[str, Matrices]:
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for name, weight in weights:
        count, (outputs, inputs) = weight.shape[:-2].numel(), weight.shape[-2:]
        sums[name] += (count * inputs, count * outputs, weight.numel())
    return {name: Matrices(*values.tolist()) for name, values in sums.items()}


def measure(model: Any) -> Measurement | None:
    """`model` is on the meta device, in bf16, and of no use afterwards."""
    if not (blocks := anatomy.find_blocks(model)):
        return None
    in_block = {value: name for block in blocks for name, value in block.named_parameters()}
    layers = [layer.weight for layer in anatomy.linear_layers(model).values() if layer.weight in in_block]
    matrices = _summed([(in_block[weight].removesuffix(".weight"), weight) for weight in layers])
    experts = list(anatomy.expert_matrices(model).values())
    chosen: list[float] = []
    for module in anatomy.expert_modules(model).values():
        module.register_forward_pre_hook(lambda own, given: chosen.append(given[1].shape[-1] / own.num_experts))
    widths = sum(each.inputs + each.outputs for each in matrices.values()) / len(blocks)
    held = _activations(model.train(), blocks, widths)
    sizes = [sum(value.numel() for value in block.parameters()) for block in blocks]
    towers = sum(value.numel() for name in anatomy.towers(model) for value in model.get_submodule(name).parameters())
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    in_blocks = sum(value.numel() for value in in_block)
    return Measurement(
        blocks=len(blocks),
        hidden=table.shape[1],
        vocabulary=table.shape[0],
        tied=getattr(head, "weight", table) is table,
        in_blocks=in_blocks,
        largest_block=max(sizes),
        outside_blocks=model.num_parameters() - in_blocks - towers,
        towers=towers,
        matrices=matrices,
        expert_matrices=_summed([(in_block[weight], weight) for weight in experts]),
        experts=math.gcd(*(module.num_experts for module in anatomy.expert_modules(model).values())),
        active_share=max(chosen, default=1),
        packs=not obstacle_to_packing(model, 0),
        average=_per_token(held.mean(axis=0)),
        fullest=_per_token(held.max(axis=0)),
    )
