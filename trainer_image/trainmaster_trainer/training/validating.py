"""The trainer's validations: before the first step, between steps, and of the weights that are exported."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.evaluation.intervals import Measurement
from trainmaster_trainer.evaluation.runner import EvaluationRunner
from trainmaster_trainer.evaluation.validation import GiveUp, Validation, evaluate
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.channel import Reporter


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
        if not (self.validation.corpus.validation and self.scores.lacks_baseline):
            return True
        with self._timed():
            if (baseline := self.validation.baseline(self.engine, give_up)) is None:
                return False
        self.scores.note_baseline(baseline)
        self.reporter.say(f"Before training  validation loss {baseline.scores.get('loss', math.nan):.4f}")
        return True

    def metrics(self, step: int, give_up: GiveUp) -> dict[str, float] | None:
        with self._timed():
            if step < self.validation.corpus.max_steps:
                return self.validation.metrics(self.engine, give_up)
            metrics, self._last = self.validation.in_parts(self.engine, give_up) or (None, None)
        return metrics

    def measure_result(self, weights_step: int, is_last_step: bool) -> dict[str, float] | None:
        """Returns the metrics of the test rows, if there are any."""
        corpus, measured = self.validation.corpus, self._last if is_last_step else None
        if corpus.validation and not measured:
            with self._timed():
                _, measured = self.validation.in_parts(self.engine, lambda: False) or (None, None)
        if measured:
            self.scores.note_result(measured, weights_step)
        return evaluate(self.engine, corpus.test, corpus.batch_size, lambda: False) if corpus.test else None
