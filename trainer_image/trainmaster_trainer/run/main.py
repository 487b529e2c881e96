"""A whole run. What is cheap to check comes before what is slow to fetch."""

from trainmaster.api.reasons import Reason
from trainmaster.api.report import Assignment, Outcome
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.run.build import build_trainer
from trainmaster_trainer.run.data import load_data
from trainmaster_trainer.run.finalize import accept_result, finalize, note_crash
from trainmaster_trainer.run.opening import connect, fetch_weights_ahead, locked_output
from trainmaster_trainer.run.resolve import resolve
from trainmaster_trainer.run.resume import Finished
from trainmaster_trainer.run.starting import find_start
from trainmaster_trainer.run.state import Run, open_run
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.runtime.stopping import Stopped
from trainmaster_trainer.storage.locations import locate


def train(assignment: Assignment, options: LaunchOptions, reporter: Reporter) -> Outcome:
    spec, world = connect(assignment, options, reporter)
    root = locate(spec.output.location, assignment.volumes)
    job = resolve(spec, assignment.volumes, root, world, reporter)
    with locked_output(job, root, assignment, world) as (output, stop):
        fetch_weights_ahead(job, world)
        data = load_data(job, output, world, reporter)
        run = open_run(data, assignment, options, output, stop, world, reporter)
        try:
            outcome = _train_unless_finished(run)
            if outcome.cause is Reason.COMPLETED:
                finalize(run, outcome)
        except Stopped:
            outcome = Outcome.of(Reason.PREEMPTED, "Stopped while answering held-out rows.")
        except BaseException:
            note_crash(run)
            raise
        world.on_leader(lambda: run.trackers.finish(outcome.cause))
        return outcome


def _train_unless_finished(run: Run) -> Outcome:
    if isinstance(start := find_start(run), Finished):
        return accept_result(run, start)
    profiler = Profiler(run.job.spec.profiling, run.results.output.root, run.world)
    with profiler.watching_memory():
        return build_trainer(run, start, profiler).fit()
