"""A request to stop, which is noted and acted on where all ranks can."""

import signal
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class StopRequest:
    on_signal: Callable[[], None]
    is_made: bool = False

    def catch(self) -> None:
        """Until it is caught, SIGTERM ends the process at once."""
        signal.signal(signal.SIGTERM, self._note)

    def _note(self, *_: object) -> None:
        self.is_made = True
        self.on_signal()
