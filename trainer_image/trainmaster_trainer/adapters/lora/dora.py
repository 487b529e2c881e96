"""DoRA, as PEFT has it: each output's weights are scaled to a length that is learned."""

from typing import Any

import torch

from trainmaster_trainer.adapters.lora import nf4

MAGNITUDE = ".lora_magnitude_vector"


def lengths(weight: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    return torch.linalg.vector_norm(weight, dim=0 if is_transposed else 1, dtype=torch.float32)


def forward(layer: Any, packed_shape: tuple[int, ...] | None, inputs: torch.Tensor) -> torch.Tensor:
    """PEFT's own reads no packed weights, and multiplies by an identity matrix to find the update."""
    base, dropped = layer.base_layer, layer.lora_dropout["default"](inputs)
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
    with torch.no_grad():
        weight = base.weight
        weight = (
            nf4.dequantize(weight, packed_shape, up.dtype, torch.compiler.is_compiling()) if packed_shape else weight
        )
        length = lengths(torch.addmm(weight.t() if layer.fan_in_fan_out else weight, up, down), False)
    # Rounded as the magnitude is, so that a new adapter changes nothing.
    magnitude = layer.lora_magnitude_vector["default"].weight
    growth = (magnitude.float() / length.to(magnitude.dtype).float().clamp(min=1e-12) - 1).to(up.dtype)
    plain, update = base(inputs), dropped @ down.t() @ up.t()
    scaled = (plain if dropped is inputs else base(dropped)) + update
    return plain + update + growth * (scaled if base.bias is None else scaled - base.bias)
