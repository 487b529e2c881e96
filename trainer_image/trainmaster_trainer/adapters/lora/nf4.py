"""Frozen matrices in 4-bit NormalFloat, as torchao quantizes them.

A matrix's codes and scales are one flat parameter of bytes. FSDP then shards it over any number of ranks, which
torchao's own tensor allows only for some sizes. The bytes must not pose as floats: CUDA's copies rewrite those that
look like NaN.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torchao.quantization import to_nf4

BLOCK = 64  # weights that share a scale
_GROUP = 256  # scales that share a factor, at most


def _sizes(shape: Sequence[int]) -> list[int]:
    """Bytes of one matrix: its scales' mean, their factors, the codes, the scales, and padding."""
    blocks = shape[-2] * shape[-1] // BLOCK
    return [4, 4 * blocks // math.gcd(blocks, _GROUP), blocks * BLOCK // 2, blocks, -blocks % 4]


def packed_length(shape: Sequence[int]) -> int:
    return math.prod(shape[:-2]) * sum(_sizes(shape))


def quantize(weight: torch.Tensor) -> torch.Tensor:
    """Of experts, each is quantized by itself."""
    parts, sizes = [], _sizes(weight.shape)
    for matrix in weight.reshape(-1, *weight.shape[-2:]):
        done = to_nf4(matrix.contiguous(), BLOCK, math.gcd(sizes[3], _GROUP))
        pieces = (done.scaler_mean, done.quantization_factor, done.quantized_data, done.quantized_scalers)
        parts += [
            *(piece.new_empty(piece.numel()).copy_(piece.flatten()).view(torch.uint8) for piece in pieces),
            done.quantized_data.new_zeros(sizes[4]),
        ]
    return torch.cat(parts)


@functools.cache
def _pairs(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """The two values of each byte."""
    levels = to_nf4(torch.ones(1, BLOCK), BLOCK, 1).nf4
    return torch.cartesian_prod(levels, levels).to(device, dtype)


def _decode(pairs: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return F.embedding(codes.int(), pairs).view(-1, BLOCK) * scales.to(pairs.dtype)


_fused_decode = functools.cache(lambda: torch.compile(_decode))


# Operators, so that a compiler cannot keep the unpacked weights for the backward pass.
@torch.library.custom_op("trainmaster::nf4_weight", mutates_args=())
def dequantize(packed: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, fused: bool) -> torch.Tensor:
    sizes = _sizes(shape)
    mean, factors, codes, scales, _ = packed.view(-1, sum(sizes)).split(sizes, dim=1)
    mean, factors = mean.view(torch.float32)[..., None], factors.view(torch.float32)[..., None]
    scales = (scales.view(torch.int8).unflatten(1, (factors.shape[1], -1)) / factors + mean).view(-1, 1)
    codes = codes.reshape(-1, BLOCK // 2)
    if fused:
        for rows in (codes, scales):
            torch._dynamo.maybe_mark_dynamic(rows, 0)
    return (_fused_decode() if fused else _decode)(_pairs(packed.device, dtype), codes, scales).view(*shape)


@torch.library.custom_op("trainmaster::nf4_product", mutates_args=())
def product(
    inputs: torch.Tensor,
    packed: torch.Tensor,
    shape: Sequence[int],
    transpose: bool,
    fused: bool,
    more: list[torch.Tensor],
) -> torch.Tensor:
    """`more`: nothing, or two matrices whose product is added in place."""
    weight = dequantize(packed, shape, inputs.dtype, fused)
    output = inputs @ (weight.t() if transpose else weight)
    return output.addmm_(*more) if more else output


@torch.library.custom_op("trainmaster::nf4_gradients", mutates_args=())
def adapted_gradients(
    gradient: torch.Tensor,
    packed: torch.Tensor,
    shape: Sequence[int],
    transpose: bool,
    fused: bool,
    adapter: list[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """One operator, so that recomputed inputs are freed before the next layer's gradients are made."""
    inputs, inner, down, up = adapter
    of_inner = gradient @ up
    return (
        product(gradient, packed, shape, transpose, fused, [of_inner, down]),
        of_inner.t() @ inputs,
        gradient.t() @ inner,
    )


adapted_gradients.register_fake(
    lambda *given: tuple(given[-1][place].new_empty(given[-1][place].shape) for place in (0, 2, 3))
)
dequantize.register_fake(lambda packed, shape, dtype, fused: packed.new_empty(*shape, dtype=dtype))
product.register_fake(
    lambda inputs, packed, shape, transpose, *_: inputs.new_empty(inputs.shape[0], shape[not transpose])
)


class _Linear(torch.autograd.Function):
    """An adapter's output is as large as the layer's. Adding it in place spares a tensor in each direction."""

    @staticmethod
    def forward(
        context: Any, inputs: Any, packed: Any, down: Any, up: Any, shape: Any, transpose: bool, fused: bool
    ) -> torch.Tensor:
        inner = None if down is None else inputs @ down.t()
        context.save_for_backward(packed, *(() if down is None else (inputs, inner, down, up)))
        context.settings = shape, not transpose, fused
        return product(inputs, packed, shape, transpose, fused, [] if down is None else [inner, up.t()])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        (gradient,), (packed, *adapter) = gradients, context.saved_tensors
        if not adapter:
            return product(gradient, packed, *context.settings, []), None, None, None, None, None, None
        of_inputs, of_down, of_up = adapted_gradients(gradient, packed, *context.settings, adapter)
        return of_inputs, None, of_down, of_up, None, None, None


def linear(layer: Any, shape: tuple[int, ...], inputs: torch.Tensor) -> torch.Tensor:
    """The forward pass of a Linear or a Conv1D whose weight has been packed, or of PEFT's wrapper of one."""
    down = up = None
    if hasattr(layer, "base_layer"):
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
        layer = layer.base_layer
    settings = shape, isinstance(layer, torch.nn.Linear), torch.compiler.is_compiling()
    output = _Linear.apply(inputs.flatten(0, -2), layer.weight, down, up, *settings).unflatten(0, inputs.shape[:-1])
    return output if layer.bias is None else output + layer.bias
