"""torchao's 8-bit AdamW. Its own blocks follow a rank's shard; here they lie within rows, so no layout changes them."""

from collections.abc import Sequence

import torch
from torchao.optim.adam import single_param_adam
from torchao.optim.quant_utils import dequant_with_qmap, quantize_8bit_with_qmap, scale_tensor
from torchao.optim.subclass_8bit import get_qmap_signed, get_qmap_unsigned

from trainmaster.api.recipe import Optimizer
from trainmaster.planning.workload import moment_block
from trainmaster_trainer.engines.fsdp2.optimizers.base import Slot, State
from trainmaster_trainer.engines.fsdp2.sharding import local

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SMALLEST_QUANTIZED = 4096  # as in torchao and bitsandbytes
_NUMBERS_AT_ONCE = 1 << 24  # uncompiled, each takes some forty bytes on its way


def is_quantized(parameter: torch.Tensor) -> bool:
    return parameter.ndim > 1 and parameter.numel() >= _SMALLEST_QUANTIZED and moment_block(parameter.shape[-1]) > 0


def _update_blocks(
    tensors: list[torch.Tensor], levels: list[torch.Tensor], step: torch.Tensor, rate: torch.Tensor, *settings: float
) -> None:
    """`tensors` have a row for each block: weights, gradient, and each moment's codes and scales."""
    weights, gradient, *stored = tensors
    parts = list(zip(stored[::2], levels, stored[1::2], strict=True))
    moments = [dequant_with_qmap(*each) for each in parts]
    single_param_adam(weights, gradient, step, *moments, None, rate, *settings, True, False)
    for moment, (codes, own_levels, scales) in zip(moments, parts, strict=True):
        scaled, new_scales = scale_tensor(moment, moment.shape[1])
        codes.copy_(quantize_8bit_with_qmap(scaled, own_levels))
        scales.copy_(new_scales[:, None])


class AdamW8bit:
    together = 1

    def __init__(self, settings: Optimizer, device: torch.device, compiled: bool) -> None:
        self._settings = (*settings.betas, settings.weight_decay, settings.epsilon)
        self._levels = [torch.tensor(each, device=device) for each in (get_qmap_signed(), get_qmap_unsigned())]
        self._update = torch.compile(_update_blocks, dynamic=False) if compiled else _update_blocks

    def state_like(self, parameter: torch.Tensor) -> State:
        *rows, width = local(parameter).shape
        codes = torch.empty(*rows, width, dtype=torch.uint8, device="meta")
        scales = torch.empty(*rows, width // moment_block(width), device="meta")
        state = {f"{key}.{part}": like for key in _MOMENTS for part, like in (("codes", codes), ("scales", scales))}
        return state | {"step": torch.empty((), device="meta")}

    def update(self, slots: Sequence[Slot], learning_rate: float) -> None:
        rate = self._levels[0].new_full((), learning_rate)
        for parameter, gradient, state in slots:
            block, step = moment_block(parameter.shape[-1]), state["step"].add_(1)
            tensors = [local(parameter).view(-1, block), gradient.reshape(-1, block)]
            for key in _MOMENTS:
                tensors += [state[f"{key}.codes"].view(-1, block), state[f"{key}.scales"].view(-1, 1)]
            for start in range(0, len(tensors[0]), rows := _NUMBERS_AT_ONCE // block):
                chunk = [each[start : start + rows].detach() for each in tensors]
                for each in chunk:
                    torch._dynamo.maybe_mark_dynamic(each, 0)
                self._update(chunk, self._levels, step, rate, *self._settings)
