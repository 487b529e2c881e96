"""Scores with what is needed to compare them row by row, and the paired 95% interval of a difference."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainmaster.api.base import Json, Record
from trainmaster.api.report import Change

# The whole range of each score that a single row can only be right or wrong in, or nearly so.
_SPANS = dict.fromkeys(("exactMatch", "f1", "rougeL", "toolCall", "undueCalls", "validJson", "math", "choice"), 100.0)
_SPANS |= dict.fromkeys(("accuracy", "macroF1", "microF1", "rewardAccuracy", "ndcgAt10", "recallAt10"), 1.0)
_ROUNDING = 1e-5  # of a score. Packing and the number of ranks move it this much, with the same weights


class Measurement(Record):
    scores: dict[str, float] = {}
    rows: dict[str, int] = {}
    # For each score, the jackknife's pseudo-value of each part of the rows. Of a plain mean, that is the part's own.
    values: dict[str, list[float]] = {}
    rows_key: str = ""  # equal where the rows, and the meaning of the scores, are the same
    of_users: list[str] | None = None  # scores that have no known range
    details: Json | None = None  # for the report, such as a confusion matrix

    def only(self, name: str) -> "Measurement":
        own: Json = {part: {name: getattr(self, part)[name]} for part in ("scores", "rows", "values")}
        return Measurement(**own, of_users=[name] if name in (self.of_users or ()) else None)


def jackknife(parts: np.ndarray, metrics: Callable[[np.ndarray], dict[str, Any]], rows: int, key: str) -> Measurement:
    """`parts`: for each part of the rows, sums. `metrics` turns a total of such sums into scores."""
    total = parts.sum(axis=0)
    scores = {
        name: value for name, value in metrics(total).items() if isinstance(value, float) and math.isfinite(value)
    }
    others = [metrics(total - part) for part in parts] if len(parts) > 1 else [scores]
    values = {
        name: [len(parts) * score - (len(parts) - 1) * each.get(name, score) for each in others]
        for name, score in scores.items()
    }
    return Measurement(scores=scores, rows=dict.fromkeys(scores, rows), values=values, rows_key=key)


def by_set(sets: Sequence[str], measure: Callable[[np.ndarray], Measurement]) -> Measurement:
    """Of all parts, and of each named set's as NAME/score. `measure` gets the numbers of the parts."""
    whole, names = measure(np.arange(len(sets))), np.array(sets)
    for name in dict.fromkeys(filter(None, sets)):
        own = measure(np.flatnonzero(names == name))
        for part in ("scores", "rows", "values"):
            getattr(whole, part).update({f"{name}/{score}": value for score, value in getattr(own, part).items()})
        whole.of_users = own.of_users and [*(whole.of_users or ()), *(f"{name}/{score}" for score in own.of_users)]
    return whole


def _t_quantile(degrees: int) -> float:
    """That 95% of Student's t lie within. With t = sqrt(degrees) tan(a), its density is cos(a)^(degrees - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def change(name: str, before: Measurement, after: Measurement) -> Change | None:
    """None unless both have this score of the same rows."""
    if (
        before.rows_key != after.rows_key
        or len(before.values.get(name, ())) != len(after.values.get(name, ()))
        or name not in after.values
    ):
        return None
    differences, rows = np.subtract(after.values[name], before.values[name]), after.rows[name]
    if (count := min(rows, len(differences))) < 2:
        return Change(rows=rows)
    # A few rows that all turn right have no spread, but prove little. So half a row counts as having turned wrong.
    span = _SPANS.get(name.rpartition("/")[2], 0.0)
    if name in (after.of_users or ()):
        span = float(np.ptp([*before.values[name], *after.values[name]]))
    variance = differences.var(ddof=1) / len(differences) + span**2 / 2 / (rows * (rows - 1))
    middle, reach = after.scores[name] - before.scores[name], _t_quantile(count - 1) * math.sqrt(variance)
    reach, most = max(reach, _ROUNDING * abs(after.scores[name])), span or math.inf
    return Change(rows=rows, low=max(-most, middle - reach), high=min(most, middle + reach))


def changes(before: Measurement, after: Measurement) -> Json:
    found = {name: change(name, before, after) for name in after.scores}
    return {name: each.model_dump() for name, each in found.items() if each}
