"""The one training loop. It owns steps, signals, validation and saves; the engine owns what happens in a step."""

import gc
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Outcome
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.batching import RankBatch
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.output.checkpoints import LoopState
from trainmaster_trainer.output.compiled import CompileCache
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.runtime.stopping import StopRequest
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.training.corpus import Corpus
from trainmaster_trainer.training.evaluation import evaluate, is_finished, note_validation, validation_is_due
from trainmaster_trainer.training.progress import ProgressLog
from trainmaster_trainer.training.save_policy import SavePolicy
from trainmaster_trainer.training.schedule import Schedule

_WARM_UP_STEPS = 2  # which compile and allocate
# Left to itself, each rank's collector would pause at another step, and all would wait each time.
_STEPS_BETWEEN_COLLECTIONS = 50


@dataclass
class Loop:
    spec: Spec
    engine: Engine
    corpus: Corpus
    schedule: Schedule
    saves: SavePolicy
    results: Results
    progress: ProgressLog
    stop: StopRequest
    note_baseline: Callable[[dict[str, float]], None] | None  # if there is none yet
    launch_log: LaunchLog
    profiler: Profiler
    compile_cache: CompileCache | None
    world: World
    reporter: Reporter
    state: LoopState
    reached_before: int  # the last step that an earlier launch of this job finished
    _steps_taken: int = 0

    def run(self) -> Outcome:
        if not self.compile_cache:  # compiling may outlast the grace period, and until then there is nothing to save
            self.stop.catch()
        self.progress.report(self.state)
        self.reporter.enter("Training")
        try:
            stopped = self._train_to_the_end()
            self.saves.saver.close()
        except BaseException:
            self.saves.saver.abandon()
            raise
        return self._stopped() if stopped else self._finish()

    def _train_to_the_end(self) -> bool:
        """Returns whether it was stopped before."""
        state, upcoming = self.state, None
        loader = ThreadPoolExecutor(1, thread_name_prefix="data", initializer=self.world.use_own_device)
        if self.note_baseline and self.corpus.validation and not state.step:
            if (baseline := self._validation_metrics()) is None:
                return True
            self.note_baseline(baseline)
            self.reporter.say(f"Before training  validation loss {baseline['loss']:.4f}")
        if state.owes_validation:
            if not self._validate():
                return True
            if is_finished(state, self.spec, self.corpus) or self.saves.is_among_best(state):
                self._save()
        while not is_finished(state, self.spec, self.corpus):
            step = state.step + 1
            self.profiler.before_step(step)
            with liveness.doing("stepping" if self._steps_taken >= _WARM_UP_STEPS else "slow"):
                started = time.perf_counter()
                rank_batch = upcoming.result() if upcoming else self._rank_batch(step)
                upcoming = loader.submit(self._rank_batch, step + 1) if step < self.corpus.max_steps else None
                self._train(step, rank_batch, started)
                state.owes_validation = bool(self.corpus.validation) and validation_is_due(step, self.spec, self.corpus)
                if state.owes_validation:
                    self._validate()
                # A signal reaches one pod, and clocks and disks differ, so the ranks vote.
                stop, overdue, writing, compiled = self.world.any(
                    self.stop.is_made,
                    self.saves.interval_has_passed(),
                    self.saves.saver.is_writing,
                    bool(self.compile_cache and self.compile_cache.has_news),
                )
            finished = is_finished(state, self.spec, self.corpus) and not state.owes_validation
            self.profiler.after_step(step, is_last=stop or finished)
            if stop or overdue or finished or self.saves.is_due(state):
                self._save()
                stop = self.world.any(self.stop.is_made)[0]  # it may have come during the save
            elif not writing:
                self.saves.saver.settle()
            if stop:
                return True
            if self.compile_cache and compiled:
                self.compile_cache.keep()
            self._collect_garbage()
        return False

    def _rank_batch(self, step: int) -> RankBatch:
        return self.engine.batching.rank_batch(self.corpus.step_draws(step))

    def _train(self, step: int, rank_batch: RankBatch, started: float) -> None:
        state, rate, waited = self.state, self.schedule.rate(step), time.perf_counter() - started
        activity = "Redoing" if step <= self.reached_before else "Training"
        with self.reporter.timing("Compiling" if self.compile_cache and not self._steps_taken else activity):
            result = self.engine.step(rank_batch, rate, derive_seed(self.spec.training.seed, "step", step))
        self._require_finite(
            f"At step {step} the loss is {result.loss} and the gradient's norm", result.loss + result.grad_norm
        )
        elapsed = time.perf_counter() - started
        if not self._steps_taken:
            self.stop.catch()
            self.results.record.note_training(step)
            if self.progress.file:
                self.progress.file.open()
                self.results.record.write()
                self.launch_log.write(firstStep=step)
        state.examples = self.corpus.examples_after(step)
        state.step, state.loss, state.trained_seconds = step, result.loss, state.trained_seconds + elapsed
        self._steps_taken += 1
        self.progress.step(state, rank_batch, result, rate, elapsed, waited)

    def _validation_metrics(self) -> dict[str, float] | None:
        assert self.corpus.validation
        with liveness.doing("slow"), self.reporter.timing("Validating"):  # it may compile
            return evaluate(
                self.engine, self.corpus, self.corpus.validation, lambda: self.world.any(self.stop.is_made)[0]
            )

    def _validate(self) -> bool:
        """False if a stop cut it short; the next launch then begins with it."""
        if (metrics := self._validation_metrics()) is None:
            return False
        self._require_finite(f"After step {self.state.step} the validation loss is", metrics["loss"])
        note_validation(self.state, metrics["loss"], self.spec)
        self.progress.validation(self.state, metrics)
        return True

    def _require_finite(self, subject: str, value: float) -> None:
        if not math.isfinite(value):
            self.saves.saver.close()
            raise Failure(
                Reason.NON_FINITE_LOSS,
                f"{subject} {value}. Nothing of it was saved. Lower optimizer.learningRate; in fp16, try bf16-mixed.",
            )

    def _save(self) -> None:
        self.progress.sync()
        self.saves.save(self.state)
        if self.world.is_leader:
            self.launch_log.write()

    def _collect_garbage(self) -> None:
        if self._steps_taken == _WARM_UP_STEPS:
            gc.collect()
            gc.freeze()  # what exists now lives to the end, and need not be looked at again
            gc.disable()
        elif self._steps_taken % _STEPS_BETWEEN_COLLECTIONS == 0:
            gc.collect()

    def _stopped(self) -> Outcome:
        if not self.state.step:
            return Outcome.of(Reason.PREEMPTED, "Stopped before the first step.")
        kept = "which is saved" if self.spec.checkpoints.enabled else "without saving: checkpoints are off"
        return Outcome.of(Reason.PREEMPTED, f"Stopped after step {self.state.step}, {kept}.")

    def _finish(self) -> Outcome:
        gc.enable()
        self.reporter.enter("Exporting")
        self.progress.sync()
        weights_step = self.results.choose_weights(self.engine, self.state)
        if self.corpus.test and (metrics := evaluate(self.engine, self.corpus, self.corpus.test, lambda: False)):
            self._require_finite("The test loss is", metrics["loss"])
            self.state.test_loss = metrics["loss"]
            self.progress.test(self.state, metrics)
        return self.results.completed(self.state, self.results.write(self.engine, self.state, weights_step))
