"""Takes a job that has passed the cheap checks through its data, its checkpoints and its weights to the loop."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version

from pydantic.alias_generators import to_camel

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Assignment, Outcome, Plan
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster.planning.plan import Planner
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.channel import Orders, Reporter
from trainmaster_trainer.data.corpus import Corpus, load_corpus
from trainmaster_trainer.engines.base import Engine, EngineInputs
from trainmaster_trainer.evaluation import is_finished
from trainmaster_trainer.fitting import knowing_the_data
from trainmaster_trainer.identity import Identity
from trainmaster_trainer.loop import Loop
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.weights import FirstWeights
from trainmaster_trainer.output.checkpoints import CheckpointStore, LoopState
from trainmaster_trainer.output.claims import Claim
from trainmaster_trainer.output.compiled import CompileCache
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.metrics import MetricsLog
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.saving import Saver
from trainmaster_trainer.output.tracking import start_tracker
from trainmaster_trainer.pace import Pace
from trainmaster_trainer.schedule import Schedule
from trainmaster_trainer.storage import Place
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.world import World

_LIBRARIES = ("trainmaster", "torch", "transformers")


@dataclass(frozen=True)
class Run:
    assignment: Assignment
    orders: Orders
    spec: Spec
    world: World
    reporter: Reporter
    earlier: Json  # run.json as it was found
    identity: Identity
    model: ModelDescription
    planner: Planner
    make_engine: Callable[[EngineInputs], Engine]
    task: Task
    adapter: Adapter | None
    fingerprint: Json

    def go(self, output: OutputFolder, claim: Claim | None, profiler: Profiler) -> Outcome:
        spec, world, reporter, report = self.spec, self.world, self.reporter, self.reporter.report
        reporter.enter("PreparingData")
        corpus = load_corpus(
            spec, self.task, self.identity.inputs, self.identity.recipe(spec, self.model), output, world
        )
        schedule = Schedule.of(spec, corpus.max_steps)
        _report_data(corpus, schedule, reporter)
        plan = report.plan = self._final_plan(corpus)
        report.lost_steps = self.earlier.get("lostSteps", 0) if self._continues_this_job else 0
        record = _settings(spec, plan, corpus, schedule) | {"fingerprint": self.fingerprint, "pins": self.identity.pins}
        record |= {"job": self.assignment.uid, "lostSteps": report.lost_steps, "plannedFor": self._planned_for}
        record |= {"compileFailure": self._compile_failure} if self._compile_failure else {}
        world.on_leader(lambda: output.write_run(record))

        checkpoints = CheckpointStore(output, spec, world)
        report.checkpoints = checkpoints.reported()
        results = Results(spec, plan, self.model, self.adapter, output, checkpoints, world, reporter)
        newest = checkpoints.latest.state.step if checkpoints.latest else 0
        if (exported := results.find()) and exported.step >= newest and is_finished(exported, spec, corpus):
            report.progress = self._own(exported).progress(corpus.max_steps)
            return results.completed(exported)
        self._require_variables(plan)
        saved = checkpoints.newest_intact(reporter.warn)
        report.checkpoints, state = checkpoints.reported(), self._own(saved.state if saved else LoopState())
        tracker = world.on_leader_only(lambda: start_tracker(spec, record, output.root))

        compile_cache = CompileCache(output, world) if plan.compiled else None
        if compile_cache:
            compile_cache.restore()
        engine = self._engine(plan, corpus, saved.folder if saved else None)
        if saved:
            reporter.say(f"Resuming after step {state.step}, from {saved.folder.location}")
        metrics = world.on_leader_only(lambda: MetricsLog(output, state.step, tracker))
        report.lost_steps = world.on_leader(lambda: self._count_lost_steps(output, metrics, state.step))
        return Loop(
            spec=spec,
            engine=engine,
            corpus=corpus,
            schedule=schedule,
            checkpoints=checkpoints,
            saver=Saver(checkpoints, engine, spec.checkpoints.background, world, reporter),
            results=results,
            metrics=metrics,
            claim=claim,
            profiler=profiler,
            compile_cache=compile_cache,
            pace=Pace(spec, self.model.shape, world),
            world=world,
            reporter=reporter,
            state=state,
        ).run()

    @property
    def _continues_this_job(self) -> bool:
        return self.earlier.get("job") == self.assignment.uid

    def _own(self, state: LoopState) -> LoopState:
        """Goodput sets kept time against held time, and both are of one TrainingJob."""
        kept = state.trained_seconds if state.job == self.assignment.uid else 0.0
        return state.model_copy(update={"job": self.assignment.uid, "trained_seconds": kept})

    @property
    def _planned_for(self) -> str:
        return f"{self.spec.pod_digest()} on {self.planner.hardware.name}"

    @property
    def _learned(self) -> Json:
        """What has failed with this spec on such a card is not tried again."""
        return self.earlier if self.earlier.get("plannedFor") == self._planned_for else {}

    @property
    def _compile_failure(self) -> str | None:
        return self.orders.compile_failure or self._learned.get("compileFailure")

    def _final_plan(self, corpus: Corpus) -> Plan:
        planner = knowing_the_data(self.planner, corpus)
        steps_down = max(self._learned.get("plan", {}).get("stepsDown", 0), self.orders.steps_down)
        if self._compile_failure:
            self.reporter.warn(f"Compiling failed, so the model runs uncompiled, and slower. {self._compile_failure}.")
            verdict = admit(planner.uncompiled(), steps_down)  # it needs more memory
        else:
            verdict = planner.verdict(steps_down)
        for warning in verdict.warnings:
            self.reporter.warn(warning)
        return verdict.plan

    def _require_variables(self, plan: Plan) -> None:
        """CUDA has read them by now, so only new processes can have others. The pod's own are left as they are."""
        wanted, given = plan.variables or {}, self.orders.variables
        wrong = [name for name in wanted | given if os.environ.get(name) == given.get(name) != wanted.get(name)]
        if self.world.any(bool(wrong))[0]:
            raise Failure(Reason.REPLANNED, f"The layout chosen for this model needs another {', '.join(wrong)}.")

    def _engine(self, plan: Plan, corpus: Corpus, checkpoint: Place | None) -> Engine:
        spec, world, source, weights = self.spec, self.world, self.identity.model, None
        if self.adapter or not checkpoint:
            self.reporter.enter("Downloading")
            files = world.on_each_node(source.fetch_weights) if source and spec.model.pretrained else []
            weights = FirstWeights(self.model, files, spec.training.seed, world.device)
            if self.adapter:
                self.adapter.check_base(weights, corpus.formats, self.reporter.warn)
        self.reporter.enter("LoadingModel")
        return self.make_engine(
            EngineInputs(spec, plan, self.model, world, self.adapter, weights, checkpoint, self.reporter.warn)
        )

    def _count_lost_steps(self, output: OutputFolder, metrics: MetricsLog | None, resumed: int) -> int:
        """The log on S3 lags behind the steps, so what the supervisor or the operator saw counts too."""
        reached = (
            max(metrics.last_step_found if metrics else 0, self.orders.last_step) if self._continues_this_job else 0
        )
        total = (self.reporter.report.lost_steps or 0) + max(0, reached - resumed)
        output.add_to_run({"lostSteps": total})
        return total


