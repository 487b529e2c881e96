"""The trainer's validations: before the first step, between steps, and of the weights that are exported."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.evaluation.intervals import Measurement
from trainmaster_trainer.evaluation.runner import EvaluationRunner
from trainmaster_trainer.evaluation.validation import GiveUp, Validation
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.stopping import Stopped

T = TypeVar("T")


@dataclass
class Validator:
    validation: Validation
    scores: EvaluationRunner
    engine: Engine
    reporter: Reporter
    _last: Measurement | None = None  # of the last step

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        with liveness.doing("slow"), self.reporter.timing("Validating"):  # it may compile
            yield

    def measure_baseline(self, give_up: GiveUp) -> bool:
        """Unless an earlier launch has. False if it gave up."""
        if not (self.validation.corpus.validation and self.scores.lacks_baseline()):
            return True
        with self._timed():
            if (baseline := self.validation.baseline(self.engine, give_up)) is None:
                return False
        self.scores.note_baseline(baseline)
        name = "reward" if "reward" in baseline.scores else "loss"
        self.reporter.say(f"Before training  validation {name} {baseline.scores.get(name, math.nan):.4f}")
        return True

    def metrics(self, step: int, give_up: GiveUp) -> dict[str, float] | None:
        with self._timed():
            if step < self.validation.corpus.max_steps:
                return self.validation.metrics(self.engine, give_up)
            metrics, self._last = self.validation.in_parts(self.engine, give_up) or (None, None)
        return metrics

    def measure_result(self, weights_step: int, is_last_step: bool, with_test: bool) -> dict[str, float] | None:
        """Returns the metrics of the test rows, if there are any. Raises Stopped if answers were given up."""
        corpus, measured = self.validation.corpus, self._last if is_last_step else None
        if corpus.validation and not measured:
            with self._timed():
                _, measured = _unless_stopped(self.validation.in_parts(self.engine, lambda: False))
        if measured:
            self.scores.note_result(measured, weights_step)
        return (
            _unless_stopped(self.validation.metrics(self.engine, lambda: False, corpus.test))
            if corpus.test and with_test
            else None
        )


def _unless_stopped(found: T | None) -> T:
    if found is None:
        raise Stopped
    return found
