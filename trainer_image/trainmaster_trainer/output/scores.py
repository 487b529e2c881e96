"""evaluation.json: how the model did before and after training."""

import hashlib
import json

from trainmaster.api.base import Json
from trainmaster.api.scores import lower_is_better
from trainmaster_trainer.storage.markers import read_versioned
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.storage.signed import beside

WHEN = ("before", "after")
# The first of these kinds that a run has decides its verdict.
KINDS = (
    ("f1", "exactMatch", "rougeL", "toolCall", "math", "choice", "undueCalls", "validJson"),
    ("reward",),
    ("ndcgAt10", "recallAt10"),
    ("accuracy", "macroF1"),
    ("rewardAccuracy",),
    ("logRatioMargin",),
    ("loss",),
)
_HEADLINES = [name for kind in KINDS for name in kind]


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def find_scores(root: StoragePath) -> tuple[StoragePath, Json]:
    """The usual name may be taken by a file of the user's."""
    usual = root / "evaluation.json"
    for file in (usual, beside(usual)):
        if "measured" in (content := read_versioned(file) or {}):
            return file, content
    return beside(usual) if usual.exists() else usual, {}


def read_scores(root: StoragePath) -> Json:
    return find_scores(root)[1]


def headlines(before: Json, after: Json) -> list[str]:
    """The names of the scores, with those that matter most first."""
    names = before | after
    return [*(name for name in _HEADLINES if name in names), *(name for name in names if name not in _HEADLINES)]


def direction(name: str, change: Json | None) -> int:
    """1 if the score surely got better, -1 if surely worse, and otherwise 0."""
    if not change or change.get("low") is None:
        return 0
    rise = (change["low"] > 0) - (change["high"] < 0)
    return -rise if lower_is_better(name) else rise


def interval_text(change: Json | None) -> str:
    if not change:
        return ""
    rows = f"{change['rows']:,} row{'s' * (change['rows'] != 1)}"
    return rows if change.get("low") is None else f"{change['low']:+.3g} to {change['high']:+.3g}, {rows}"
