"""A whole run. What is cheap to check comes before what is slow to fetch."""

from trainmaster.api.report import Assignment, Outcome
from trainmaster_trainer.run.data import load_data
from trainmaster_trainer.run.finalize import finalize
from trainmaster_trainer.run.fitting import train_unless_finished, watched
from trainmaster_trainer.run.opening import connect, fetch_weights_ahead, locked_output
from trainmaster_trainer.run.resolve import resolve
from trainmaster_trainer.run.scoring import score_model
from trainmaster_trainer.run.settling import settled
from trainmaster_trainer.run.state import open_run
from trainmaster_trainer.run.sweep import run_sweep
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.storage.locations import locate


def train(assignment: Assignment, options: LaunchOptions, reporter: Reporter) -> Outcome:
    spec, world = connect(assignment, options, reporter)
    root = locate(spec.output.location, assignment.volumes)
    spec = settled(spec, assignment, root, world, reporter)
    if spec.sweep:  # which does the following for each of its trials, in turns
        return run_sweep(spec, root, assignment, options, world, reporter)
    job = resolve(spec, assignment.volumes, root, world, reporter)
    with locked_output(job.check_output, root, assignment, world) as (output, stop):
        fetch_weights_ahead(job, world)
        data = load_data(job, output, world, reporter)
        run = open_run(data, assignment, options, output, stop, world, reporter)
        if not spec.kind.trains:
            return watched(run, lambda: score_model(run))
        return watched(run, lambda: finalize(run, train_unless_finished(run)))
