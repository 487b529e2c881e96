"""The parts of a run that outlast its trainer: its plan, its record, its results and its scores."""

from dataclasses import dataclass

from trainmaster.api.report import Assignment
from trainmaster_trainer.evaluation.runner import EvaluationRunner
from trainmaster_trainer.output.checkpoints import CheckpointStore, TrainerState
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.record import RunRecord, run_id
from trainmaster_trainer.output.recorder import Recorder
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.tracking import Trackers
from trainmaster_trainer.run.commits import check_commits
from trainmaster_trainer.run.data import JobWithData
from trainmaster_trainer.run.earlier_releases import reading_warning
from trainmaster_trainer.run.evaluators import build_evaluation
from trainmaster_trainer.run.final_plan import plan_and_record
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.runtime.stopping import StopRequest
from trainmaster_trainer.runtime.world import World


@dataclass
class Run:
    data: JobWithData
    options: LaunchOptions
    earlier: RunRecord | None  # as this launch found it
    results: Results
    evaluation: EvaluationRunner
    launch_log: LaunchLog
    trackers: Trackers
    stop: StopRequest
    assignment: Assignment

    def __post_init__(self) -> None:
        self.job, self.corpus = self.data.job, self.data.corpus
        self.world, self.reporter, self.recorder = self.results.world, self.results.reporter, self.results.recorder

    def check_sources(self) -> None:
        check_commits(self.job.spec, self.assignment, self.world)

    def start_trackers(self) -> None:
        spec, record, output = self.job.spec, self.recorder.launch.to_json(), self.results.output
        self.world.on_leader(lambda: self.trackers.start(spec, record, output, self.reporter.warn))

    def as_own(self, state: TrainerState) -> TrainerState:
        """Goodput sets kept time against held time, and both are of one TrainingJob."""
        job = self.recorder.launch.job
        return state.model_copy(update={"job": job, "trained_seconds": state.trained_seconds * (state.job == job)})


def open_run(
    data: JobWithData,
    assignment: Assignment,
    options: LaunchOptions,
    output: OutputFolder,
    stop: StopRequest,
    world: World,
    reporter: Reporter,
    frozen: dict | None = None,
) -> Run:
    job, spec, report = data.job, data.job.spec, reporter.report
    earlier = world.on_leader(lambda: job.record_in(output.root))
    if warning := world.on_leader(lambda: reading_warning(job.earlier, data.corpus, output.root)):
        reporter.warn(warning)
    plan, launch = plan_and_record(data, earlier, options, reporter)
    launch.id = world.on_leader(lambda: run_id(output.root, earlier, job.fingerprint, assignment.uid))
    launch.job, launch.lost_steps = (
        assignment.uid,
        earlier.lost_steps if earlier and earlier.job == assignment.uid else 0,
    )
    recorder, checkpoints = Recorder.of(output, earlier, launch, reporter.warn), CheckpointStore(output, spec, world)
    report.plan, report.lost_steps, report.checkpoints = plan, launch.lost_steps, checkpoints.reported()
    results = Results(spec, plan, job.model, job.adapter, output, recorder, checkpoints, world, reporter, frozen)
    evaluation = build_evaluation(data, results, assignment.volumes, stop)
    launch_log = LaunchLog(output, reporter, {"job": assignment.uid, "attempt": assignment.attempt})
    return Run(data, options, earlier, results, evaluation, launch_log, Trackers(), stop, assignment)
