"""Sends metrics to trackers from threads, so that a slow or absent server neither holds a step up nor ends a run."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.mlflow_tracking import MlflowRun
from trainmaster_trainer.output.wandb_tracking import WandbRun
from trainmaster_trainer.runtime.redaction import redact
from trainmaster_trainer.storage.paths import StoragePath

_MOST_WAITING, _BATCH = 200_000, 100  # entries, each with the metrics of one step
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 300
# The longest that a launch waits for a tracker: to answer, to take the last metrics, and that in a pod that must stop.
_START_SECONDS, _FINISH_SECONDS, _STOP_SECONDS = 15, 60, 10


class TrackedRun(Protocol):
    """A run on a tracker's server. Any call may raise, or never return."""

    service: str

    def open(self) -> None:
        """Raises a Failure if trying again cannot help."""

    def send(self, entries: list[tuple[Json, int, float]]) -> None:
        """Each entry has scalars, their step and the time at which they were logged."""

    def close(self, reason: Reason) -> None: ...


class Tracker:
    def __init__(self, run: TrackedRun, warn: Callable[[str], None]) -> None:
        self._run, self._warn = run, warn
        self._waiting: deque[tuple[Json, int, float]] = deque(maxlen=_MOST_WAITING)
        self._is_open = self._is_closed = self._has_warned = False
        self._refusal: Failure | None = None
        self._reason, self._tried, self._ending = Reason.CRASHED, threading.Event(), threading.Event()
        self._sender = threading.Thread(target=self._send_until_the_end, name=run.service, daemon=True)
        self._sender.start()

    def await_start(self) -> None:
        """Wrong credentials fail the job, but only now, before it has trained."""
        if not self._tried.wait(_START_SECONDS):
            self._note(f"no answer in {_START_SECONDS} s")
        if self._refusal:
            raise self._refusal

    def log(self, scalars: Json, step: int) -> None:
        if scalars:
            self._waiting.append((scalars, step, time.time()))

    def finish(self, reason: Reason) -> None:
        self._reason = reason
        self._ending.set()
        self._sender.join(_FINISH_SECONDS if reason is Reason.COMPLETED else _STOP_SECONDS)
        if not (self._is_closed or self._refusal):
            self._warn(f"{self._run.service} did not get all the metrics. They are in the output's metrics.jsonl.")

    def _note(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            later = "Training goes on, and they are sent later"
            self._warn(f"{self._run.service} takes no metrics now. {later}. ({redact(problem)[:200]})")

    def _send_until_the_end(self) -> None:
        is_last, pause = False, _PAUSE_SECONDS
        while True:
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)  # unless this try goes well
            try:
                self._catch_up()
                pause = _PAUSE_SECONDS
                if is_last:
                    self._run.close(self._reason)
                    self._is_closed = True
            except Failure as refusal:
                if self._has_warned or self._tried.is_set():  # training has begun
                    self._note(refusal.message)
                else:
                    self._refusal, is_last = refusal, True
            except Exception as error:  # each client has several transports, with errors of their own
                self._note(str(error) or type(error).__name__)
            self._tried.set()
            if is_last:
                return
            is_last = self._ending.wait(pause)

    def _catch_up(self) -> None:
        if not self._is_open:
            self._run.open()
            self._is_open = True
        while batch := [self._waiting.popleft() for _ in range(min(_BATCH, len(self._waiting)))]:
            try:
                self._run.send(batch)
            except Exception:
                self._waiting.extendleft(reversed(batch))
                raise


class Trackers(list[Tracker]):
    """Those of rank 0."""

    _files: StoragePath | None = None  # Weights & Biases' own

    def start(self, spec: Spec, record: Json, output: OutputFolder, warn: Callable[[str], None]) -> None:
        identity = record["id"]  # all attempts of one run add to one chart
        runs: list[TrackedRun] = []

        def name(stated: str | None) -> str:
            return (stated or output.home.name) + f"-{output.root.name}" * bool(output.sweep)

        if wandb := spec.tracking.wandb:
            self._files = output.root / "tracking"
            runs.append(WandbRun(wandb, identity, record, name(wandb.name), self._files.staging()))
        if mlflow := spec.tracking.mlflow:
            runs.append(MlflowRun(mlflow, identity, record, name(mlflow.name)))
        self.extend(Tracker(run, warn) for run in runs)
        for tracker in self:
            tracker.await_start()

    def log(self, scalars: Json, step: int) -> None:
        for tracker in self:
            tracker.log(scalars, step)

    def finish(self, reason: Reason) -> None:
        while self:
            self.pop().finish(reason)
        if self._files and reason in (Reason.COMPLETED, Reason.PREEMPTED):  # else the storage may be what has failed
            with contextlib.suppress(FileNotFoundError):  # a client that is still trying may remove one
                self._files.publish(still_open=True)
