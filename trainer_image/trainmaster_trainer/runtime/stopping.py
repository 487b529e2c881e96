"""A request to stop, which is noted and acted on where all ranks can."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass


class Stopped(Exception):
    """Raised on all ranks together, once one has been told to stop."""


@dataclass
class StopRequest:
    on_signal: Callable[[], None]
    is_made: bool = False

    def catch(self) -> None:
        """Until it is caught, SIGTERM ends the process at once."""
        signal.signal(signal.SIGTERM, self._note)

    def release(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        before = signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def _note(self, *_: object) -> None:
        self.is_made = True
        self.on_signal()
