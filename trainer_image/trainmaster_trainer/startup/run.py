"""Takes a job that has passed the cheap checks through its data, its checkpoints and its weights to the loop."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version

from pydantic.alias_generators import to_camel

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Assignment, Outcome, Plan
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster.planning.plan import Planner
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.engines.base import COMPUTE_DTYPES, Engine, EngineInputs
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.checkpoints import CheckpointStore, LoopState
from trainmaster_trainer.output.compiled import CompileCache
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.metric_lines import last_logged_step
from trainmaster_trainer.output.metrics import MetricsLog, rewind_log
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.output.record import RunRecord, find_run, run_id
from trainmaster_trainer.output.replacing import finish_switches
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.saving import Saver
from trainmaster_trainer.output.tracking import Trackers
from trainmaster_trainer.output.writer_lock import WriterLock
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.runtime.stopping import StopRequest
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.startup.answering import Answering, Stopped
from trainmaster_trainer.startup.assembling import Assembly
from trainmaster_trainer.startup.assessing import Assessment
from trainmaster_trainer.startup.concluding import Conclusion
from trainmaster_trainer.startup.first_release import as_this_release_sees_it, reading_warning
from trainmaster_trainer.startup.fitting import with_data_lengths
from trainmaster_trainer.startup.identity import Identity
from trainmaster_trainer.startup.inputs import load_corpus
from trainmaster_trainer.startup.resuming import choose_checkpoint, examples_drawn
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.training.corpus import Corpus
from trainmaster_trainer.training.evaluation import is_finished
from trainmaster_trainer.training.loop import Loop
from trainmaster_trainer.training.progress import ProgressLog
from trainmaster_trainer.training.save_policy import SavePolicy
from trainmaster_trainer.training.schedule import Schedule
from trainmaster_trainer.training.throughput import Throughput

_LIBRARIES = ("trainmaster", "torch", "transformers")


@dataclass(frozen=True)
class Run:
    assignment: Assignment
    options: LaunchOptions
    spec: Spec
    world: World
    reporter: Reporter
    identity: Identity
    model: ModelDescription
    second: ModelDescription | None
    planner: Planner
    make_engine: Callable[[EngineInputs], Engine]
    task: Task
    adapter: Adapter | None
    fingerprint: Json

    def earlier_run(self, root: StoragePath) -> Json:
        return as_this_release_sees_it(find_run(root), self.fingerprint, self.identity.inputs)

    def go(self, output: OutputFolder, lock: WriterLock | None, profiler: Profiler) -> Outcome:
        spec, identity = self.spec, self.identity
        self.world.on_leader(lambda: finish_switches(output, self.reporter.warn))
        self.reporter.enter("PreparingData")
        recipe = identity.recipe(spec, self.model)
        corpus, model = load_corpus(
            spec, self.task, self.model, identity.inputs, recipe, output, self.world, self.reporter.note_rows
        )
        adapter = self.adapter if model is self.model else identity.adapter(spec, model)
        return replace(self, model=model, adapter=adapter)._train(corpus, output, lock, profiler)

    def _train(self, corpus: Corpus, output: OutputFolder, lock: WriterLock | None, profiler: Profiler) -> Outcome:
        spec, world, reporter, report = self.spec, self.world, self.reporter, self.reporter.report
        earlier = world.on_leader(lambda: self.earlier_run(output.root))
        if warning := world.on_leader(lambda: reading_warning(earlier, corpus, output.root)):
            reporter.warn(warning)
        schedule = Schedule.of(spec, corpus.max_steps)
        _report_data(corpus, schedule, reporter)
        plan, learned = self._final_plan(corpus, earlier)
        is_same_job = earlier.get("job") == self.assignment.uid
        report.plan, report.lost_steps = plan, earlier.get("lostSteps", 0) if is_same_job else 0
        launch = _settings(spec, plan, corpus, schedule) | {"fingerprint": self.fingerprint, "pins": self.identity.pins}
        launch |= {"job": self.assignment.uid, "lostSteps": report.lost_steps} | learned
        launch["id"] = world.on_leader(lambda: run_id(output.root, earlier, self.fingerprint, self.assignment.uid))
        record = RunRecord.of(output, earlier, launch, reporter.warn)

        checkpoints = CheckpointStore(output, spec, world)
        report.checkpoints = checkpoints.reported()
        results = Results(spec, plan, self.model, self.adapter, output, record, checkpoints, world, reporter)
        stop = StopRequest(lock.note_stopping if lock else lambda: None)
        source = self.identity.model if spec.model.pretrained else None
        assessment = Assessment(results, self._answering(plan, corpus, output, stop), source, self.assignment.volumes)
        launch_log = LaunchLog(output, reporter, {"job": self.assignment.uid, "attempt": self.assignment.attempt})
        conclusion = Conclusion(results, assessment, launch_log, Trackers())
        try:
            outcome = (
                self._already_finished(results, corpus) or self._loop(conclusion, corpus, earlier, stop, profiler).run()
            )
            if outcome.cause is Reason.COMPLETED:
                outcome = conclusion.complete(outcome)
        except Stopped:
            outcome = Outcome.of(Reason.PREEMPTED, "Stopped while answering held-out rows. The model is written.")
        except BaseException:
            if world.is_leader and "firstStep" in launch_log.facts:
                launch_log.write()
            conclusion.trackers.finish(Reason.CRASHED)
            raise
        world.on_leader(lambda: conclusion.trackers.finish(outcome.cause))
        return outcome

    def _answering(self, plan: Plan, corpus: Corpus, output: OutputFolder, stop: StopRequest) -> Answering | None:
        spec, dtype = self.spec, COMPUTE_DTYPES[plan.precision]
        if not (spec.evaluation.generate and corpus.to_answer):
            return None
        fitting = self.planner.hardware.memory, bool(spec.lora and spec.lora.quantize)
        return Answering(
            spec.evaluation.generate,
            corpus.to_answer,
            set(corpus.formats) == {"squad"},
            self.model,
            spec.training.seed,
            dtype,
            *fitting,
            output,
            self.world,
            stop,
        )

    def _loop(
        self, conclusion: Conclusion, corpus: Corpus, earlier: Json, stop: StopRequest, profiler: Profiler
    ) -> Loop:
        spec, world, reporter, report = self.spec, self.world, self.reporter, self.reporter.report
        results, assessment, is_same_job = (
            conclusion.results,
            conclusion.assessment,
            earlier.get("job") == self.assignment.uid,
        )
        plan, output, record, checkpoints = results.plan, results.output, results.record, results.checkpoints
        launch, schedule = record.launch, Schedule.of(spec, corpus.max_steps)
        learned = {key: launch[key] for key in ("plannedFor", "stepsDown", "compileFailure") if key in launch}
        self._require_variables(plan)
        exported, logged = results.exported_step(), world.on_leader(lambda: last_logged_step(output.root))
        logged_here = logged if record.content["history"] else 0  # and not by a run that had no results
        saved, corpus = choose_checkpoint(checkpoints, corpus, record.content, exported, logged_here, reporter.warn)
        report.checkpoints, state = checkpoints.reported(), self._own(saved.state if saved else LoopState())
        # Until a step has been trained, the record gains only what the next launch must know.
        world.on_leader(lambda: record.write(**learned if len(learned) > 1 else {}))
        record.rewind(state.step, saved.run if saved else None)
        # The log on S3 lags behind the steps, so what the supervisor or the operator saw counts too.
        lost = max(0, max(logged, self.options.last_step) - state.step) if is_same_job else 0
        report.lost_steps = launch["lostSteps"] = (report.lost_steps or 0) + lost
        world.on_leader(lambda: conclusion.trackers.start(spec, launch, output.root, reporter.warn))
        if not saved:
            assessment.before_training()

        compile_cache = CompileCache(output, world) if plan.compiled else None
        if compile_cache:
            compile_cache.restore()
        parts = self.identity, self.model, self.second, self.adapter, self.fingerprint, self.make_engine
        engine, weights = Assembly(spec, world, reporter, *parts).engine(
            plan, corpus, output, saved.folder if saved else None, earlier
        )
        launch["plan"] = plan.to_json()
        if weights and (weights.carried or weights.is_untied):
            launch["needsSource"] = True  # a checkpoint does not say so
        if saved:
            reporter.say(f"Resuming after step {state.step}, from {saved.folder.location}")
        rewind = partial(rewind_log, output, state.step, exported, reporter.warn)
        log = MetricsLog(output, conclusion.trackers, rewind) if world.is_leader else None
        saver = Saver(checkpoints, record, engine, spec.checkpoints.background, world, reporter)
        return Loop(
            spec=spec,
            engine=engine,
            corpus=corpus,
            schedule=schedule,
            saves=SavePolicy(spec, plan, corpus, checkpoints, saver),
            results=results,
            progress=ProgressLog(log, Throughput(spec, self.model.shape, world), corpus.max_steps, world, reporter),
            stop=stop,
            note_baseline=assessment.note_baseline if assessment.lacks_baseline else None,
            launch_log=conclusion.launch_log,
            profiler=profiler,
            compile_cache=compile_cache,
            world=world,
            reporter=reporter,
            state=state,
            reached_before=state.step + lost,
        )

    def _already_finished(self, results: Results, corpus: Corpus) -> Outcome | None:
        record, latest = results.record, results.checkpoints.latest
        if not (found := results.find()):
            return None
        state, marker = found
        has_drawn_all = examples_drawn(state, record.content, corpus) >= corpus.examples_after(state.step)
        if (latest and latest.state.step > state.step) or not (is_finished(state, self.spec, corpus) and has_drawn_all):
            return None
        if missing := results.missing_files():
            if latest and latest.state.step == state.step:
                return None  # it is exported again
            self.reporter.warn(f"Missing from the result, with no checkpoint to write it again: {', '.join(missing)}.")
        if "result" not in record.content:  # a longer run was begun and given up, or the last launch was killed
            record.rewind(state.step)
            self.world.on_leader(lambda: rewind_log(results.output, state.step, 0, self.reporter.warn))
        self.reporter.report.progress = self._own(state).progress(corpus.max_steps)
        return results.completed(state, marker)

    def _own(self, state: LoopState) -> LoopState:
        """Goodput sets kept time against held time, and both are of one TrainingJob."""
        kept = state.trained_seconds if state.job == self.assignment.uid else 0.0
        return state.model_copy(update={"job": self.assignment.uid, "trained_seconds": kept})

    def _final_plan(self, corpus: Corpus, earlier: Json) -> tuple[Plan, Json]:
        """With what has failed under this spec on such a card, which later launches do not try again."""
        planned_for = f"{self.spec.pod_digest()} on {self.planner.hardware.name}"
        known = earlier if earlier.get("plannedFor") == planned_for else {}
        planner = with_data_lengths(self.planner, corpus)
        steps_down = max(known.get("stepsDown", known.get("plan", {}).get("stepsDown", 0)), self.options.steps_down)
        if compile_failure := self.options.compile_failure or known.get("compileFailure"):
            self.reporter.warn(f"Compiling failed, so the model runs uncompiled, and slower. {compile_failure}.")
            verdict = admit(planner.uncompiled(), steps_down)  # it needs more memory
        else:
            verdict = planner.verdict(steps_down)
        for warning in verdict.warnings:
            self.reporter.warn(warning)
        failed = {"stepsDown": steps_down, "compileFailure": compile_failure} if steps_down or compile_failure else {}
        return verdict.plan, {"plannedFor": planned_for} | failed

    def _require_variables(self, plan: Plan) -> None:
        """CUDA has read them by now, so only new processes can have others. The pod's own are left as they are."""
        wanted, given = plan.variables or {}, self.options.variables
        wrong = [name for name in wanted | given if os.environ.get(name) == given.get(name) != wanted.get(name)]
        if self.world.any(bool(wrong))[0]:
            raise Failure(Reason.REPLANNED, f"The layout chosen for this model needs another {', '.join(wrong)}.")


def _report_data(corpus: Corpus, schedule: Schedule, reporter: Reporter) -> None:
    reporter.report.data = corpus.counts
    for warning in corpus.warnings:
        reporter.warn(warning)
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
        "reading": corpus.reading,
        "data": corpus.counts.to_json(),
        "formats": list(dict.fromkeys(corpus.formats)),
        "libraries": {
            name: version(name) for name in (*_LIBRARIES, *(["megatron-core"] if plan.engine == "megatron" else []))
        },
    }
