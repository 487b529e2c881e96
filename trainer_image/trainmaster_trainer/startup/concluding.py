"""What follows a committed result: scores, card, upload and report. A later launch does what is left."""

from collections.abc import Callable
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.api.report import Outcome
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.pages.card import model_card
from trainmaster_trainer.output.pages.facts import RunFacts
from trainmaster_trainer.output.pages.report import write_report
from trainmaster_trainer.output.publishing import upload
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.output.tracking import Trackers
from trainmaster_trainer.startup.assessing import Assessment
from trainmaster_trainer.storage.markers import read_marker
from trainmaster_trainer.storage.signed import write_signed


@dataclass
class Conclusion:
    results: Results
    assessment: Assessment
    launch_log: LaunchLog
    trackers: Trackers

    def complete(self, outcome: Outcome) -> Outcome:
        results, reporter, world = self.results, self.results.reporter, self.results.world
        marker = world.on_leader(lambda: read_marker(results.output.root / results.folders[-1]) or {})
        scores = self.assessment.after_training(marker)
        self.trackers.log(
            {f"{when}/{name}": value for when, each in scores.items() for name, value in each.items()}, marker["step"]
        )
        if reporter.report.evaluation:
            reporter.say(f"Scores: {reporter.report.evaluation.summary}")
        self._try("model card", self._write_cards)
        if results.spec.output.publish:
            reporter.enter("Publishing")
            reporter.report.published = world.on_leader(lambda: self._publish(marker, scores))
            reporter.say(f"Published as {reporter.report.published}")
        if world.is_leader and reporter.seconds().keys() & {"Training", "Evaluating"}:
            self.launch_log.write()
        reporter.report.report_page = self._try(
            "report", lambda: write_report(RunFacts.read(results.output.root), outcome, reporter.report)
        )
        return outcome

    def _try(self, what: str, write: Callable[[], str | None]) -> str | None:
        """A page is not worth failing a finished run for."""

        def attempt() -> tuple[str | None, str | None]:
            self.results.output.check_lock()
            try:
                return write(), None
            except Exception as error:
                return None, f"The {what} could not be written ({type(error).__name__}: {error})."

        place, problem = self.results.world.on_leader(attempt)
        if problem:
            self.results.reporter.warn(problem)
        return place

    def _write_cards(self) -> None:
        results, model = self.results, self.results.model
        run, publish = RunFacts.read(results.output.root), results.spec.output.publish
        auto_class = "AutoModelForSequenceClassification" if model.classifies else model.family.auto_class
        for folder in results.folders:
            name = Location.parse(publish).root if publish and folder == results.folders[-1] else "path/to/this/folder"
            text = model_card(run, folder, auto_class, name, model.config.num_labels * model.classifies)
            write_signed(results.output.root / folder / "README.md", text)

    def _publish(self, marker: Json, scores: Json) -> str:
        results, settings = self.results, self.results.spec.output
        key, earlier = (
            digest(settings.publish, marker.get("digests"), marker["step"], scores),
            results.record.content.get("published", {}),
        )
        if earlier.get("key") == key:
            return earlier["commit"]
        results.output.check_lock()
        commit = upload(
            settings, results.output.root / results.folders[-1], [*marker["files"], "README.md"], marker["weightsStep"]
        )
        results.record.write(published={"key": key, "commit": commit})
        return commit
