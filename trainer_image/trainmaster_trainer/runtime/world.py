"""This rank's place among the others, and how they agree."""

import math
import os
import socket
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from trainmaster.api.placement import Resources
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.units import amount
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.backends import use_safe_kernels
from trainmaster_trainer.runtime.cores import granted_cores
from trainmaster_trainer.runtime.failures import name_failure

# Waiting for a peer that downloads, tokenizes or exports is no fault. A dead peer closes its socket at once.
_NO_TIMEOUT = timedelta(days=7)
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

T = TypeVar("T")


class World:
    def __init__(self, resources: Resources) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.node, self.nodes = self.rank // resources.ranks_per_node, self.size // resources.ranks_per_node
        self.device = self.claim_device(resources)
        use_safe_kernels()
        # Peers may still be waiting for a node or an image; runPolicy.startTimeout bounds that.
        store = dist.TCPStore(
            os.environ["MASTER_ADDR"] if self.size > 1 else "127.0.0.1",
            int(os.environ["MASTER_PORT"]),
            self.size,
            is_master=self.is_leader,
            timeout=_NO_TIMEOUT,
        )
        backend = "cpu:gloo,cuda:nccl" if self.on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=_COLLECTIVE_TIMEOUT)
        self.control = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        self.background = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)  # for the thread that saves
        self._share_cores(resources)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def use_own_device(self) -> None:
        """A new thread starts on the node's first GPU."""
        if self.on_gpu:
            torch.cuda.set_device(self.device)

    def claim_device(self, resources: Resources) -> torch.device:
        if not resources.gpu:
            return torch.device("cpu")
        if (found := torch.cuda.device_count()) < resources.ranks_per_node:
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.resources.gpu: {resources.ranks_per_node} per node are asked for, but torch {torch.__version__} "
                f"sees {found}. Check the driver and the image, or leave resources.gpu out to train on CPU.",
            )
        torch.cuda.set_device(self.local_rank)
        return torch.device("cuda", self.local_rank)

    def _share_cores(self, resources: Resources) -> None:
        """More threads than cores is several times slower, and pods on one machine all see every core."""
        machine = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
        neighbours = self.gather(machine).count(machine)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        share = cores // neighbours
        self.node_cores = max(1, cores * resources.ranks_per_node // neighbours)
        stated = None if resources.cpu is None else math.ceil(amount(resources.cpu))
        for most in (each for each in (stated, granted_cores()) if each is not None):
            share = min(share, most // resources.ranks_per_node)
            self.node_cores = max(1, min(self.node_cores, most))
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, share))

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def gather_on_leader(self, value: Any) -> list[Any]:
        """Empty on the other ranks."""
        values: list[Any] = [None] * self.size if self.is_leader else []
        with liveness.doing("waiting"):
            dist.gather_object(value, values or None, group=self.control)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has it set."""
        votes = torch.tensor(flags, dtype=torch.uint8)
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.control)
        return [bool(vote) for vote in votes]

    def on_leader(self, work: Callable[[], T]) -> T:
        """Runs on rank 0. Every rank gets its result, or raises its failure."""
        return self._delegate(work, self.is_leader)[0]

    def on_leader_only(self, work: Callable[[], T]) -> T | None:
        """The same for a result that stays on rank 0."""
        results: list[T] = []
        self.on_leader(lambda: results.append(work()))
        return results[0] if results else None

    def on_each_node(self, work: Callable[[], T]) -> T:
        """Runs on each node's first rank, for all ranks of that node."""
        return self._delegate(work, self.local_rank == 0)[self.rank - self.local_rank]

    def on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If one fails, all raise its failure."""
        return self._delegate(work, True)

    def _delegate(self, work: Callable[[], Any], mine: bool) -> list[Any]:
        try:
            with liveness.doing("slow"):
                result = work() if mine else None
        except (Exception, CheckpointException) as error:
            if not isinstance(error, Failure):
                traceback.print_exc()
            result = name_failure(error)
        with liveness.doing("waiting"):
            results = self.gather(result)
        if failure := next((result for result in results if isinstance(result, Failure)), None):
            raise failure
        return results


class Alone(World):
    """One process on the CPU, for work that the ranks otherwise do together."""

    def __init__(self) -> None:
        self.rank = self.local_rank = self.node = 0
        self.size = self.nodes = 1
        self.device = torch.device("cpu")

    def gather(self, value: Any) -> list[Any]:
        return [value]
