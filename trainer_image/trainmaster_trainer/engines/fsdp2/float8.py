"""FP8 matrix products in the blocks, through torchao. Each tensor is scaled by its present maximum."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.layout import FP8_ALIGNMENT
from trainmaster_trainer.models.anatomy import find_blocks


def _is_aligned(layer: torch.nn.Linear) -> bool:
    """What counts is the shard that this rank multiplies by."""
    weight = layer.weight.to_local() if isinstance(layer.weight, DTensor) else layer.weight
    return not any(size % FP8_ALIGNMENT for size in weight.shape)


def _product(settings: tuple[Any, Any], hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # A pack has any number of tokens, and that is the inner size of the weight's gradient.
    rows = hidden.flatten(0, -2)
    padded = F.pad(rows, (0, 0, 0, -len(rows) % FP8_ALIGNMENT))
    output = matmul_with_hp_or_float8_args.apply(padded, weight.t(), *settings)
    return output[: len(rows)].unflatten(0, hidden.shape[:-1])


def _linear(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    output = layer.product(hidden, layer.weight)
    return output if layer.bias is None else output + layer.bias


def convert_blocks(model: Any, warn: Callable[[str], None]) -> list[Any]:
    """Comes after the tensor split. Returns the layers that it has converted."""
    linear: list[Any] = [
        layer for block in find_blocks(model) for layer in block.modules() if type(layer) is torch.nn.Linear
    ]
    aligned = list(filter(_is_aligned, linear))
    need = f"fp8-mixed needs linear layers whose sizes, after any tensor split, are divisible by {FP8_ALIGNMENT}"
    if not aligned:
        raise Failure(Reason.INVALID_SPEC, f"spec.training.precision: {need}, and this model has none. Use bf16-mixed.")
    if len(aligned) < len(linear):
        warn(f"{len(linear) - len(aligned)} of {len(linear)} layers stay in bf16: {need}.")
    # A power of two changes no rounding, so an example's result hardly depends on what it is packed with.
    config = Float8LinearConfig(round_scales_to_power_of_2=True)
    product = partial(_product, (Float8Linear(1, 1, device="meta", config=config).linear_mm_config, config))
    for layer in aligned:
        if not hasattr(layer, "product"):  # a split layer already calls it
            layer.forward = partial(_linear, layer)
        layer.product = product
    return aligned


@contextmanager
def without_float8(layers: list[Any]) -> Iterator[None]:
    """For the probe. A pack's examples share their scales, which it would take for a leak."""
    product = layers[0].product
    for layer in layers:
        layer.product = F.linear
    yield
    for layer in layers:
        layer.product = product
