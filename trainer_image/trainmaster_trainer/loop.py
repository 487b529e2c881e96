"""The one training loop. It owns steps, signals, validation and saves; the engine owns what happens in a step."""

import gc
import math
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Outcome
from trainmaster.api.spec import Spec
from trainmaster.api.units import seconds
from trainmaster_trainer import liveness
from trainmaster_trainer.channel import Reporter
from trainmaster_trainer.data.batches import Share
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.order import derive_seed
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.evaluation import is_finished, mean_loss, note_validation, validation_is_due
from trainmaster_trainer.output.checkpoints import CheckpointStore, LoopState
from trainmaster_trainer.output.claims import Claim
from trainmaster_trainer.output.compiled import CompileCache
from trainmaster_trainer.output.metrics import MetricsLog
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.saving import Saver
from trainmaster_trainer.pace import Pace
from trainmaster_trainer.schedule import Schedule
from trainmaster_trainer.world import World

_DEFAULT_INTERVAL = "15m"
_QUICKLY_SAVED = 1e8  # trained parameters
_WARM_UP_STEPS = 2  # which compile and allocate
# Left to itself, each rank's collector would pause at another step, and all would wait each time.
_STEPS_BETWEEN_COLLECTIONS = 50


@dataclass
class Loop:
    spec: Spec
    engine: Engine
    corpus: Corpus
    schedule: Schedule
    checkpoints: CheckpointStore
    saver: Saver
    results: Results
    metrics: MetricsLog | None  # on rank 0
    claim: Claim | None  # on rank 0
    profiler: Profiler
    compile_cache: CompileCache | None
    pace: Pace
    world: World
    reporter: Reporter
    state: LoopState
    _stop_requested: bool = False
    _steps_taken: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> Outcome:
        # While there is nothing to lose, SIGTERM ends the process. A first step that compiles may outlast any grace.
        if not self.compile_cache:
            self._catch_stop()
        self._report_progress()
        self.reporter.enter("Training")
        try:
            stopped = self._train_to_the_end()
            self.saver.close()
        except BaseException:
            self.saver.abandon()
            raise
        outcome = self._stopped() if stopped else self._finish()
        self.world.on_leader(lambda: self.metrics.close() if self.metrics else None)
        return outcome

    def _catch_stop(self) -> None:
        def note(*_: object) -> None:
            self._stop_requested = True
            if self.claim:
                self.claim.note_stopping()

        signal.signal(signal.SIGTERM, note)

    def _train_to_the_end(self) -> bool:
        """Returns whether it was stopped before."""
        state, upcoming = self.state, None
        loader = ThreadPoolExecutor(1, thread_name_prefix="data", initializer=self.world.use_own_device)
        if state.owes_validation:
            if not self._validate():
                return True
            if is_finished(state, self.spec, self.corpus) or self.checkpoints.is_among_best(state):
                self._save()
        while not is_finished(state, self.spec, self.corpus):
            step = state.step + 1
            self.profiler.before_step(step)
            with liveness.doing("stepping" if self._steps_taken >= _WARM_UP_STEPS else "slow"):
                started = time.perf_counter()
                share = upcoming.result() if upcoming else self._share(step)
                upcoming = loader.submit(self._share, step + 1) if step < self.corpus.max_steps else None
                self._train(step, share, started)
                state.owes_validation = bool(self.corpus.validation) and validation_is_due(step, self.spec, self.corpus)
                if state.owes_validation:
                    self._validate()
                # A signal reaches one pod, and clocks and disks differ, so the ranks vote.
                stop, overdue, writing, compiled = self.world.any(
                    self._stop_requested,
                    self._interval_has_passed(),
                    self.saver.is_writing,
                    bool(self.compile_cache and self.compile_cache.has_news),
                )
            finished = is_finished(state, self.spec, self.corpus) and not state.owes_validation
            self.profiler.after_step(step, is_last=stop or finished)
            if stop or overdue or finished or self._save_is_due():
                self._save()
                stop = self.world.any(self._stop_requested)[0]  # it may have come during the save
            elif not writing:
                self.saver.settle()
            if stop:
                return True
            if self.compile_cache and compiled:
                self.compile_cache.keep()
            self._collect_garbage()
        return False

    def _share(self, step: int) -> Share:
        return self.engine.batching.share(self.corpus.step_draws(step))

    def _train(self, step: int, share: Share, started: float) -> None:
        state, rate, waited = self.state, self.schedule.rate(step), time.perf_counter() - started
        result = self.engine.step(share, rate, derive_seed(self.spec.training.seed, "step", step))
        self._require_finite(
            f"At step {step} the loss is {result.loss} and the gradient's norm", result.loss + result.grad_norm
        )
        elapsed = time.perf_counter() - started
        if not self._steps_taken:
            self._catch_stop()
            self.results.record.note_training(step)
            if self.metrics:
                self.metrics.open()
                self.results.record.write()
        state.examples = self.corpus.examples_after(step)
        state.step, state.loss, state.trained_seconds = step, result.loss, state.trained_seconds + elapsed
        self._steps_taken += 1
        self.pace.note(share, elapsed, waited)
        if self.metrics:
            line = {"step": step, "loss": result.loss, "learningRate": rate, "gradNorm": result.grad_norm}
            line |= {"tokens": sum(share.global_lengths), "seconds": elapsed}
            self.metrics.write(line | ({"lossScale": result.loss_scale} if result.loss_scale else {}))
        self._report_progress()
        progress = self.reporter.report.progress
        assert progress
        mfu = f"  MFU {progress.mfu:.0%}" if progress.mfu else ""
        self.reporter.say(
            f"step {step}/{progress.max_steps}  loss {result.loss:.4f}  "
            f"{progress.tokens_per_second:,} tokens/s{mfu}  ETA {progress.eta}"
        )

    def _validate(self) -> bool:
        """False if a stop cut it short; the next launch then begins with it."""
        assert self.corpus.validation
        with liveness.doing("slow"):  # it may compile
            loss = mean_loss(
                self.engine, self.corpus, self.corpus.validation, lambda: self.world.any(self._stop_requested)[0]
            )
        if loss is None:
            return False
        self._require_finite(f"After step {self.state.step} the validation loss is", loss)
        note_validation(self.state, loss, self.spec)
        if self.metrics:
            self.metrics.add_validation(self.state.step, loss)
        self.reporter.say(f"step {self.state.step}  validation loss {loss:.4f}")
        self._report_progress()
        return True

    def _require_finite(self, subject: str, value: float) -> None:
        if not math.isfinite(value):
            self.saver.close()
            raise Failure(
                Reason.NON_FINITE_LOSS,
                f"{subject} {value}. Nothing of it was saved. Lower optimizer.learningRate; in fp16, try bf16-mixed.",
            )

    def _interval_has_passed(self) -> bool:
        policy = self.spec.checkpoints
        interval = policy.interval or (None if policy.every_steps else _DEFAULT_INTERVAL)
        return interval is not None and time.monotonic() - self._saved_at >= seconds(interval)

    def _save_is_due(self) -> bool:
        every = self.spec.checkpoints.every_steps
        if self.state.own_validation_loss is not None and self.checkpoints.keeps_best:
            self.saver.settle()  # it may be the better one
        is_regular = every is not None and self.state.step % every == 0
        return is_regular or self._precedes_a_short_step() or self.checkpoints.is_among_best(self.state)

    def _precedes_a_short_step(self) -> bool:
        """If the run is later made longer, it can then do that step again whole. That is worth a quick save only."""
        plan, corpus = self.results.plan, self.corpus
        is_short = 0 < corpus.total_examples - self.state.step * corpus.batch_size < corpus.batch_size
        return (
            is_short and self.spec.checkpoints.keep_last > 1 and (plan.trained_parameters or math.inf) < _QUICKLY_SAVED
        )

    def _save(self) -> None:
        self.world.on_leader(lambda: self.metrics.sync() if self.metrics else None)
        if self.spec.checkpoints.enabled:
            self.saver.start(self.state)
        self._saved_at = time.monotonic()

    def _collect_garbage(self) -> None:
        if self._steps_taken == _WARM_UP_STEPS:
            gc.collect()
            gc.freeze()  # what exists now lives to the end, and need not be looked at again
            gc.disable()
        elif self._steps_taken % _STEPS_BETWEEN_COLLECTIONS == 0:
            gc.collect()

    def _stopped(self) -> Outcome:
        kept = "which is saved" if self.spec.checkpoints.enabled else "without saving: checkpoints are off"
        return Outcome.of(Reason.PREEMPTED, f"Stopped after step {self.state.step}, {kept}.")

    def _finish(self) -> Outcome:
        gc.enable()
        self.reporter.enter("Exporting")
        self.world.on_leader(lambda: self.metrics.sync() if self.metrics else None)
        weights_step = self.results.choose_weights(self.engine, self.state)
        if self.corpus.test:
            self.state.test_loss = loss = mean_loss(self.engine, self.corpus, self.corpus.test, lambda: False) or 0.0
            self._require_finite("The test loss is", loss)
            self.reporter.say(f"Test loss {loss:.4f}")
            self._report_progress()
        return self.results.completed(self.state, self.results.write(self.engine, self.state, weights_step))

    def _report_progress(self) -> None:
        self.reporter.report.progress = self.state.progress(self.corpus.max_steps)
        self.pace.fill_in(self.reporter.report.progress)
        self.reporter.send()
