"""What this rank is doing and whether it gets anywhere, for the supervisor to judge. It is one per process."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainmaster_trainer.runtime.channel import Activity, Heartbeat

HEARTBEAT_SECONDS = 0.5
_REAL_TRAFFIC = 1 << 20  # heartbeats and logs are traffic too
_COUNTERS = Path("/proc/self/io")

_activity: Activity = "slow"
_ticks = 0


def tick() -> None:
    global _ticks
    _ticks += 1


@contextmanager
def doing(activity: Activity) -> Iterator[None]:
    global _activity
    before, _activity = _activity, activity
    tick()
    try:
        yield
    finally:
        _activity = before
        tick()


def _bytes_moved() -> int:
    return sum(map(int, _COUNTERS.read_text().split()[1::2])) if _COUNTERS.exists() else 0


def start_heartbeats(send: Callable[[Heartbeat], None]) -> None:
    def beat() -> None:
        ticks, traffic = -1, 0
        while True:
            now = _ticks, _bytes_moved()
            # A rank that waits for another is not to blame, as long as it is able to say so.
            moved = (
                now[0] != ticks or _activity == "waiting" or (_activity == "slow" and now[1] > traffic + _REAL_TRAFFIC)
            )
            if moved:
                ticks, traffic = now
            send(Heartbeat(pid=os.getpid(), activity=_activity, moved=moved))
            time.sleep(HEARTBEAT_SECONDS)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
