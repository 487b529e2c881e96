"""Does all that needs no GPU, and leaves the results where training finds them. It never loads the weights."""

import os
from pathlib import Path

from trainmaster.api.placement import Resources
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Assignment, MountedInputs, Outcome
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster_trainer.run.data import load_data
from trainmaster_trainer.run.opening import locked_output
from trainmaster_trainer.run.planning import with_data_lengths
from trainmaster_trainer.run.resolve import resolve
from trainmaster_trainer.runtime.channel import SCRATCH_VARIABLE, Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.locations import locate


def prepare(assignment: Assignment, reach: MountedInputs, reporter: Reporter) -> Outcome:
    spec, world = Spec.model_validate(assignment.spec), World(Resources())
    if not reach.data:
        spec = spec.model_copy(update={"data": spec.data.model_copy(update={"train": None, "validation": None})})
    # Without its data a run cannot be told from another, so the output is then left alone.
    is_kept = reach.output and reach.data
    root = locate(
        spec.output.location if is_kept else str(Path(os.environ[SCRATCH_VARIABLE], "output")), assignment.volumes
    )

    job = resolve(spec, assignment.volumes, root, world, reporter)
    planner = job.planner
    for files in job.identity.with_weights(spec):
        files.check_weights()
    if reach.data:
        with locked_output(job, root, assignment, world) as (output, _):
            data = load_data(job, output, world, reporter)
        planner = with_data_lengths(data.job.planner, data.corpus)
    verdict = admit(planner)
    reporter.report.plan = verdict.plan
    for warning in verdict.warnings:
        reporter.warn(warning)

    reporter.enter("Downloading")
    for files in job.identity.with_weights(spec):
        try:
            files.fill_cache()
        except OSError as error:
            reporter.warn(
                f"The model cache could not be filled ({error.strerror or error}), so training downloads the weights."
            )
    verdict.plan.download_bytes = sum(files.download_bytes() for files in job.identity.with_weights(spec))
    rows = reporter.report.data and reporter.report.data.train
    ready = f" {rows.kept:,} rows are {'tokenized' if is_kept else 'checked'}." if rows else ""
    return Outcome.of(Reason.PREPARED, f"The job has passed the checks that need no GPU.{ready}")
