"""Who may write to an output folder. Each launch takes the next number in writers/, and keeps a heartbeat there."""

import contextlib
import os
import threading
import time
from typing import Literal

from pydantic import ValidationError

from trainmaster.api.base import Record
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.storage.layout import highest_writer
from trainmaster_trainer.storage.paths import StoragePath

_BEAT_SECONDS = 4.0
_DEAD_AFTER_SECONDS = 20.0


class _Writer(Record):
    job: str = ""
    attempt: int = 0
    state: Literal["writing", "stopping", "released"] = "writing"
    beat: float = 0.0


def _read(file: StoragePath) -> _Writer:
    """One that has been created but not yet filled in counts as another job's, and as alive."""
    with contextlib.suppress(ValidationError):
        if record := file.read_json():
            return _Writer.model_validate(record)
    return _Writer(beat=-1)


def _wait_for_release(file: StoragePath, own: _Writer, location: str) -> None:
    """An earlier launch of the same job has been replaced, whether it knows or not. Another job's must have ended."""
    seen, waiting_since = _read(file), time.monotonic()
    while (latest := _read(file)).job != own.job and latest.state != "released":
        if latest.beat != seen.beat:
            if latest.state == "writing":
                raise Failure(
                    Reason.OUTPUT_CONFLICT,
                    f"Another job (UID {latest.job}) is writing to {location}. "
                    "Give each job an output.location of its own. Nothing was touched.",
                )
            seen, waiting_since = latest, time.monotonic()
        age = time.time() - latest.beat if latest.beat >= 0 else 0
        if max(age, time.monotonic() - waiting_since) > _DEAD_AFTER_SECONDS:
            return
        time.sleep(_BEAT_SECONDS / 8)
    if latest.job == own.job and latest.attempt > own.attempt:
        raise Failure(Reason.OUTPUT_CONFLICT, f"Attempt {latest.attempt} of this job has taken over {location}.")


class WriterLock:
    """Held by rank 0."""

    def __init__(self, root: StoragePath, job: str, attempt: int) -> None:
        self._own, writers = _Writer(job=job, attempt=attempt), root / "writers"
        try:
            writers.make_folder()
            self.number = max((int(file.name) for file in writers.children() if file.name.isdecimal()), default=0)
            taken = highest_writer(root)
            while True:
                if self.number:
                    _wait_for_release(writers / str(self.number), self._own, root.location)
                self.number = max(self.number, taken) + 1
                self._file = writers / str(self.number)
                with contextlib.suppress(FileExistsError):
                    self._file.create_exclusively(self._content())
                    break
        except OSError as error:
            if name_failure(error).reason in (Reason.STORAGE_FULL, Reason.STORAGE_UNREACHABLE):
                raise
            if not root.is_local:
                raise Failure(
                    Reason.OUTPUT_NOT_WRITABLE,
                    f"spec.output.location: cannot write to {root.location} ({error.strerror or error}). "
                    "Give the job credentials that may list, read, write and delete there.",
                ) from error
            raise Failure(
                Reason.OUTPUT_NOT_WRITABLE,
                f"spec.output.location: user {os.getuid()} cannot write to {root.location} "
                f"({error.strerror or error}). "
                "Make it a writable folder, or set the user in podTemplate.spec.securityContext.",
            ) from error
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="writer-lock", daemon=True)
        self._heartbeat.start()

    def _content(self) -> bytes:
        self._own.beat = time.time()
        return self._own.model_dump_json().encode()

    def _beat(self) -> None:
        while self._own.state != "released":
            if self._released.wait(_BEAT_SECONDS):
                self._own.state = "released"
            with contextlib.suppress(Exception):  # whatever ails the storage, the next save will name it
                self._file.write(self._content())

    def note_stopping(self) -> None:
        """A job that was deleted and made again then waits for this one's save, and is not refused."""
        self._own.state = "stopping"

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join(_BEAT_SECONDS)
