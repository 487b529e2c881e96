"""Copies the pod's log to the output while it runs: the kernel may kill all of a pod at once, and a node may vanish."""

import contextlib
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from trainmaster.api.kept_logs import LogOrigin
from trainmaster.api.report import Assignment
from trainmaster_trainer.supervisor.logs import held

if TYPE_CHECKING:
    from trainmaster_trainer.storage.paths import StoragePath

_BYTES_PER_SECOND = 100_000  # each copy is of the whole log, so a longer one is copied less often
_LAST_SECONDS = 3  # the storage may be what has failed


class LogKeeper:
    def __init__(self, output: str, assignment: Assignment, node: int, has_output: Callable[[], bool]) -> None:
        """`has_output`: whether the job holds the output's lock. Until then the folder may be another's."""
        self._output, self._volumes, self._has_output = output, assignment.volumes, has_output
        self._origin = LogOrigin(
            job=assignment.uid,
            attempt=assignment.attempt,
            is_preparation=assignment.preparation is not None,
            node=node,
            started_at=datetime.now(UTC),
        )
        self._file: StoragePath | None = None
        self._written, self._ended = b"", threading.Event()
        self._thread = threading.Thread(target=self._keep, name="log-keeper", daemon=True)
        self._thread.start()

    @property
    def has_begun(self) -> bool:
        return self._file is not None

    def _keep(self) -> None:
        while not self._ended.wait(1 + len(self._written) / _BYTES_PER_SECOND):
            if self.has_begun or self._has_output():
                self._write()
        self._write()

    def _write(self) -> None:
        from trainmaster_trainer.storage.kept_logs import create_log  # slow to import
        from trainmaster_trainer.storage.locations import locate

        with contextlib.suppress(Exception):  # a log must not cost a run; the next save names what ails the storage
            if (content := self._origin.header() + held.content()) != self._written:
                self._file = self._file or create_log(locate(self._output, self._volumes), self._origin)
                self._file.write(content)
                self._written = content

    def finish(self) -> None:
        self._ended.set()
        self._thread.join(_LAST_SECONDS)
