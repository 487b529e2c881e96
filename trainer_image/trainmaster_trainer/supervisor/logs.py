"""The pod's log. It goes to stdout, and its beginning and end are held for the output."""

import functools
import sys
import threading
from collections import deque

from trainmaster.logstream import LogStream
from trainmaster_trainer.runtime.redaction import redact

_HEAD_BYTES = 128 << 10  # a run's plan and warnings come first, and its fault last
_TAIL_BYTES = 896 << 10
_LINE_BYTES = 16 << 10


class BoundedLog:
    def __init__(self) -> None:
        self._head, self._tail = bytearray(), deque[bytes]()
        self._tail_bytes = self._left_out = 0
        self._lock = threading.Lock()

    def add(self, text: str) -> None:
        if len(piece := text.encode(errors="replace")) > _LINE_BYTES:
            piece = piece[:_LINE_BYTES].decode(errors="ignore").encode() + b" [cut]\n"
        with self._lock:
            if len(self._head) < _HEAD_BYTES - _LINE_BYTES:
                self._head += piece
                return
            self._tail.append(piece)
            self._tail_bytes += len(piece)
            while self._tail_bytes > _TAIL_BYTES:
                self._tail_bytes -= len(self._tail.popleft())
                self._left_out += 1

    def content(self) -> bytes:
        with self._lock:
            gap = f"[{self._left_out:,} lines are left out here]\n".encode() if self._left_out else b""
            return b"".join((self._head, gap, *self._tail))


held = BoundedLog()


@functools.cache
def stream() -> LogStream:
    return LogStream(sys.stdout.fileno())


def log(text: str) -> None:
    held.add(clean := redact(text))
    stream().write(clean)
