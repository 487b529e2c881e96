"""The pod's log. A retry deletes the pod, so the end of a failed attempt's log is kept in the output."""

import contextlib
import functools
import sys
import threading
from collections import deque

from trainmaster.api.report import Assignment
from trainmaster.logstream import LogStream
from trainmaster_trainer.runtime.redaction import redact

_KEEP_SECONDS = 3  # the storage may be what has failed
_tail: deque[bytes] = deque(maxlen=2000)


@functools.cache
def stream() -> LogStream:
    return LogStream(sys.stdout.fileno())


def log(text: str) -> None:
    _tail.append((clean := redact(text)).encode(errors="replace"))
    stream().write(clean)


def keep_log(output: str, assignment: Assignment, node: int) -> None:
    def write() -> None:
        from trainmaster_trainer.storage.locations import locate

        with contextlib.suppress(Exception):
            folder = locate(output, assignment.volumes) / "logs"
            folder.make_folder()
            (folder / f"attempt-{assignment.attempt}-node-{node}.log").write(b"".join(_tail.copy()))

    (writer := threading.Thread(target=write, daemon=True)).start()
    writer.join(_KEEP_SECONDS)
