"""Writes a checkpoint while training goes on. Every collective but the writing's own stays on the main thread."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime

from trainmaster_trainer.engines.base import Engine, PendingSave
from trainmaster_trainer.output.checkpoints import CheckpointStore, Saved, TrainerState, discard
from trainmaster_trainer.output.recorder import Recorder
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.markers import MARKER
from trainmaster_trainer.storage.paths import StoragePath


@dataclass
class _InFlight:
    state: TrainerState
    pending: PendingSave
    copied: Future[None]
    written: Future[dict[str, int]]
    started_at: float


class Saver:
    def __init__(
        self,
        store: CheckpointStore,
        recorder: Recorder,
        engine: Engine,
        background: bool,
        world: World,
        reporter: Reporter,
    ) -> None:
        self._store, self._engine, self._world, self._reporter = store, engine, world, reporter
        self._recorder, self._background = recorder, background
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save", initializer=world.use_own_device)
        self._folder: StoragePath | None = None
        self._flight: _InFlight | None = None
        self._pruned: Future[None] = self._thread.submit(lambda: None)
        self._paused = 0.0
        engine.before_update = self._wait_for_copy

    @property
    def is_writing(self) -> bool:
        """On this rank."""
        return self._flight is not None and not self._flight.written.done()

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        started = time.perf_counter()
        with liveness.doing("slow"), self._reporter.timing("Saving"):
            yield
        self._paused += time.perf_counter() - started

    def start(self, state: TrainerState) -> None:
        self.finalize()
        self._paused, started = 0.0, time.perf_counter()
        with self._pausing():
            self._folder = folder = self._store.folder_for(state.step)
            self._world.on_leader(folder.make_folder)
            pending = self._engine.save(folder, self._background)
            copied = self._thread.submit(pending.copy)
            written = self._thread.submit(self.finish_writing, pending, copied, folder)
            stamped = state.model_copy(update={"saved_at": datetime.now(UTC).replace(microsecond=0)})
            self._flight = _InFlight(stamped, pending, copied, written, started)
        if not self._background:
            self.finalize()

    def finish_writing(self, pending: PendingSave, copied: Future[None], folder: StoragePath) -> dict[str, int]:
        copied.result()
        checksums = pending.write()
        own = f"__{self._world.rank}_*"  # as torch names a rank's files
        # What the engine left on this node's disk is read there, before it is uploaded.
        checksums |= {file.name: file.checksum() for file in folder.staged().glob(own) if file.name not in checksums}
        folder.publish(own)
        return checksums

    def _wait_for_copy(self) -> None:
        if self._flight:
            with self._pausing():
                self._flight.copied.result()

    def finalize(self) -> None:
        """Waits for the save in flight, if there is one, and commits it."""
        flight, folder = self._flight, self._folder
        if not (flight and folder):
            return
        with self._pausing():
            # A rank that failed must end at once: its peers may be waiting for it in the middle of their writing.
            own = flight.written.result()
            parts = self._world.on_every_rank(lambda: own)
            flight.pending.finish()
            self._world.on_leader(folder.publish)
            checksums = {name: total for part in parts for name, total in part.items()}
            unwanted = self._store.commit(Saved(folder, flight.state, checksums, self._recorder.for_a_marker()))
            self._pruned = self._thread.submit(self._prune, unwanted)
        self._flight = self._folder = None
        self._reporter.report.checkpoints = self._store.reported()
        self._reporter.send()
        took = time.perf_counter() - flight.started_at
        self._reporter.say(f"Saved {folder.location} in {took:.2f} s, and paused training for {self._paused:.2f} s")

    def _prune(self, folders: list[StoragePath]) -> None:
        """It is tried again after the next save, and is no reason to stop training."""
        try:
            self._store.remove(folders)
        except Exception as error:
            self._reporter.warn(f"An old checkpoint could not be deleted. {name_failure(error).message}")

    def close(self) -> None:
        self.finalize()
        self._world.on_leader(self._pruned.result)

    def abandon(self) -> None:
        """Half a checkpoint may be what fills the disk."""
        if self._world.is_leader and self._folder:
            with contextlib.suppress(OSError):
                if not (self._folder / MARKER).exists():
                    discard(self._folder)
