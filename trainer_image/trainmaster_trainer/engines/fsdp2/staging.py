"""A copy of the training state in host memory. torch's own stager fails on shards that lie within a larger storage."""

import contextlib
import itertools
import mmap
import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

_ALIGNMENT = 256
_MAP_NORESERVE = 0x4000  # Linux's. Pages are then counted as they are pinned or written


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _pin(block: mmap.mmap, device: torch.device, owner: object) -> None:
    """While the owner lives. CUDA would take whatever is next mapped at a registered address for the old pages."""
    address, runtime = torch.frombuffer(block, dtype=torch.uint8).data_ptr(), torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(address, len(block), 0)))

    def unpin(_still_mapped: mmap.mmap) -> None:
        with torch.cuda.device(device):  # the collector may run on any thread
            torch.cuda.check_error(int(runtime.cudaHostUnregister(address)))

    weakref.finalize(owner, unpin, block).atexit = False


def zeros_on_host(state: dict[str, Any], device: torch.device, owner: object) -> dict[str, Any]:
    """Like the tensors of `state`, and pinned for a GPU while the owner lives.

    They are cut from one block of the exact size. torch's pinned allocator would round each up to a power of two.
    """
    tensors, structure = tree_flatten(state)
    starts = [0, *itertools.accumulate(_ALIGNMENT * (_local(each).nbytes // _ALIGNMENT + 1) for each in tensors)]
    block = mmap.mmap(-1, starts[-1], flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def buffer_for(tensor: torch.Tensor, start: int) -> torch.Tensor:
        own = _local(tensor)
        # A storage of its own, or the writer would copy it once more.
        buffer = (
            torch.frombuffer(block, dtype=own.dtype, count=own.numel(), offset=start)
            if own.numel()
            else torch.empty(0, dtype=own.dtype)
        )
        buffer = buffer.view(own.shape)
        return DTensor(buffer, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else buffer

    if device.type == "cuda":
        _pin(block, device, owner)
    return tree_unflatten(map(buffer_for, tensors, starts), structure)


class HostCopy:
    """It keeps its buffers from save to save."""

    def __init__(self, on_gpu: bool) -> None:
        self._stream = torch.cuda.Stream() if on_gpu else None  # beside the next step's micro-batches
        self._buffers: dict[str, Any] = {}

    @torch.no_grad()
    def of(self, state: dict[str, Any]) -> dict[str, Any]:
        if not self._buffers:
            self._buffers = zeros_on_host(state, self._stream.device if self._stream else torch.device("cpu"), self)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            for buffer, tensor in zip(tree_leaves(self._buffers), tree_leaves(state), strict=True):
                _local(buffer).copy_(_local(tensor), non_blocking=True)
        if self._stream:
            self._stream.synchronize()
        return self._buffers
