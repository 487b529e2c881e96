"""What a supervisor and its ranks tell each other, as JSON lines."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from trainmaster.api.base import Record
from trainmaster.api.report import MAX_MESSAGE_LENGTH, CostStage, Outcome, Report, Stage
from trainmaster_trainer.runtime.redaction import redact

CHANNEL_VARIABLE = "TRAINMASTER_CHANNEL"  # a path, which gets through a wrapper such as nsys
OPTIONS_VARIABLE = "TRAINMASTER_LAUNCH_OPTIONS"  # a spare rank has none, and reads them from its standard input
SCRATCH_VARIABLE = "TRAINMASTER_SCRATCH"
_MAX_WARNINGS = 8

_COST_STAGES: dict[str, CostStage] = {
    "Connecting": "starting",
    "Downloading": "loading",
    "PreparingData": "loading",
    "LoadingModel": "loading",
    "Compiling": "compiling",
    "Training": "training",
    "Redoing": "redone",
    "Validating": "evaluating",
    "Evaluating": "evaluating",
    "Saving": "saving",
    "Exporting": "saving",
    "Publishing": "saving",
}

Activity = Literal["stepping", "slow", "waiting"]


class LaunchOptions(Record):
    """What differs between the launches of ranks in one pod."""

    restarts: int = 0
    steps_down: int = 0
    last_step: int = 0
    compile_failure: str | None = None  # why the model is not to be compiled after all
    variables: dict[str, str] = {}  # that the ranks were started with, unless the pod has its own


class Heartbeat(Record):
    pid: int
    activity: Activity
    moved: bool  # since the last heartbeat


class Update(Record):
    report: Report | None = None
    outcome: Outcome | None = None
    heartbeat: Heartbeat | None = None


class Reporter:
    """Holds this rank's report, and sends it whole on each change."""

    def __init__(self) -> None:
        self.report = Report()
        self._pipe = open(os.environ[CHANNEL_VARIABLE], "a", encoding="utf-8")  # noqa: SIM115 (open until the end)
        self._lock = threading.Lock()
        self._speaks = os.environ["RANK"] == "0"
        self._seconds: dict[str, float] = defaultdict(float)
        self._doing, self._since = "Connecting", time.monotonic()

    def seconds(self) -> dict[str, float]:
        """So far, in each stage and each activity that is timed apart."""
        with self._lock:  # the thread that saves may send a warning
            now = time.monotonic()
            self._seconds[self._doing] += now - self._since
            self._since = now
            return {name: round(value, 2) for name, value in self._seconds.items()}

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self.seconds()
        stage, self._doing = self._doing, activity
        try:
            yield
        finally:
            self.seconds()
            self._doing = stage

    def _write(self, update: Update) -> None:
        with self._lock:
            print(update.model_dump_json(exclude_none=True), file=self._pipe, flush=True)

    def send(self, outcome: Outcome | None = None) -> None:
        spent: dict[str, float] = defaultdict(float)
        for activity, value in self.seconds().items():
            spent[_COST_STAGES[activity]] += value
        self.report.stage_seconds, self.report.cost_stage = dict(spent), _COST_STAGES[self._doing]
        self._write(Update(report=self.report, outcome=outcome))

    def note_rows(self, count: int) -> None:
        self.report.rows_read = (self.report.rows_read or 0) + count
        self.send()

    def heartbeat(self, heartbeat: Heartbeat) -> None:
        self._write(Update(heartbeat=heartbeat))

    def enter(self, stage: Stage) -> None:
        self.seconds()
        self.report.stage = self._doing = stage
        self.send()

    def say(self, text: str) -> None:
        """Logs on rank 0 only."""
        if self._speaks:
            print(text, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")
        warnings = [*(self.report.warnings or ()), redact(text)[: MAX_MESSAGE_LENGTH // 3]]
        self.report.warnings = list(dict.fromkeys(warnings))[:_MAX_WARNINGS]
        self.send()
