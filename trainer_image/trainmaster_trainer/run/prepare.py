"""Does all that needs no GPU, and leaves the results where training finds them. It never loads the weights."""

import os
from contextlib import nullcontext
from pathlib import Path

from trainmaster.api.placement import Resources
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Assignment, MountedInputs, Outcome
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster.planning.sweeps import plan_trials
from trainmaster.planning.verdict import Verdict
from trainmaster_trainer.run.data import load_data
from trainmaster_trainer.run.opening import locked_output
from trainmaster_trainer.run.resolve import ResolvedJob, resolve
from trainmaster_trainer.run.settling import settled
from trainmaster_trainer.run.sweep_folder import SweepFolder, open_sweep
from trainmaster_trainer.runtime.channel import SCRATCH_VARIABLE, Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.locations import locate


def _without_data(spec: Spec) -> Spec:
    """And without its requirements, which may name scores that only the rows give."""
    data = spec.data.model_copy(update={"train": None, "validation": None})
    return spec.model_copy(update={"data": data, "evaluation": spec.evaluation.model_copy(update={"require": None})})


def prepare(assignment: Assignment, reach: MountedInputs, reporter: Reporter) -> Outcome:
    spec, world = Spec.model_validate(assignment.spec), World(Resources())
    # Without its data a run cannot be told from another, so the output is then left alone.
    is_kept = reach.output and reach.data
    root = locate(
        spec.output.location if is_kept else str(Path(os.environ[SCRATCH_VARIABLE], "output")), assignment.volumes
    )
    spec, jobs = settled(spec, assignment, root, world, reporter), list[ResolvedJob]()

    def check(own: Spec, sweep: SweepFolder | None) -> Verdict:
        if sweep:
            jobs.append((data := sweep.open_trial(own)[0]).job)
        else:
            jobs.append(resolve(own if reach.data else _without_data(own), assignment.volumes, root, world, reporter))
        for files in jobs[0].identity.with_weights(spec) if len(jobs) == 1 else ():
            files.check_weights()
        if not reach.data:
            return admit(jobs[-1].planner)
        if not sweep:
            with locked_output(jobs[-1].check_output, root, assignment, world) as (output, _):
                data = load_data(jobs[-1], output, world, reporter)
        return admit(data.planner)

    with open_sweep(spec, root, assignment, world, reporter) if spec.sweep and reach.data else nullcontext() as sweep:
        verdict = plan_trials(spec, lambda own: check(own, sweep))
    job, reporter.report.plan = jobs[0], verdict.plan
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
    rows = reporter.report.data and (reporter.report.data.train or reporter.report.data.validation)
    ready = f" {rows.kept:,} rows are {'tokenized' if is_kept else 'checked'}." if rows else ""
    return Outcome.of(Reason.PREPARED, f"The job has passed the checks that need no GPU.{ready}")
