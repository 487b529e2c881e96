"""Trains a run as far as it is to go, and sees that trackers and the launch's log hear how that ended."""

import math
from collections.abc import Callable

from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster_trainer.output.metrics import rewind_log
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.run.build import build_trainer
from trainmaster_trainer.run.resume import Finished
from trainmaster_trainer.run.starting import find_start
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.runtime.stopping import Stopped


def train_unless_finished(run: Run, pause_at: float = math.inf) -> Outcome:
    if isinstance(start := find_start(run), Finished):
        return _accept_result(run, start)
    profiler = Profiler(run.job.spec.profiling, run.results.output.root, run.world)
    with profiler.watching_memory():
        return build_trainer(run, start, profiler, pause_at).fit()


def _accept_result(run: Run, finished: Finished) -> Outcome:
    """That an earlier launch has written."""
    step = finished.state.step
    if not run.recorder.record.result:  # a longer run was begun and given up, or the last launch was killed
        run.recorder.rewind(step)
        run.world.on_leader(lambda: rewind_log(run.results.output, step, 0, run.reporter.warn))
    run.reporter.report.progress = run.as_own(finished.state).progress(run.corpus.max_steps)
    return run.results.completed(finished.state, finished.marker)


def watched(run: Run, work: Callable[[], Outcome]) -> Outcome:
    try:
        outcome = work()
    except Stopped:
        outcome = Outcome.of(Reason.PREEMPTED, "Stopped while scoring held-out rows.")
    except BaseException:  # on this rank alone, since the others may be gone
        if run.world.is_leader and "firstStep" in run.launch_log.facts:
            run.launch_log.write()
        run.trackers.finish(Reason.CRASHED)
        raise
    run.world.on_leader(lambda: run.trackers.finish(outcome.cause))
    return outcome
