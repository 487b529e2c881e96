"""evaluation.json, with its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.report import Scores
from trainmaster_trainer.evaluation.intervals import Measurement, changes
from trainmaster_trainer.output.scores import KINDS, WHEN, direction, find_scores, headlines, interval_text
from trainmaster_trainer.storage.markers import write_versioned
from trainmaster_trainer.storage.paths import StoragePath

_MOST_IN_STATUS = 16


def verdict(change: Json, names: list[str]) -> str:
    """By the first of the scores that were asked for, unless another of its kind surely went the other way."""
    kind = next((kind for kind in KINDS if names[0] in kind), ())
    first, *others = (direction(name, change.get(name)) for name in (names[0], *kind))
    return "unclear" if not first or -first in others else "better" if first > 0 else "worse"


def _in_order(asked: Sequence[str], content: Json) -> list[str]:
    """Those that the user asked for come first."""
    return list(dict.fromkeys([*headlines(dict.fromkeys(asked), {}), *headlines(content["before"], content["after"])]))


def as_status(content: Json, asked: Sequence[str]) -> Scores | None:
    scored = content["before"] | content["after"]
    shown = [name for name in _in_order(asked, content) if name in scored and len(name) <= 64][:_MOST_IN_STATUS]
    before, after = (
        {name: float(f"{value:.5g}") for name, value in content[when].items() if name in shown} for when in WHEN
    )
    change = {
        name: {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in each.items()}
        for name, each in content.get("change", {}).items()
        if name in shown
    }

    def described(name: str) -> str:
        values = " -> ".join(f"{each[name]:.4g}" for each in (before, after) if name in each)
        return f"{name} {values}" + (f" ({interval_text(change[name])})" if name in change else "")

    if not (summary := ", ".join(map(described, shown[:3]))):
        return None
    summary += f": {content['verdict']}" if "verdict" in content else ""
    found = {"before": before, "after": after, "change": change, "verdict": content.get("verdict"), "summary": summary}
    return Scores.model_validate({key: value or None for key, value in found.items()})


@dataclass
class ScoreFile:
    """Alike on all ranks. Each measurement keeps a key of what it depends on, and counts only while that holds."""

    measured: Json  # by name, such as "before.answers": its key, and its Measurement or how often it has been begun
    samples: list[Json]
    compares: bool = True  # false where nothing is trained, and so there is no "before"

    @classmethod
    def read(cls, root: StoragePath, compares: bool) -> "ScoreFile":
        content = find_scores(root)[1]
        return cls(content.get("measured", {}), content.get("samples", []), compares)

    def get(self, name: str, key: object) -> Json:
        """Forgets a measurement whose key is another."""
        if self.measured.get(name, {}).get("key") != key:
            self.measured.pop(name, None)
        return self.measured.get(name, {})

    def result(self, name: str) -> Measurement | None:
        """Of one score after training."""
        found = (
            each for kind, each in self.measured.items() if kind.startswith("after.") and name in each.get("values", ())
        )
        return next((Measurement.model_validate(each).only(name) for each in found), None)

    def keep_only(self, when: str, keys: dict[str, str]) -> None:
        """`keys`: by evaluator. The others' measurements of that time are forgotten."""
        for name in [name for name in self.measured if name.startswith(f"{when}.")]:
            self.get(name, keys.get(name.partition(".")[2]))

    def content(self, asked: list[str], with_after: bool = True) -> Json:
        """`asked`: the metrics of evaluation.generate. A verdict never falls to another score for want of these."""
        found: Json = {when: {} for when in WHEN} | {"change": {}}
        for kind in dict.fromkeys(["validation", *(name.partition(".")[2] for name in self.measured)]):
            before, after = (Measurement.model_validate(self.measured.get(f"{when}.{kind}", {})) for when in WHEN)
            after = after if with_after else Measurement()
            for key, more in (("before", before.scores), ("after", after.scores), ("change", changes(before, after))):
                found[key] |= more
        if found["after"]:
            names = _in_order(asked, found | {"before": {}})
            found |= {"decidedBy": names[0]} | ({"verdict": verdict(found["change"], names)} if self.compares else {})
        return found

    def write(self, root: StoragePath, asked: list[str]) -> None:
        answers = {when: self.measured.get(f"{when}.answers", {}) for when in WHEN}
        unanswered = [when for when in WHEN if "scores" not in answers[when]]
        samples = [{key: value for key, value in each.items() if key not in unanswered} for each in self.samples]
        content = self.content(asked) | {
            "cutAnswers": {when: each["cut"] for when, each in answers.items() if each.get("cut") is not None},
            "samples": samples * (len(unanswered) < 2),
            "measured": self.measured,
        }
        content |= self.measured.get("after.validation", {}).get("details") or {}
        content = {key: value for key, value in content.items() if self.compares or key not in ("before", "change")}
        file, stored = find_scores(root)
        if (self.measured or stored) and content != {key: stored.get(key) for key in content}:
            write_versioned(file, content)
