"""Starts a rank, and listens to it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from trainmaster.api.placement import Resources
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome, Report
from trainmaster_trainer.runtime.channel import (
    CHANNEL_VARIABLE,
    OPTIONS_VARIABLE,
    SCRATCH_VARIABLE,
    Activity,
    LaunchOptions,
    Update,
)
from trainmaster_trainer.supervisor.logs import log

_DEFAULTS = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
_OOM_COUNTERS = (Path("/sys/fs/cgroup/memory.events"), Path("/sys/fs/cgroup/memory/memory.oom_control"))


def _oom_kills() -> int:
    lines = [line for file in _OOM_COUNTERS if file.exists() for line in file.read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))


class Rank:
    """One training process. A spare does its imports, and waits for `begin`."""

    def __init__(
        self,
        resources: Resources,
        node: int,
        local_rank: int,
        ended: Callable[["Rank"], None],  # called once it has exited and all that it said has been read
        options: LaunchOptions,
        spare: bool = False,
        wrapper: Sequence[str] = (),
    ) -> None:
        self.number = node * resources.ranks_per_node + local_rank
        self.report = Report()
        self.activity: Activity = "slow"
        self.seen_at = self.moved_at = self.reported_at = time.monotonic()
        self.said: Outcome | None = None
        self._own_pid: int | None = None  # not the process's, if that is a wrapper
        self._signalled = False
        self._variables = options.variables
        self._oom_kills = _oom_kills()
        channel = Path(os.environ[SCRATCH_VARIABLE], f"channel-{uuid.uuid4().hex}")
        os.mkfifo(channel)
        # Reading ends when the last writer is gone, so one is held for as long as the process lives.
        self._writer = os.open(channel, os.O_RDWR)
        place = {
            "RANK": self.number,
            "WORLD_SIZE": resources.ranks,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": resources.ranks_per_node,
            CHANNEL_VARIABLE: channel,
            OPTIONS_VARIABLE: "" if spare else options.model_dump_json(),
        }
        self._process = subprocess.Popen(
            [*wrapper, sys.executable, "-P", "-m", "trainmaster_trainer.run.rank", *(["spare"] if spare else [])],
            env=_DEFAULTS | options.variables | dict(os.environ) | {name: str(value) for name, value in place.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        )
        readers = [
            threading.Thread(target=self._listen, args=(channel.open(encoding="utf-8"),), daemon=True),
            threading.Thread(
                target=self._relay_log, args=(f"[rank {self.number}] " if local_rank else "",), daemon=True
            ),
        ]
        for thread in (*readers, threading.Thread(target=self._await_exit, args=(readers, ended), daemon=True)):
            thread.start()

    def begin(self, options: LaunchOptions) -> bool:
        """False if this spare has died, or has started CUDA with other variables."""
        if options.variables != self._variables:
            self.signal(signal.SIGKILL)
            return False
        self.seen_at = self.moved_at = time.monotonic()
        self._oom_kills = _oom_kills()
        try:
            print(options.model_dump_json(), file=self._process.stdin, flush=True)
        except BrokenPipeError:
            return False
        return self._process.returncode is None

    def _listen(self, pipe: IO[str]) -> None:
        with pipe:
            for line in pipe:
                try:
                    update = Update.model_validate_json(line)
                except ValidationError:
                    continue  # the rank was killed in mid-line
                self.report, self.said = update.report or self.report, update.outcome or self.said
                self.reported_at = time.monotonic() if update.report else self.reported_at
                if heartbeat := update.heartbeat:
                    self.seen_at = time.monotonic()
                    self.moved_at = self.seen_at if heartbeat.moved else self.moved_at
                    self._own_pid, self.activity = heartbeat.pid, heartbeat.activity

    def _relay_log(self, prefix: str) -> None:
        for line in self._process.stdout or ():
            log(f"{prefix}{line}")

    def _await_exit(self, readers: list[threading.Thread], ended: Callable[["Rank"], None]) -> None:
        self._process.wait()
        self._kill_group()  # helpers that it left behind would keep the pipes open
        os.close(self._writer)
        for reader in readers:
            reader.join(timeout=5)
        ended(self)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def signal(self, number: int) -> None:
        if self._process.returncode is None:
            self._signalled = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._own_pid or self._process.pid, number)
            if number == signal.SIGKILL:
                self._kill_group()

    def print_stack(self) -> None:
        log(f"The stack of rank {self.number}:\n")
        self.signal(signal.SIGUSR1)
        self.signal(signal.SIGCONT)  # a frozen process handles no signal

    def outcome(self) -> Outcome | None:
        """None if it ended only because the supervisor ended it."""
        code = self._process.returncode
        if self.said or self._signalled:
            return self.said
        if code == -signal.SIGTERM:
            return Outcome.of(Reason.PREEMPTED, f"Rank {self.number} was told to stop.")
        if code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            return Outcome.of(
                Reason.HOST_OUT_OF_MEMORY,
                f"Rank {self.number} ran out of host memory during {self.report.stage}. Raise resources.memory.",
            )
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return Outcome.of(Reason.CRASHED, f"Rank {self.number} {how} during {self.report.stage}. See the pod's log.")
