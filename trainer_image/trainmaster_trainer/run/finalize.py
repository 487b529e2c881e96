"""What follows a committed result: scores, card, upload and report. A later launch does what is left."""

from collections.abc import Callable

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster_trainer.output.metrics import rewind_log
from trainmaster_trainer.output.pages.card import model_card
from trainmaster_trainer.output.pages.facts import RunFacts
from trainmaster_trainer.output.pages.report import write_report
from trainmaster_trainer.output.publishing import upload
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.run.resume import Finished
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.storage.markers import read_marker
from trainmaster_trainer.storage.signed import write_signed


def accept_result(run: Run, finished: Finished) -> Outcome:
    """That an earlier launch has written."""
    step = finished.state.step
    if not run.recorder.record.result:  # a longer run was begun and given up, or the last launch was killed
        run.recorder.rewind(step)
        run.world.on_leader(lambda: rewind_log(run.results.output, step, 0, run.reporter.warn))
    run.reporter.report.progress = run.as_own(finished.state).progress(run.corpus.max_steps)
    return run.results.completed(finished.state, finished.marker)


def finalize(run: Run, outcome: Outcome) -> None:
    results, reporter, world, root = run.results, run.reporter, run.world, run.results.output.root
    marker = world.on_leader(lambda: read_marker(root / results.folders[-1]) or {})
    scores = run.evaluation.after_training(marker)
    run.trackers.log(
        {f"{when}/{name}": value for when in scores for name, value in scores[when].items()}, marker["step"]
    )
    if reporter.report.evaluation:
        reporter.say(f"Scores: {reporter.report.evaluation.summary}")
    _try(results, "model card", lambda: _write_cards(results))
    if results.spec.output.publish:
        reporter.enter("Publishing")
        reporter.report.published = world.on_leader(lambda: _publish(results, marker, scores))
        reporter.say(f"Published as {reporter.report.published}")
    if world.is_leader and reporter.seconds().keys() & {"Training", "Evaluating"}:
        run.launch_log.write()
    reporter.report.report_page = _try(
        results, "report", lambda: write_report(RunFacts.read(root), outcome, reporter.report)
    )


def note_crash(run: Run) -> None:
    """On this rank alone, since the others may be gone."""
    if run.world.is_leader and "firstStep" in run.launch_log.facts:
        run.launch_log.write()
    run.trackers.finish(Reason.CRASHED)


def _try(results: Results, what: str, write: Callable[[], str | None]) -> str | None:
    """A page is not worth failing a finished run for."""

    def attempt() -> tuple[str | None, str | None]:
        results.output.check_lock()
        try:
            return write(), None
        except Exception as error:
            return None, f"The {what} could not be written ({type(error).__name__}: {error})."

    place, problem = results.world.on_leader(attempt)
    if problem:
        results.reporter.warn(problem)
    return place


def _write_cards(results: Results) -> None:
    facts, model, publish = RunFacts.read(results.output.root), results.model, results.spec.output.publish
    auto_class = "AutoModelForSequenceClassification" if model.classifies else model.family.auto_class
    for folder in results.folders:
        name = Location.parse(publish).root if publish and folder == results.folders[-1] else "path/to/this/folder"
        text = model_card(facts, folder, auto_class, name, model.config.num_labels * model.classifies)
        write_signed(results.output.root / folder / "README.md", text)


def _publish(results: Results, marker: Json, scores: Json) -> str:
    settings, record = results.spec.output, results.recorder.record
    key = digest(settings.publish, marker.get("digests"), marker["step"], scores)
    if not (record.published and record.published.get("key") == key):
        results.output.check_lock()
        folder, names = results.output.root / results.folders[-1], [*marker["files"], "README.md"]
        record.published = {"key": key, "commit": upload(settings, folder, names, marker["weightsStep"])}
        results.recorder.write()
    return record.published["commit"]
