"""A job's data as the loop sees it: which groups each step draws."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from trainmaster.api.report import DataCounts
from trainmaster_trainer.data.examples import Dataset, SampleRef
from trainmaster_trainer.data.order import Blend


@dataclass(frozen=True)
class Corpus:
    train: Blend
    validation: Dataset | None
    test: Dataset | None
    counts: DataCounts
    batch_size: int
    total_examples: int
    formats: list[str]
    keys: list[str]  # of its sources in the cache
    warnings: list[str]
    to_answer: Dataset | None  # for evaluation.generate
    reading: int  # the version of the rules by which its rows became tokens
    held_out_key: str  # equal for runs that validate on the same rows
    columns: list[str]  # that any row has
    left_over: tuple[int, int] = (0, 0)  # a step, and how many examples the one before it left undrawn

    @property
    def is_squad(self) -> bool:
        """Whether answers are scored by SQuAD's own rule."""
        return set(self.formats) == {"squad"}

    @property
    def max_steps(self) -> int:
        return max(math.ceil(self.total_examples / self.batch_size), self.left_over[0])

    def ends_epoch(self, step: int) -> bool:
        return step * self.batch_size // self.train.epoch_size > (step - 1) * self.batch_size // self.train.epoch_size

    def step_draws(self, step: int) -> list[SampleRef]:
        """Steps count from 1. Only the last step of a run by epochs can be short."""
        start = (step - 1) * self.batch_size - (self.left_over[1] if step == self.left_over[0] else 0)
        return [self.train.draw(position) for position in range(start, self.examples_after(step))]

    def examples_after(self, step: int) -> int:
        return min(step * self.batch_size, self.total_examples)

    def streams(self) -> Iterator[tuple[str, int, Callable[[int], SampleRef]]]:
        """All that the run will read: for each role, a number of draws and the way to each."""
        yield "train", self.train.distinct_draws(self.total_examples), self.train.draw
        for role, dataset in (("validation", self.validation), ("test", self.test)):
            if dataset:
                yield role, len(dataset), partial(SampleRef, dataset)
