"""Profiles and GPU memory snapshots."""

import contextlib
import pickle
from collections.abc import Iterator

import torch

from trainmaster.api.profiling import Profiling
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath

_ALLOCATIONS_KEPT = 100_000


class Profiler:
    def __init__(self, settings: Profiling | None, root: StoragePath, world: World) -> None:
        self._settings, self._folder, self._world = settings, root / "profiles", world
        self._recording: contextlib.ExitStack | None = None
        if settings and settings.memory_snapshot:
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=_ALLOCATIONS_KEPT)

    def before_step(self, step: int) -> None:
        settings = self._settings
        # A run that resumes within the range records the rest of it.
        if settings and settings.start_step <= step <= settings.last_step and not self._recording:
            self._recording = contextlib.ExitStack()
            if self._world.is_leader:
                self._recording.enter_context(self._nsys() if settings.tool == "nsys" else self._torch(step))

    def after_step(self, step: int, is_last: bool) -> None:
        if self._settings and self._recording and (is_last or step == self._settings.last_step):
            self._world.on_leader(self._recording.close)
            self._recording = None
            if self._settings.memory_snapshot:
                self._world.on_leader(lambda: self._snapshot(f"memory-step-{step}"))
                torch.cuda.memory._record_memory_history(None)

    @contextlib.contextmanager
    def watching_memory(self) -> Iterator[None]:
        """Without memorySnapshot, the snapshot shows what was allocated but not by whom."""
        try:
            yield
        except torch.OutOfMemoryError:
            if self._world.on_gpu:
                with contextlib.suppress(OSError):  # the fault to report is the first
                    self._snapshot(f"out-of-memory-rank-{self._world.rank}")
            raise

    def _snapshot(self, name: str) -> None:
        self._folder.make_folder()
        (self._folder / f"{name}.pickle").write(pickle.dumps(torch.cuda.memory._snapshot()))

    @contextlib.contextmanager
    def _nsys(self) -> Iterator[None]:
        """The supervisor has started this rank under nsys, which waits for this range."""
        with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(record_shapes=True):
            yield

    @contextlib.contextmanager
    def _torch(self, step: int) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        stem = self._folder.staging() / f"from-step-{step}"
        profile.export_chrome_trace(f"{stem}.json.gz")
        cost = "self_device_time_total" if self._world.on_gpu else "self_cpu_time_total"
        stem.with_suffix(".txt").write_text(profile.key_averages().table(sort_by=cost, row_limit=40), encoding="utf-8")
        self._folder.publish()
