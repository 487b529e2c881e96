"""The tensors in a model's files, read a slice at a time. FP8 and MXFP4 ones are dequantized as they are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason

_WEIGHT_SCALES = ("_scale_inv", "_scale")
_INPUT_SCALES = (".input_scale", ".activation_scale", ".input_scale_ub")  # of no use once the weights are floats


class Stored(Protocol):
    def get_shape(self) -> Sequence[int]: ...

    def __getitem__(self, index: Any) -> torch.Tensor: ...


@dataclass(frozen=True)
class Computed:
    """Stands for a stored tensor. It is made whole, on the host, each time that it is read."""

    shape: Sequence[int]
    compute: Callable[[], torch.Tensor]

    def get_shape(self) -> Sequence[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.compute()[index]


def can_dequantize(settings: object) -> bool:
    if not isinstance(settings, dict):
        return False
    return settings.get("quant_method") in ("fp8", "fbgemm_fp8", "mxfp4") or settings.get("format") == "float-quantized"


def read_tensors(
    files: list[Path], quantization: Json | None = None, field: str = "spec.model.source"
) -> dict[str, Stored]:
    found: dict[str, Any] = {}
    for file in files:
        try:
            content = safe_open(file, framework="pt")
        except SafetensorError as error:
            raise Failure(
                Reason.UNSUPPORTED_MODEL, f"{field}: {file.name} is damaged ({error}). Copy it again."
            ) from error
        found |= {name: content.get_slice(name) for name in content.keys()}  # noqa: SIM118 (not a dict)
    block = (quantization or {}).get("weight_block_size") or (0, 0)
    for name, stored in list(found.items()):
        if scale := next((name + ending for ending in _WEIGHT_SCALES if name + ending in found), None):
            if stored.get_dtype().startswith("F8"):
                found[name] = Computed(stored.get_shape(), partial(_from_fp8, stored, found.pop(scale), block))
        elif (stem := name.removesuffix("_blocks")) != name and f"{stem}_scales" in found:
            experts, rows, groups, size = stored.get_shape()
            unpacked = partial(_from_mxfp4, found.pop(name), found.pop(f"{stem}_scales"))
            found[stem] = Computed((experts, 2 * groups * size, rows), unpacked)
    return {name: stored for name, stored in found.items() if not (quantization and name.endswith(_INPUT_SCALES))}


def _from_fp8(values: Stored, scales: Stored, block: Sequence[int]) -> torch.Tensor:
    """There is one scale for the tensor, for each row, or for each block, of which the last may be cut short."""
    weight, scale = values[...].float(), scales[...]
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    scale = scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
    for axis in (-2, -1):
        size, count = weight.shape[axis], scale.shape[axis]
        step = block[axis] if block[axis] and math.ceil(size / block[axis]) == count else math.ceil(size / count)
        scale = scale.repeat_interleave(step, axis).narrow(axis, 0, size)
    return weight * scale


def _from_mxfp4(blocks: Stored, scales: Stored) -> torch.Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks[...], scales[...])
