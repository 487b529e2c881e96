"""Output that never waits and never fails. A reader that has gone, or has stopped reading, must not cost a save."""

import contextlib
import io
import os
import threading
from collections import deque

_MOST_PIECES = 50_000  # that wait for the reader; past that the oldest are dropped
_PATIENCE_SECONDS = 3


class LogStream(io.TextIOBase):
    def __init__(self, descriptor: int, encoding: str = "utf-8") -> None:
        self._descriptor, self._encoding = descriptor, encoding
        self._waiting: deque[bytes] = deque(maxlen=_MOST_PIECES)
        self._changed, self._is_writing = threading.Condition(), False
        threading.Thread(target=self._pass_on, name="log", daemon=True).start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def write(self, text: str) -> int:
        content = str.encode(text, self._encoding, "replace")
        with self._changed:
            self._waiting.append(content)
            self._changed.notify_all()
        return len(text)

    def drain(self) -> None:
        """Waits for as long as the reader reads."""
        with self._changed:
            while (self._waiting or self._is_writing) and self._changed.wait(_PATIENCE_SECONDS):
                pass

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                content, self._is_writing = self._waiting.popleft(), True
            with contextlib.suppress(OSError):
                while content:
                    content = content[os.write(self._descriptor, content) :]
