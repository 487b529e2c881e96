"""Does all that needs no GPU, and leaves the results where training finds them. It never loads the weights."""

import os
from pathlib import Path

import transformers

from trainmaster.api.placement import Resources
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Assignment, Outcome, Reach
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster_trainer.engines.choice import check_installed
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.publishing import check_access
from trainmaster_trainer.output.writer_lock import WriterLock
from trainmaster_trainer.runtime.channel import SCRATCH_VARIABLE, Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.startup.checking import check_job
from trainmaster_trainer.startup.fitting import with_data_lengths
from trainmaster_trainer.startup.inputs import load_corpus
from trainmaster_trainer.startup.tasks import TASKS
from trainmaster_trainer.storage.locations import locate


def prepare(assignment: Assignment, reach: Reach, reporter: Reporter) -> Outcome:
    transformers.logging.disable_progress_bar()
    spec, world = Spec.model_validate(assignment.spec), World(Resources())
    if not reach.data:
        spec = spec.model_copy(update={"data": spec.data.model_copy(update={"train": None, "validation": None})})
    # Without its data a run cannot be told from another, so the output is then left alone.
    is_kept = reach.output and reach.data
    root = locate(
        spec.output.location if is_kept else str(Path(os.environ[SCRATCH_VARIABLE], "output")), assignment.volumes
    )

    reporter.enter("Downloading")
    job = check_job(spec, assignment.volumes, root, world)
    reporter.report.plan, planner = job.plan, job.planner
    check_installed(job.plan)
    job.check_output(root)
    check_access(spec.output)
    for files in job.identity.with_weights(spec):
        files.check_weights()
    if reach.data:
        task, recipe = TASKS[spec.task].rows(spec, job.model), job.identity.recipe(spec, job.model)
        lock = WriterLock(root, assignment.uid, assignment.attempt)
        try:
            reporter.enter("PreparingData")
            output = OutputFolder(root, lock.number)
            corpus, _ = load_corpus(
                spec, task, job.model, job.identity.inputs, recipe, output, world, reporter.note_rows
            )
        finally:
            lock.release()
        reporter.report.data, planner = corpus.counts, with_data_lengths(planner, corpus)
        for warning in corpus.warnings:
            reporter.warn(warning)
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
