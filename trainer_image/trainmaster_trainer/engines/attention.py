"""Attention that stays within each example of a pack.

transformers can infer packs from position ids, but builds a full mask for them, and leaks between examples if the
cache is on or a mask is passed. Here the boundaries are handed in, and no mask exists.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

PACKED_ATTENTION = "trainmaster_packed"
_ALIGNED_AT_THE_END = 2  # CausalVariant.LOWER_RIGHT
# Kernels that take the boundaries of a pack. The memory-efficient one is slower, but runs in fp32 and on a T4.
VarlenKernel = Literal["flash", "efficient"]


def varlen_kernel(device: torch.device, dtype: torch.dtype) -> VarlenKernel | None:
    if device.type != "cuda":
        return None
    return "flash" if dtype != torch.float32 and torch.cuda.get_device_properties(device).major >= 8 else "efficient"


@dataclass(frozen=True)
class Pack:
    lengths: tuple[int, ...]
    limit: int  # the sequence length
    is_even: bool  # all examples are that long
    kernel: VarlenKernel | None
    boundaries: torch.Tensor
    longest: torch.Tensor  # empty. Its first size is the value: a compiled block would specialize on a number
    keys: "GatheredKeys | None" = None

    @classmethod
    def of(cls, lengths: tuple[int, ...], limit: int, device: torch.device, kernel: VarlenKernel | None) -> "Pack":
        ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
        longest = torch.empty(max(2, *lengths), 0, device=device)
        return cls(lengths, limit, all(length == limit for length in lengths), kernel, ends, longest)

    def as_forest(self, key_lengths: tuple[int, ...], key_places: torch.Tensor) -> "Pack":
        runs = Pack.of(key_lengths, self.limit, key_places.device, self.kernel)
        return replace(self, is_even=False, keys=GatheredKeys(key_lengths, key_places, runs.boundaries, runs.longest))


@dataclass(frozen=True)
class GatheredKeys:
    """Each branch of a forest gets its ancestors' keys followed by its own. Its causal mask is aligned at the end."""

    lengths: tuple[int, ...]
    places: torch.Tensor
    boundaries: torch.Tensor
    longest: torch.Tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """In fp32, because the gradients of all the branches that share a key are added up in that format."""
        return tensor.transpose(1, 2).float().index_select(1, self.places).to(tensor.dtype).transpose(1, 2)


def _dense(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, window: int | None, **options: Any
) -> torch.Tensor:
    length, earlier, mask = key.shape[2], key.shape[2] - query.shape[2], None
    has_window = window and length > window
    if 0 < 4 * earlier < length and not has_window:  # the causal kernel skips half the scores, and a mask none
        return _dense(F.pad(query, (0, 0, earlier, 0)), key, value, causal, None, **options)[:, earlier:]
    if earlier or has_window:
        mask = torch.ones(length - earlier, length, dtype=torch.bool, device=query.device).tril(earlier)
        mask = mask.triu(earlier + 1 - window) if window else mask
    if query.is_cuda and (mask is not None or varlen_kernel(query.device, query.dtype) != "flash"):
        # Only the flash kernels take grouped keys; the fallback would hold the whole score matrix.
        key, value = _ungrouped(query, key, value)
    grouped = key.shape[1] != query.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal and mask is None, enable_gqa=grouped, **options
    )
    return output.transpose(1, 2)


def _ungrouped(query: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
    groups = query.shape[1] // tensors[0].shape[1]
    return [tensor.repeat_interleave(groups, dim=1) if groups > 1 else tensor for tensor in tensors]


@torch.compiler.disable
def _one_by_one(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, *shape: Any, **options: Any
) -> torch.Tensor:
    keys, values = (tensor.split(list((pack.keys or pack).lengths), dim=2) for tensor in (key, value))
    parts = zip(query.split(list(pack.lengths), dim=2), keys, values, strict=True)
    return torch.cat([_dense(*part, *shape, **options) for part in parts], dim=1)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pack: Pack | None,
    causal: bool,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    """Takes (1, heads, tokens, size) and gives (1, tokens, heads, size)."""
    options = {"dropout_p": dropout, "scale": scale}
    if pack is None:
        return _dense(query, key, value, causal, window, **options)
    if pack.is_even:
        rows = [tensor[0].unflatten(1, (-1, pack.limit)).transpose(0, 1) for tensor in (query, key, value)]
        return _dense(rows[0], rows[1], rows[2], causal, window, **options).flatten(0, 1)[None]
    window = window if window and window < pack.limit else None
    if pack.keys is not None:
        key, value = pack.keys.gather(key), pack.keys.gather(value)
    head_size, keys = query.shape[-1], pack if pack.keys is None else pack.keys
    sizes = (pack.boundaries, keys.boundaries, pack.longest.shape[0], keys.longest.shape[0])
    fits = head_size == value.shape[-1] and head_size % 8 == 0
    if pack.kernel == "flash" and fits and head_size <= 256:
        # torch's varlen_attn calls this too, but has no dropout, takes grouped keys only in later releases, and may
        # choose cuDNN, which compiles a kernel for each new shape.
        tokens_first = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        sides = {"window_size_left": window - 1, "window_size_right": 0 if causal else -1} if window else {}
        flash = torch.ops.aten._flash_attention_forward
        return flash(*tokens_first, *sizes, dropout, causal, False, scale=scale, **sides)[0][None]
    # In some releases of torch this kernel's backward pass forgets the window. Its dropout is for whole batches.
    if pack.kernel == "efficient" and fits and not (window or dropout):
        # Its gradients are contiguous, and the compiler expects them laid out as the inputs were.
        tokens_first = (tensor.transpose(1, 2).contiguous() for tensor in (query, *_ungrouped(query, key, value)))
        efficient = torch.ops.aten._efficient_attention_forward
        mask = int(causal) if pack.keys is None else _ALIGNED_AT_THE_END  # flash's mask always is
        return efficient(*tokens_first, None, *sizes, 0.0, mask, True, scale=scale)[0]
    return _one_by_one(query, key, value, pack, causal, window, **options)


def _packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    pack: Pack | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    causal = getattr(module, "is_causal", True)
    return attend(query, key, value, pack, causal, sliding_window, dropout, scaling).contiguous(), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
