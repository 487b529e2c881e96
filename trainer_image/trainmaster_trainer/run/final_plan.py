"""The plan that a process trains with, and what run.json will say of it."""

from dataclasses import asdict
from importlib.metadata import version

from pydantic.alias_generators import to_camel

from trainmaster.api.report import Plan
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.record import Ancestor, FromRows, RunRecord, lineage_of
from trainmaster_trainer.run.data import JobWithData
from trainmaster_trainer.run.planning import final_plan
from trainmaster_trainer.run.resolve import ResolvedJob
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.training.schedule import Schedule

_LIBRARIES = ("trainmaster", "torch", "transformers")


def _from_rows(model: ModelDescription) -> FromRows:
    labels = list(model.config.id2label.values()) if model.classifies else None
    return FromRows(
        labels=labels,
        problem_type=model.problem_type if model.classifies else None,
        cuts_inputs=model.cuts_inputs,
        turns_thinking_on=model.turns_thinking_on,
    )


def _lineage(job: ResolvedJob) -> list[Ancestor] | None:
    """An adapter's includes its base's."""
    adapter, base = job.identity.earlier_adapter, job.model.origin.folder if job.spec.model.pretrained else None
    folders = filter(None, (adapter.fetch_description() if adapter else None, base))
    return next(filter(None, (lineage_of(StoragePath(str(each), str(each))) for each in folders)), None)


def plan_and_record(
    data: JobWithData, earlier: RunRecord | None, options: LaunchOptions, reporter: Reporter
) -> tuple[Plan, RunRecord]:
    job, spec, corpus = data.job, data.job.spec, data.corpus
    if (schedule := Schedule.of(spec, corpus.max_steps)).warmup_steps > corpus.max_steps > 0:
        reporter.warn(f"The warm-up of {schedule.warmup_steps} steps outlasts the run's {corpus.max_steps}.")
    planned_for = f"{spec.pod_digest()} on {job.planner.hardware.name}"
    known = earlier if earlier and earlier.planned_for == planned_for else None
    steps_down = max(options.steps_down, (known.steps_down or known.plan.get("stepsDown", 0)) if known else 0)
    compile_failure = options.compile_failure or (known.compile_failure if known else None)
    plan, warnings = final_plan(data.planner, steps_down, compile_failure)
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
        from_rows=_from_rows(job.model),
        lineage=_lineage(job),
        planned_for=planned_for,
        steps_down=steps_down or None,
        compile_failure=compile_failure,
    )
    if job.earlier and job.is_earlier_run:
        launch.began_in_format, launch.digests = job.earlier.began_in_format, job.identity.whole_digests
    return plan, launch
