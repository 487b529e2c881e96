"""The one training loop. It owns steps, signals, validation and saves; the engine owns what happens in a step."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Outcome
from trainmaster_trainer.data.batching import NoBatch, RankBatch
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.output.best_weights import choose_weights
from trainmaster_trainer.output.checkpoints import TrainerState
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.stopping import StopRequest
from trainmaster_trainer.training.batches import BatchSource
from trainmaster_trainer.training.callbacks import WARM_UP_STEPS, Callback
from trainmaster_trainer.training.early_stopping import is_finished, note_validation, validation_is_due
from trainmaster_trainer.training.progress import ProgressLog
from trainmaster_trainer.training.save_policy import SavePolicy
from trainmaster_trainer.training.schedule import Schedule, step_seed
from trainmaster_trainer.training.validating import Validator


@dataclass
class Trainer:
    engine: Engine
    corpus: Corpus
    batches: BatchSource
    checkpointer: SavePolicy
    validator: Validator
    results: Results
    progress: ProgressLog
    stop: StopRequest
    state: TrainerState
    callbacks: Sequence[Callback]
    reached_before: int  # the last step that an earlier launch of this job finished
    pause_at: float = math.inf  # a sweep has it exported at this step, and may let it go on later

    def __post_init__(self) -> None:
        self.spec, self.world, self.reporter = self.results.spec, self.results.world, self.results.reporter
        self._schedule, self._steps_taken = Schedule.of(self.spec, self.corpus.max_steps), 0

    def fit(self) -> Outcome:
        if not self.results.plan.compiled:  # compiling may outlast the grace period, with nothing to save till then
            self.stop.catch()
        self.progress.report(self.state)
        self.reporter.enter("Training")
        try:
            is_done = self._catch_up() and self._take_steps()
            self.checkpointer.saver.close()
            return self.export() if is_done else self._stopped()
        except BaseException:
            self.checkpointer.saver.abandon()
            raise
        finally:
            self.batches.close()

    def _catch_up(self) -> bool:
        """On the validation that is due before the next step. False if it was stopped."""
        state = self.state
        if not state.owes_validation:
            return bool(state.step) or self.validator.measure_baseline(self._must_stop)
        if not self.validate():
            return False
        if self._is_over() or self.checkpointer.is_among_best(state):
            self._save()
        return True

    def _take_steps(self) -> bool:
        """False if it was stopped."""
        state, saves = self.state, self.checkpointer
        while not self._is_over():
            step = state.step + 1
            for callback in self.callbacks:
                callback.before_step(step)
            with liveness.doing("stepping" if self._steps_taken >= WARM_UP_STEPS else "slow"):
                started = time.perf_counter()
                if not (rank_batch := self.batch_for(step)):
                    return False
                self.train_step(step, rank_batch, started)
                state.owes_validation = validation_is_due(state, self.spec, self.corpus)
                if state.owes_validation:
                    self.validate()
                # A signal reaches one pod, and clocks and disks differ, so the ranks vote.
                stop, overdue, writing, *turns = self.world.any(
                    self.stop.is_made,
                    saves.interval_has_passed(),
                    saves.saver.is_writing,
                    *(callback.wants_a_turn() for callback in self.callbacks),
                )
            finished = self._is_over() and not state.owes_validation
            for callback in self.callbacks:
                callback.after_step(step, is_last=stop or finished)
            if stop or overdue or finished or saves.is_due(state):
                self._save()
                stop = self._must_stop()  # it may have come during the save
            elif not writing:
                saves.saver.finalize()
            if stop:
                return False
            for callback in (callback for callback, is_wanted in zip(self.callbacks, turns, strict=True) if is_wanted):
                callback.take_turn()
        return True

    def batch_for(self, step: int) -> RankBatch | None:
        """None if it was stopped. Without a batch, the steps so far are saved."""
        try:
            with self.reporter.timing("Redoing" if step <= self.reached_before else "Training"):
                return self.batches.batch_for(step, self.state)
        except NoBatch as cause:
            if self._steps_taken and self.checkpointer.saved_step != self.state.step:
                self._save()
            self.checkpointer.saver.close()
            if cause.failure:
                raise cause.failure from None
            return None

    def train_step(self, step: int, rank_batch: RankBatch, started: float) -> None:
        state, rate, waited = self.state, self._schedule.rate(step), time.perf_counter() - started
        activity = "Redoing" if step <= self.reached_before else "Training"
        with self.reporter.timing("Compiling" if self.results.plan.compiled and not self._steps_taken else activity):
            result = self.engine.step(rank_batch, rate, step_seed(self.spec, step))
        self._require_finite(
            f"At step {step} the loss is {result.loss} and the gradient's norm", result.loss + result.grad_norm
        )
        elapsed = time.perf_counter() - started
        if not self._steps_taken:
            self._note_first_step(step)
        state.examples = self.corpus.examples_after(step)
        state.step, state.loss, state.trained_seconds = step, result.loss, state.trained_seconds + elapsed
        self._steps_taken += 1
        self.progress.step(state, rank_batch, result, rate, elapsed, waited)

    def _note_first_step(self, step: int) -> None:
        """Only now do the log and run.json change, so a launch that trains nothing loses nothing."""
        self.stop.catch()
        self.results.recorder.note_training(step)
        if self.progress.file:
            self.progress.file.open()
            self.results.recorder.write()
        for callback in self.callbacks:
            callback.after_first_step(step)

    def validate(self) -> bool:
        """False if a stop cut it short; the next launch then begins with it."""
        if (metrics := self.validator.metrics(self.state.step, self._must_stop)) is None:
            return False
        self._require_finite(f"After step {self.state.step} the validation loss is", metrics["loss"])
        note_validation(self.state, metrics["loss"], self.spec)
        self.progress.validation(self.state, metrics)
        return True

    def export(self) -> Outcome:
        self.reporter.enter("Exporting")
        self.progress.sync()
        weights_step = choose_weights(self.results, self.engine, self.state)
        has_ended = is_finished(self.state, self.spec, self.corpus)
        if metrics := self.validator.measure_result(weights_step, weights_step == self.state.step, has_ended):
            self._require_finite("The test loss is", metrics["loss"])
            self.state.test_loss = metrics["loss"]
            self.progress.test(self.state, metrics)
        return self.results.completed(self.state, self.results.write(self.engine, self.state, weights_step))

    def _is_over(self) -> bool:
        return self.state.step >= self.pause_at or is_finished(self.state, self.spec, self.corpus)

    def _must_stop(self) -> bool:
        return self.world.any(self.stop.is_made)[0]

    def _require_finite(self, subject: str, value: float) -> None:
        if not math.isfinite(value):
            self.checkpointer.saver.close()
            raise Failure(
                Reason.NON_FINITE_LOSS,
                f"{subject} {value}. Nothing of it was saved. Lower optimizer.learningRate; in fp16, try bf16-mixed.",
            )

    def _save(self) -> None:
        self.progress.sync()
        self.checkpointer.save(self.state)
        for callback in self.callbacks:
            callback.after_save()

    def _stopped(self) -> Outcome:
        if not self.state.step:
            return Outcome.of(Reason.PREEMPTED, "Stopped before the first step.")
        kept = "which is saved" if self.spec.checkpoints.enabled else "without saving: checkpoints are off"
        return Outcome.of(Reason.PREEMPTED, f"Stopped after step {self.state.step}, {kept}.")
