"""Finds where a run starts, and takes its output back to there."""

from trainmaster.api.reasons import Failure
from trainmaster_trainer.output.checkpoints import Saved
from trainmaster_trainer.output.metric_lines import last_logged_step
from trainmaster_trainer.run.resume import Conflict, Finished, Fresh, Resume, decide
from trainmaster_trainer.run.state import Run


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


def rewind_to(run: Run, saved: Saved | None, exported: int) -> int:
    """Goes back to the checkpoint, and says so if the run had got further. Returns the steps that this job loses."""
    reporter, recorder, store, step = (
        run.reporter,
        run.recorder,
        run.results.checkpoints,
        saved.state.step if saved else 0,
    )
    record, launch = recorder.record, recorder.launch
    logged = run.world.on_leader(lambda: last_logged_step(run.results.output.root))
    if exported > (store.latest.state.step if store.latest else 0):
        start = f"goes back to step {step + 1}" if step else "starts again from step 1"
        warning = (
            f"The output holds a result of step {exported}, but no checkpoint of it, so training {start}. That "
            "result stays until the new one is whole. To build on it instead, name it as model.source of a new job."
        )
    elif logged and record.history and not step:
        warning = f"No checkpoint of the {logged} steps so far exists, so training starts again from step 1."
    else:
        warning = None
    store.go_on_from(saved, reporter.warn)
    if warning:
        reporter.warn(warning)
    reporter.report.checkpoints = store.reported()
    if launch.steps_down or launch.compile_failure:  # until a step is trained, it gains only what the next must know
        record.planned_for, record.steps_down = launch.planned_for, launch.steps_down
        record.compile_failure = launch.compile_failure
    run.world.on_leader(recorder.write)
    recorder.rewind(step, saved.run if saved else None)
    # The log in a bucket lags behind the steps, so what the supervisor or the operator saw counts too.
    is_same_job = run.earlier and run.earlier.job == launch.job
    lost = max(0, max(logged, run.options.last_step) - step) if is_same_job else 0
    reporter.report.lost_steps = launch.lost_steps = launch.lost_steps + lost
    return lost
