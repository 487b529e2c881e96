"""Runs a sweep. Each turn of a trial is an ordinary run that pauses, so it has the losses of the same job run alone."""

import gc
import math
from dataclasses import dataclass, field

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Assignment, Outcome, SweepStatus
from trainmaster.api.scores import answer_scores, of_each_set
from trainmaster.api.spec import Spec
from trainmaster.api.trials import Trial, describe_settings, trials_of
from trainmaster.planning.sweeps import rungs
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.sweep_record import Rung
from trainmaster_trainer.run.finalize import finalize
from trainmaster_trainer.run.fitting import train_unless_finished, watched
from trainmaster_trainer.run.halving import standing
from trainmaster_trainer.run.state import Run, open_run
from trainmaster_trainer.run.sweep_folder import SweepFolder, open_sweep
from trainmaster_trainer.run.winner import crown
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath

_LOSES = (Reason.NON_FINITE_LOSS, Reason.NO_REWARD_SIGNAL)  # the settings' doing, and so a result
_UNSCORED = "Its score could not be measured."


@dataclass
class _Sweep:
    spec: Spec
    folder: SweepFolder
    assignment: Assignment
    options: LaunchOptions
    frozen: dict = field(default_factory=dict)

    def __post_init__(self) -> None:
        assert self.spec.sweep
        self.record, self.world, self.reporter = self.folder.record, self.folder.world, self.folder.reporter
        self.trials = trials_of(self.spec)
        self.shares, self.counts = zip(*rungs(len(self.trials), self.spec.sweep.stop_early), strict=True)
        self.log = LaunchLog(
            self.folder.output, self.reporter, {"job": self.assignment.uid, "attempt": self.assignment.attempt}
        )
        for trial, own in zip(self.trials, self.record.trials, strict=True):
            if own.spec_digest != trial.spec.pod_digest() or own.problem == _UNSCORED:  # it may now end otherwise
                own.reason, own.problem, own.rungs = None, None, own.rungs[: len(self.shares) - 1]
            if self.record.job != self.assignment.uid:
                own.seconds, own.lost_steps = 0.0, 0
        self.record.job = self.assignment.uid

    def run(self) -> Outcome:
        last: tuple[int, Run] | None = None  # the trial that was last taken to its end
        while (now := standing(self.record, self.counts)).left:
            number, rung = now.next or (now.left[0], len(self.shares) - 1)
            self._announce(self.trials[number], len(now.left))
            if not now.next and last and last[0] == number:
                return crown(self.spec, self.folder, self.log, self.trials[number], last[1])
            try:
                run = self._take_turn(self.trials[number], rung)
            except Failure as failure:
                raise self.trials[number].blamed(failure) from failure
            if isinstance(run, Outcome):
                return run
            last = (number, run) if rung == len(self.shares) - 1 else None
        reason = Reason(self.record.trials[0].reason or Reason.NON_FINITE_LOSS)
        raise Failure(reason, f"spec.sweep: every trial was lost. In {self.trials[0]}: {self.record.trials[0].problem}")

    def _announce(self, trial: Trial, left: int) -> None:
        others = sum(each.seconds for number, each in enumerate(self.record.trials) if number != trial.number)
        self.reporter.report.sweep = SweepStatus(
            trials=len(self.trials),
            left=left,
            running=trial.number,
            settings=describe_settings(trial.settings),
            other_seconds=round(others, 2),
        )

    def _take_turn(self, trial: Trial, rung: int) -> Run | Outcome:
        """The run, once its score or its loss is recorded. An outcome if it was stopped."""
        if self.world.any(self.folder.stop.is_made)[0]:
            return Outcome.of(Reason.PREEMPTED, "Stopped between two trials.")
        own, report = self.record.trials[trial.number], self.reporter.report
        data, output = self.folder.open_trial(trial.spec)
        options = self.options.model_copy(update={"last_step": 0})  # which may be another trial's
        report.progress = None
        run = open_run(data, self.assignment, options, output, self.folder.stop, self.world, self.reporter, self.frozen)
        pause_at = math.ceil(self.shares[rung] * run.corpus.max_steps)
        needs_answers = self.shares[rung] == 1 or self.record.metric in of_each_set(self.spec, answer_scores(self.spec))
        self.reporter.say(f"Sweep: {trial}, to step {pause_at} of {run.corpus.max_steps}")

        def work() -> Outcome:
            outcome = train_unless_finished(run, pause_at if self.shares[rung] < 1 else math.inf)
            report.model = report.commits = None  # only the winner is the job's result
            return finalize(run, outcome, only_validation=not needs_answers)

        self.world.on_each_node(output.root.forget_fetched)
        try:
            if (outcome := watched(run, work)).cause is not Reason.COMPLETED:
                return outcome
            measured = run.evaluation.file.result(self.record.metric)
            own.reason, own.problem = (None, None) if measured else (Reason.EVALUATION_FAILED, _UNSCORED)
        except Failure as failure:
            if failure.reason not in _LOSES:
                raise
            measured, own.reason, own.problem = None, failure.reason, failure.message.partition(" Nothing of it")[0]
        own.steps, own.seconds = (
            (report.progress.step, report.progress.trained_seconds or 0.0) if report.progress else (0, 0.0)
        )
        own.score, own.spec_digest = measured.scores[self.record.metric] if measured else None, trial.spec.pod_digest()
        own.lost_steps = report.lost_steps or 0
        if measured and own.score is not None:
            own.rungs[rung:] = [Rung(step=own.steps, score=own.score, measured=measured.to_json())]
        else:
            self.reporter.warn(f"In the sweep, {trial} is lost. {own.problem}")
        self._end_turn(output.root)
        return run

    def _end_turn(self, folder: StoragePath) -> None:
        self.folder.stop.release()  # until the next step there is nothing to save
        self.folder.write()
        self.world.on_each_node(folder.forget_fetched)
        self.world.on_leader(self.log.write)
        gc.unfreeze()  # or the engine would stay. The next one collects it before it is built
        gc.enable()


def run_sweep(
    spec: Spec, root: StoragePath, assignment: Assignment, options: LaunchOptions, world: World, reporter: Reporter
) -> Outcome:
    with open_sweep(spec, root, assignment, world, reporter) as folder:
        return _Sweep(spec, folder, assignment, options).run()
