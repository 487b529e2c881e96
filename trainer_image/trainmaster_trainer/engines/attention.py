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
from transformers.integrations import sdpa_attention

from trainmaster_trainer.data.images.layout import BatchImages
from trainmaster_trainer.engines.context import ContextGroup
from trainmaster_trainer.engines.efficient_attention import efficient_attention

PACKED_ATTENTION = "trainmaster_packed"
_LARGEST_FLASH_HEAD, _HEAD_ALIGNMENT = 256, 8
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
    host_boundaries: torch.Tensor
    longest: torch.Tensor  # empty. Its first size is the value: a compiled block would specialize on a number
    keys: "GatheredKeys | None" = None
    context: ContextGroup | None = None  # the ranks that its tokens are spread over
    images: "Pack | None" = None  # if an image's tokens see all of it: a forest of those, whose keys are the pack's
    image_places: torch.Tensor | None = None

    @classmethod
    def of(cls, lengths: tuple[int, ...], limit: int, device: torch.device, kernel: VarlenKernel | None) -> "Pack":
        ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        longest = torch.empty(max(2, *lengths), 0, device=device)
        is_even = all(length == limit for length in lengths)
        return cls(lengths, limit, is_even, kernel, ends.to(device, non_blocking=True, copy=True), ends, longest)

    def as_forest(self, key_lengths: tuple[int, ...], key_places: torch.Tensor) -> "Pack":
        runs = Pack.of(key_lengths, self.limit, key_places.device, self.kernel)
        keys = GatheredKeys(key_lengths, key_places, runs.boundaries, runs.host_boundaries, runs.longest)
        return replace(self, is_even=False, keys=keys)

    def tensors(self) -> list[torch.Tensor]:
        own = filter(torch.is_tensor, (*vars(self).values(), *(vars(self.keys).values() if self.keys else ())))
        return [*own, *(self.images.tensors() if self.images else ())]

    def with_images(self, images: BatchImages | None) -> "Pack":
        if images is None or images.key_places is None:
            return self
        inner = Pack.of(images.lengths, self.limit, images.places.device, self.kernel)
        return replace(self, images=inner.as_forest(images.key_lengths, images.key_places), image_places=images.places)


@dataclass(frozen=True)
class GatheredKeys:
    """Each branch of a forest gets its ancestors' keys followed by its own. Its causal mask is aligned at the end."""

    lengths: tuple[int, ...]
    places: torch.Tensor
    boundaries: torch.Tensor
    host_boundaries: torch.Tensor
    longest: torch.Tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """In fp32, because the gradients of all the branches that share a key are added up in that format."""
        return tensor.transpose(1, 2).float().index_select(1, self.places).to(tensor.dtype).transpose(1, 2)


def _suits_flash(query: torch.Tensor, value: torch.Tensor) -> bool:
    return query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD


def _takes_grouped_keys(mask: torch.Tensor | None, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Only the flash kernels do. torch's fallback would hold the whole score matrix."""
    return mask is None and _suits_flash(key, value) and varlen_kernel(key.device, key.dtype) != "efficient"


def _dense(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, window: int | None, **options: Any
) -> torch.Tensor:
    length, earlier, mask = key.shape[2], key.shape[2] - query.shape[2], None
    has_window = window and length > window
    if (
        causal and 0 < 4 * earlier < length and not has_window
    ):  # the causal kernel skips half the scores, and a mask none
        return _dense(F.pad(query, (0, 0, earlier, 0)), key, value, causal, None, **options)[:, earlier:]
    if (earlier and causal) or has_window:
        mask = torch.ones(length - earlier, length, dtype=torch.bool, device=query.device)
        mask = mask.tril(earlier) if causal else mask
        mask = mask.triu(earlier + 1 - window) if window else mask
    if query.is_cuda and not _takes_grouped_keys(mask, key, value):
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


def _fused(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pack: Pack,
    kernel: VarlenKernel,
    causal: bool,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    keys, size, value_size = pack if pack.keys is None else pack.keys, query.shape[-1], value.shape[-1]
    scale = size**-0.5 if scale is None else scale

    def tokens_first(tensor: torch.Tensor) -> torch.Tensor:
        """Zeros at the end of a head change no result. Flash wants one size for all, and DeepSeek has two."""
        wanted = max(size, value_size) if kernel == "flash" else tensor.shape[-1]
        padding = wanted + -wanted % _HEAD_ALIGNMENT - tensor.shape[-1]
        return F.pad(tensor[0].transpose(0, 1), (0, padding)) if padding else tensor[0].transpose(0, 1)

    tensors = [tokens_first(tensor) for tensor in (query, key, value)]
    if kernel == "efficient":
        output = efficient_attention(*tensors, pack.host_boundaries, keys.host_boundaries, causal, window, scale)[0]
    else:
        # torch's varlen_attn calls this too, but has no dropout, takes grouped keys only in later releases, and may
        # choose cuDNN, which compiles a kernel for each new shape.
        sizes = (pack.boundaries, keys.boundaries, pack.longest.shape[0], keys.longest.shape[0])
        sides = {"window_size_left": window - 1, "window_size_right": 0 if causal else -1} if window else {}
        flash = torch.ops.aten._flash_attention_forward
        output = flash(*tensors, *sizes, dropout, causal, False, scale=scale, **sides)[0]
    return output[None] if output.shape[-1] == value_size else output[None, ..., :value_size]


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
    if pack is None:
        return _dense(query, key, value, causal, window, dropout_p=dropout, scale=scale)
    output = _within_pack(query, key, value, pack, causal, window, dropout, scale)
    if pack.images is None or pack.image_places is None:
        return output
    # An image's tokens are computed again, with all of it in sight.
    again = _within_pack(
        query.index_select(2, pack.image_places), key, value, pack.images, False, window, dropout, scale
    )
    return output.index_copy(1, pack.image_places, again)


def _within_pack(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pack: Pack,
    causal: bool,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    options = {"dropout_p": dropout, "scale": scale}
    window, kernel = window if window and window < pack.limit else None, pack.kernel
    if kernel and max(query.shape[-1], value.shape[-1]) > _LARGEST_FLASH_HEAD:
        kernel = "efficient"
    # That kernel's dropout is for whole batches, and its window only looks back.
    if kernel == "efficient" and (dropout or (window and not causal)):
        kernel = None
    # For rows of one length torch picks the fastest kernel itself, but it would make a mask of a window.
    if pack.is_even and (not kernel or (not window and _suits_flash(query, value))):
        rows = [tensor[0].unflatten(1, (-1, pack.limit)).transpose(0, 1) for tensor in (query, key, value)]
        return _dense(rows[0], rows[1], rows[2], causal, window, **options).flatten(0, 1)[None]
    if pack.keys is not None:
        key, value = pack.keys.gather(key), pack.keys.gather(value)
    if kernel:
        return _fused(query, key, value, pack, kernel, causal, window, dropout, scale)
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
    if context := pack and pack.context:
        query, key, value = (context.by_heads(each) for each in (query, key, value))
    output = attend(query, key, value, pack, causal, sliding_window, dropout, scaling)
    return (context.by_tokens(output) if context else output).contiguous(), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
# For padded batches and generation. transformers' own check takes every card and format to have flash.
sdpa_attention.use_gqa_in_sdpa = _takes_grouped_keys