def _report_data(corpus: Corpus, schedule: Schedule, reporter: Reporter) -> None:
    reporter.report.data = corpus.counts
    for role, counts in (("train", corpus.counts.train), ("validation", corpus.counts.validation)):
        if counts and (counts.dropped or counts.truncated):
            reporter.warn(
                f"data.{role}: of {counts.kept + counts.dropped} rows, {counts.truncated} were cut to "
                f"training.sequenceLength, and {counts.dropped} were dropped as empty or too long."
            )
    if schedule.warmup_steps > corpus.max_steps:
        reporter.warn(f"The warm-up of {schedule.warmup_steps} steps outlasts the run's {corpus.max_steps}.")


def _settings(spec: Spec, plan: Plan, corpus: Corpus, schedule: Schedule) -> Json:
    resolved = spec.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=set(Spec.POD_FIELDS))
    del resolved["runPolicy"]
    return {
        "spec": resolved,
        "plan": plan.to_json(),
        "maxSteps": corpus.max_steps,
        "schedule": {to_camel(name): value for name, value in asdict(schedule).items()},
        "data": corpus.counts.to_json(),
        "formats": list(dict.fromkeys(corpus.formats)),
        "libraries": {
            name: version(name) for name in (*_LIBRARIES, *(["megatron-core"] if plan.engine == "megatron" else []))
        },
    }
