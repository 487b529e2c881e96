"""The parts of a run that outlast its trainer: its plan, its record, its results and its scores."""

from dataclasses import asdict, dataclass
from importlib.metadata import version

from pydantic.alias_generators import to_camel

from trainmaster.api.reasons import Failure
from trainmaster.api.report import Assignment, Plan
from trainmaster_trainer.evaluation.evaluator import Evaluator
from trainmaster_trainer.evaluation.generation import Generation
from trainmaster_trainer.output.checkpoints import CheckpointStore, TrainerState
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.record import RunRecord, run_id
from trainmaster_trainer.output.recorder import Recorder
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.tracking import Trackers
from trainmaster_trainer.run.data import JobWithData
from trainmaster_trainer.run.earlier_releases import reading_warning
from trainmaster_trainer.run.planning import final_plan, with_data_lengths
from trainmaster_trainer.run.resume import Conflict, Finished, Fresh, Resume, decide
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.runtime.stopping import StopRequest
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.training.schedule import Schedule

_LIBRARIES = ("trainmaster", "torch", "transformers")


@dataclass
class Run:
    data: JobWithData
    options: LaunchOptions
    earlier: RunRecord | None  # as this launch found it
    results: Results
    evaluator: Evaluator
    launch_log: LaunchLog
    trackers: Trackers
    stop: StopRequest

    def __post_init__(self) -> None:
        self.job, self.corpus = self.data.job, self.data.corpus
        self.world, self.reporter, self.recorder = self.results.world, self.results.reporter, self.results.recorder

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
) -> Run:
    job, spec, report = data.job, data.job.spec, reporter.report
    earlier = world.on_leader(lambda: job.record_in(output.root))
    if warning := world.on_leader(lambda: reading_warning(job.earlier, data.corpus, output.root)):
        reporter.warn(warning)
    plan, launch = _planned_launch(data, earlier, options, reporter)
    launch.id = world.on_leader(lambda: run_id(output.root, earlier, job.fingerprint, assignment.uid))
    launch.job, launch.lost_steps = (
        assignment.uid,
        earlier.lost_steps if earlier and earlier.job == assignment.uid else 0,
    )
    recorder, checkpoints = Recorder.of(output, earlier, launch, reporter.warn), CheckpointStore(output, spec, world)
    report.plan, report.lost_steps, report.checkpoints = plan, launch.lost_steps, checkpoints.reported()
    results = Results(spec, plan, job.model, job.adapter, output, recorder, checkpoints, world, reporter)
    is_squad, memory = set(data.corpus.formats) == {"squad"}, job.planner.hardware.memory
    generation = Generation(results, data.questions, is_squad, memory, stop) if data.questions else None
    evaluator = Evaluator(
        results, generation, job.identity.model if spec.model.pretrained else None, assignment.volumes
    )
    launch_log = LaunchLog(output, reporter, {"job": assignment.uid, "attempt": assignment.attempt})
    return Run(data, options, earlier, results, evaluator, launch_log, Trackers(), stop)


def _planned_launch(
    data: JobWithData, earlier: RunRecord | None, options: LaunchOptions, reporter: Reporter
) -> tuple[Plan, RunRecord]:
    job, spec, corpus = data.job, data.job.spec, data.corpus
    if (schedule := Schedule.of(spec, corpus.max_steps)).warmup_steps > corpus.max_steps:
        reporter.warn(f"The warm-up of {schedule.warmup_steps} steps outlasts the run's {corpus.max_steps}.")
    planned_for = f"{spec.pod_digest()} on {job.planner.hardware.name}"
    known = earlier if earlier and earlier.planned_for == planned_for else None
    steps_down = max(options.steps_down, (known.steps_down or known.plan.get("stepsDown", 0)) if known else 0)
    compile_failure = options.compile_failure or (known.compile_failure if known else None)
    plan, warnings = final_plan(with_data_lengths(job.planner, corpus), steps_down, compile_failure)
    for warning in warnings:
        reporter.warn(warning)
    launch = RunRecord(
        spec=spec.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={*spec.POD_FIELDS, "run_policy"}),
        plan=plan.to_json(),
        max_steps=corpus.max_steps,
        schedule={to_camel(name): value for name, value in asdict(schedule).items()},
        libraries={name: version(name) for name in (*_LIBRARIES, *["megatron-core"] * (plan.engine == "megatron"))},
        fingerprint=job.fingerprint,
        reading=corpus.reading,
        pins=job.identity.pins,
        data=corpus.counts.to_json(),
        formats=list(dict.fromkeys(corpus.formats)),
        planned_for=planned_for,
        steps_down=steps_down or None,
        compile_failure=compile_failure,
    )
    if job.earlier and job.is_earlier_run:
        launch.began_in_format, launch.digests = job.earlier.began_in_format, job.identity.whole_digests
    return plan, launch


def find_start(run: Run) -> Fresh | Resume | Finished:
    """A checkpoint's files are checked only once it is chosen."""
    results, store, found = run.results, run.results.checkpoints, run.results.find()
    export, missing = (Finished(*found), results.missing_files()) if found else (None, [])
    while True:
        start = decide(run.job.spec, run.corpus, run.recorder.record, store.kept, export, missing)
        if isinstance(start, Conflict):
            raise Failure(start.reason, start.message)
        if not isinstance(start, Resume) or store.is_intact(start.checkpoint):
            return start
        store.pass_over(start.checkpoint)
