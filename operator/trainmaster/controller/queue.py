"""A work queue in which each key is handled by one worker at a time, and failures are retried."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)
_MAX_RETRY_SECONDS = 30


class WorkQueue:
    def __init__(self, handle: Callable[[str], Awaitable[None]]) -> None:
        self._handle = handle
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._running: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def add(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._running:
                self._ready.put_nowait(key)

    def depth(self) -> int:
        return len(self._wanted)

    def add_after(self, key: str, seconds: float) -> None:
        if timer := self._timers.get(key):
            timer.cancel()
        self._timers[key] = asyncio.get_running_loop().call_later(seconds, self.add, key)

    async def work(self) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._running.add(key)
            try:
                await self._handle(key)
                self._failures.pop(key, None)
            except Exception:
                failures = self._failures[key] = self._failures.get(key, 0) + 1
                log.exception("The reconcile of job %s failed; it will be retried", key)
                self.add_after(key, min(_MAX_RETRY_SECONDS, 2 ** min(failures, 10) / 4))
            finally:
                self._running.discard(key)
                if key in self._wanted:
                    self._ready.put_nowait(key)
