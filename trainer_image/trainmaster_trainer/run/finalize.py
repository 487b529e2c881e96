"""What follows a committed result: scores, card, gate, upload and report. A later launch does what is left."""

from collections.abc import Callable

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster_trainer.evaluation.gate import shortfalls
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.pages.card import model_card
from trainmaster_trainer.output.pages.facts import RunFacts
from trainmaster_trainer.output.pages.report import write_report
from trainmaster_trainer.output.publishing import upload
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.scores import WHEN, digest, read_scores
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.storage.markers import read_marker
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.storage.signed import write_signed


def finalize(run: Run, outcome: Outcome, only_validation: bool = False) -> Outcome:
    if outcome.cause is not Reason.COMPLETED:
        return outcome
    export = run.results.output.root / run.results.folders[-1]
    marker = run.world.on_leader(lambda: read_marker(export) or {})
    run.evaluation.after_training(marker, only_validation)
    announce_scores(run, marker["step"])
    return hand_over(run.results, run.launch_log, outcome, export)


def announce_scores(run: Run, step: int) -> None:
    scores = run.evaluation.file.content(run.evaluation.asked)
    run.trackers.log({f"{when}/{name}": value for when in WHEN for name, value in scores[when].items()}, step)
    if run.reporter.report.evaluation:
        run.reporter.say(f"Scores: {run.reporter.report.evaluation.summary}")


def hand_over(results: Results, log: LaunchLog, outcome: Outcome, export: StoragePath | None) -> Outcome:
    """`export`: the folder to publish."""
    spec, reporter, world, root = results.spec, results.reporter, results.world, results.output.root
    _try(results, "model card", lambda: _write_cards(results))
    scores = world.on_leader(lambda: {key: each for key, each in read_scores(root).items() if key in (*WHEN, "change")})
    if missed := "; ".join(shortfalls(spec.evaluation.require or {}, scores))[:900]:
        kept = f" The {export.name} is kept in {export.location}." if export and spec.kind.trains else ""
        outcome = Outcome.of(
            Reason.EVALUATION_FAILED,
            f"spec.evaluation.require: {missed}.{kept}{' Nothing was published.' * bool(spec.output.publish)}",
        )
    elif spec.output.publish and export:
        reporter.enter("Publishing")
        reporter.report.published = world.on_leader(lambda: _publish(results, export, scores))
        reporter.say(f"Published as {reporter.report.published}")
    if world.is_leader and reporter.seconds().keys() & {"Training", "Validating", "Evaluating"}:
        log.write()
    reporter.report.report_page = _try(
        results, "report", lambda: write_report(RunFacts.read(root), outcome, reporter.report)
    )
    return outcome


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
    for folder in results.folders:
        name = Location.parse(publish).root if publish and folder == results.folders[-1] else "path/to/this/folder"
        text = model_card(facts, folder, model.auto_class, name, model.config.num_labels * model.classifies)
        write_signed(results.output.root / folder / "README.md", text)


def _publish(results: Results, folder: StoragePath, scores: Json) -> str:
    settings, record, marker = results.spec.output, results.recorder.record, read_marker(folder) or {}
    key = digest(settings.publish, marker.get("digests"), marker["step"], {when: scores.get(when, {}) for when in WHEN})
    if not (record.published and record.published.get("key") == key):
        results.output.check_lock()
        names = [*marker["files"], "README.md"]
        record.published = {"key": key, "commit": upload(settings, folder, names, marker["weightsStep"])}
        results.recorder.write()
    return record.published["commit"]
