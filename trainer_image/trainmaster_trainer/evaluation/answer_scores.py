"""Scores written answers against the expected ones, each from 0 to 100."""

from collections.abc import Mapping, Sequence

import numpy as np

from trainmaster_trainer.evaluation.intervals import Measurement, by_set, jackknife
from trainmaster_trainer.functions.metrics import score, tool_calls, without_reasoning


def _of_calls(answer: str, right: str) -> dict[str, tuple[float, bool, bool]]:
    """A call where none was due is a miss too."""
    made, due = tool_calls(answer), tool_calls(right)
    return {"toolCall": (100.0 * bool(due and made == due), bool(due or made), bool(due))} | (
        {} if due else {"undueCalls": (100.0 * bool(made), True, True)}
    )


def measure_answers(
    metrics: Sequence[str],
    answers: Sequence[str],
    right: Sequence[Sequence[str]],
    is_squad: bool = False,
    rows: Sequence[int] | None = None,
    key: str = "",
    of_users: Mapping[str, Sequence[float | None]] | None = None,
    sets: Sequence[str] = (),
) -> Measurement:
    """`rows`: the row of each answer. Calls are scored in all of a row's answers, and the rest in its last.

    `of_users` has the scores of the user's functions, and `sets` the name of the validation set, for each row.
    """
    rows = rows or range(len(answers))
    names = [*metrics, *(["undueCalls"] if "toolCall" in metrics else []), *(of_users or ())]
    # For each row and score: points, answers that they are divided by, and answers that the rows ask for.
    table = np.zeros((rows[-1] + 1, len(names), 3))
    for answer, each, row, following in zip(answers, right, rows, [*rows[1:], None], strict=True):
        answer, *wanted = map(without_reasoning, (answer, *each))
        found = _of_calls(answer, wanted[0]) if "toolCall" in metrics else {}
        if row != following:
            found |= {
                name: (score(name, answer, wanted, is_squad), True, True) for name in metrics if name != "toolCall"
            }
            own = ((name, values[row]) for name, values in (of_users or {}).items())
            found |= {name: (value, True, True) for name, value in own if value is not None}
        for name, values in found.items():
            table[row, names.index(name)] += values

    def means(total: np.ndarray) -> dict[str, float]:
        return {name: float(points / count) for name, (points, count, asked) in zip(names, total, strict=True) if asked}

    def measure(chosen: np.ndarray) -> Measurement:
        measured = jackknife(table[chosen], means, len(chosen), key)
        measured.rows = {name: int(table[chosen, names.index(name), 2].sum()) for name in measured.scores}
        measured.of_users = list(of_users or ()) or None
        return measured

    return by_set(sets or [""] * len(table), measure)
