"""evaluation.json: how the model did before and after training."""

import hashlib
import json
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.report import Scores
from trainmaster_trainer.storage.markers import read_versioned, write_versioned
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.storage.signed import beside

WHEN = ("before", "after")
_HEADLINES = ("f1", "exactMatch", "rougeL", "toolCall", "validJson", "accuracy", "rewardAccuracy", "loss")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _find(root: StoragePath) -> tuple[StoragePath, Json]:
    """The usual name may be taken by a file of the user's."""
    usual = root / "evaluation.json"
    for file in (usual, beside(usual)):
        if "measured" in (content := read_versioned(file) or {}):
            return file, content
    return beside(usual) if usual.exists() else usual, {}


def read_scores(root: StoragePath) -> Json:
    return _find(root)[1]


def headlines(before: Json, after: Json) -> list[str]:
    """The names of the scores, with those that matter most first."""
    names = before | after
    return [*(name for name in _HEADLINES if name in names), *(name for name in names if name not in _HEADLINES)]


def as_status(before: Json, after: Json) -> Scores | None:
    before, after = ({name: float(f"{value:.5g}") for name, value in each.items()} for each in (before, after))
    changes = (
        " -> ".join(f"{each[name]:.4g}" for each in (before, after) if name in each)
        for name in headlines(before, after)
    )
    summary = ", ".join(
        [f"{name} {change}" for name, change in zip(headlines(before, after), changes, strict=True)][:3]
    )
    return Scores(before=before or None, after=after or None, summary=summary) if summary else None


@dataclass
class ScoreFile:
    """Alike on all ranks. Each measurement keeps a key of what it depends on, and counts only while that holds."""

    measured: Json  # by name, such as "before.answers": its key, and its scores or how often it has been begun
    samples: list[Json]

    @classmethod
    def read(cls, root: StoragePath) -> "ScoreFile":
        content = read_scores(root)
        return cls(content.get("measured", {}), content.get("samples", []))

    def get(self, name: str, key: str) -> Json:
        """Forgets a measurement whose key is another."""
        if self.measured.get(name, {}).get("key") != key:
            self.measured.pop(name, None)
        return self.measured.get(name, {})

    def scores(self, when: str) -> Json:
        parts = (self.measured.get(f"{when}.{kind}", {}).get("scores", {}) for kind in ("validation", "answers"))
        return {name: value for part in parts for name, value in part.items()}

    def write(self, root: StoragePath) -> None:
        unanswered = [when for when in WHEN if "scores" not in self.measured.get(f"{when}.answers", {})]
        samples = [{key: value for key, value in each.items() if key not in unanswered} for each in self.samples]
        content = {when: self.scores(when) for when in WHEN} | {
            "samples": samples * (len(unanswered) < 2),
            "measured": self.measured,
        }
        file, stored = _find(root)
        if (self.measured or stored) and content != {key: stored.get(key) for key in content}:
            write_versioned(file, content)
