"""All that an output folder says of its run."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from trainmaster.api.base import Json
from trainmaster_trainer.output.launches import read_launches
from trainmaster_trainer.output.metric_lines import read_lines
from trainmaster_trainer.output.record import find_run
from trainmaster_trainer.output.scores import direction, headlines, interval_text, read_scores
from trainmaster_trainer.output.settings import flat_settings
from trainmaster_trainer.output.sweep_record import SweepRecord
from trainmaster_trainer.storage.paths import StoragePath

_STAGES = {
    "Connecting": "Starting",
    "Downloading": "Downloading",
    "PreparingData": "Preparing data",
    "LoadingModel": "Loading the model",
    "Validating": "Validating",
    "Evaluating": "Answering held-out rows",
    "Exporting": "Exporting",
    "Publishing": "Publishing",
}
_OF_THE_LOOP = ("Training", "Compiling", "Redoing", "Saving")


def validation_metrics(line: Json) -> Json:
    """Of a line of metrics.jsonl, by their plain names."""
    found = {key.removeprefix("validation"): value for key, value in line.items() if key.startswith("validation")}
    return {name[0].lower() + name[1:]: value for name, value in found.items() if not isinstance(value, list)}


@dataclass(frozen=True)
class Score:
    name: str
    before: float | None
    after: float | None
    change: Json | None = None

    @property
    def direction(self) -> int:
        return direction(self.name, self.change)

    @property
    def interval(self) -> str:
        return interval_text(self.change)


@dataclass(frozen=True)
class RunFacts:
    root: StoragePath
    record: Json
    steps: list[Json]
    evaluation: Json
    launches: list[Json]

    @classmethod
    def read(cls, root: StoragePath) -> "RunFacts":
        steps = [entry for _, entry in read_lines(root) if entry]
        record = find_run(root)
        return cls(root, record.to_json() if record else {}, steps, read_scores(root), read_launches(root))

    @cached_property
    def sweep(self) -> SweepRecord | None:
        return SweepRecord.read(self.root)

    @property
    def is_only_scored(self) -> bool:
        return self.settings.get("task") == "evaluate"

    @cached_property
    def settings(self) -> Json:
        return flat_settings(self.record.get("spec", {}))

    @cached_property
    def scores(self) -> list[Score]:
        before, after = self.evaluation.get("before", {}), self.evaluation.get("after", {})
        if not after and "result" in self.record:  # it was trained before there was an evaluation.json
            step = self.record["result"].get("weightsStep")
            after = next((validation_metrics(line) for line in self.steps if line["step"] == step), {})
        change = self.evaluation.get("change", {})
        return [Score(name, before.get(name), after.get(name), change.get(name)) for name in headlines(before, after)]

    @property
    def scored_rows(self) -> str:
        if self.is_only_scored:
            return "the rows of data.validation"
        return "rows that may be in the training data" if self.settings.get("data.allowOverlap") else "held-out rows"

    @property
    def verdict(self) -> str:
        """As a sentence."""
        name, word = self.evaluation.get("decidedBy"), self.evaluation.get("verdict")
        score = next((each for each in self.scores if each.name == name), None)
        if self.is_only_scored and score:
            return f"The model's {name} is {score.after:.4g}"
        if not (score and score.before is not None and score.after is not None):
            return "It finished, with " + (f"no {name}" if name else "nothing") + " measured before and after"
        went = f"{name} went from {score.before:.4g} to {score.after:.4g}"
        if word != "unclear":
            return f"The model got {word}: {went}"
        why = "another score went the other way" if score.direction else "that may be chance"
        return f"It is unclear whether training helped: {went}, and {why}"

    def series(self, key: str) -> list[tuple[int, float]]:
        """A validation metric begins at step 0."""
        start = self.evaluation.get("before", {}).get(next(iter(validation_metrics({key: 0})), ""))
        points = [(line["step"], line[key]) for line in self.steps if isinstance(line.get(key), int | float)]
        return [*([] if start is None else [(0, start)]), *points]

    @property
    def restarts(self) -> list[int]:
        """The steps after which training was taken up again."""
        return [launch["firstStep"] - 1 for launch in self.launches if "firstStep" in launch][1:]

    @property
    def seconds(self) -> dict[str, float]:
        """A launch that was killed counts up to its last checkpoint."""
        totals: Counter[str] = Counter()
        for launch in self.launches:
            totals.update(launch["seconds"])
        kept = sum(line["seconds"] for line in self.steps)
        trials = enumerate(self.sweep.trials if self.sweep else ())
        rest = (
            {"Steps of other trials": sum(each.seconds for place, each in trials if place != self.sweep.best)}
            if self.sweep
            else {}
        )
        rest["Saving, and steps done again"] = sum(totals[name] for name in _OF_THE_LOOP) - kept - sum(rest.values())
        found = {"Training steps": kept} | rest | {label: totals[stage] for stage, label in _STAGES.items()}
        return {label: value for label, value in found.items() if value >= 0.05}
