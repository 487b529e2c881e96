"""Successive halving: which trial of a sweep goes on next. It reads no file."""

from collections.abc import Sequence
from typing import NamedTuple

from trainmaster.api.scores import lower_is_better
from trainmaster_trainer.output.sweep_record import SweepRecord


class Standing(NamedTuple):
    left: list[int]  # the trials that are still in the race, the best first. Empty if all are lost
    next: tuple[int, int] | None  # a trial, and the comparison to train it to. None once the first has won


def standing(record: SweepRecord, counts: Sequence[int]) -> Standing:
    """`counts`: how many trials take part in each comparison. The next best takes the place of one that is lost."""
    trials, sign = record.trials, 1 if lower_is_better(record.metric) else -1
    left = [number for number, each in enumerate(trials) if not each.problem]
    for rung, count in enumerate(counts):
        left = left[:count]
        if (due := next((number for number in left if len(trials[number].rungs) <= rung), None)) is not None:
            return Standing(left, (due, rung))
        left.sort(key=lambda number: sign * trials[number].rungs[rung].score)  # a tie keeps the order before it
    return Standing(left, None)
