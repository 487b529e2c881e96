"""Megatron's asynchronous save, on a thread. Its own caller forks, which a process with busy threads must not."""

import queue
from typing import Any

from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync

from trainmaster_trainer.engines.base import PendingSave


def pending_save(request: Any, needs_clone: bool) -> PendingSave:
    """`needs_clone`: whether the state is on the CPU, where Megatron's move to the CPU copies nothing."""
    buckets: list[Any] = []

    def copy() -> None:
        # A copy that does not block would go to pinned memory, which torch rounds up and never gives back.
        stored = request.preload_fn.args[0] if request.preload_fn else []
        for name, key, (others, tensors) in FileSystemWriterAsync.preload_tensors(stored, non_blocking=False):
            buckets.append(
                (name, key, (others, [(item, each.clone() if needs_clone else each) for item, each in tensors]))
            )

    def write() -> dict[str, int]:
        written: queue.Queue[Any] = queue.Queue()
        left: queue.Queue[int] = queue.Queue()
        results = {}
        for number, bucket in enumerate(buckets):
            left.put(number)
            FileSystemWriterAsync.write_preloaded_data(request.async_fn.args[0], number, bucket, written, left, True)
            if isinstance(result := written.get()[1], Exception):
                raise result
            results[number] = result
        if buckets:
            request.async_fn_args[2].put(results)
        return {}

    def finish() -> None:
        for finalize in request.finalize_fns:
            finalize()

    return PendingSave(copy, write, finish)


def use_a_plain_results_queue() -> None:
    """Otherwise the first save starts a process, with all its imports, only to hold that queue."""
    filesystem_async._results_queue = queue.Queue()
