"""What tasks produce and engines consume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from trainmaster.api.base import Json

IGNORED = -100
CHOSEN, REJECTED = 0, 1  # the labels of a preference pair's sides


@dataclass(frozen=True)
class Example:
    """One sequence."""

    tokens: np.ndarray
    targets: np.ndarray  # what each position must predict, or IGNORED
    token_types: np.ndarray | None = None
    label: int | None = None  # of the whole example
    label_place: int = 0  # the position whose hidden state predicts the label
    answers: tuple[str, ...] = ()  # all that count as right, where a row has several
    row: Json | None = None  # what a user's function is told of the row
    per_target: Mapping[str, np.ndarray] = field(default_factory=dict)  # whatever a loss needs, such as advantages

    @classmethod
    def next_token(cls, tokens: np.ndarray, trained: np.ndarray, label: int | None = None) -> "Example":
        """The last token is a target only, so it is not fed in."""
        tokens = tokens.astype(np.int64)
        return cls(tokens[:-1], np.where(trained[1:], tokens[1:], IGNORED), label=label)

    @property
    def size(self) -> "Size":
        return Size(len(self.tokens), int(np.count_nonzero(self.targets != IGNORED)), self.label)


class Size(NamedTuple):
    """What every rank must know of an example, also of one that it does not compute."""

    tokens: int
    targets: int
    label: int | None = None


# What one row gives, and what `globalBatchSize` counts: one example, a preference pair, or the turns of one chat.
Group = tuple[Example, ...]
GroupSize = tuple[Size, ...]


class Dataset(Protocol):
    """Random access to groups. Each rank sizes all groups of a step, but builds only its own."""

    def __len__(self) -> int: ...

    def size(self, index: int, epoch: int) -> GroupSize: ...

    def group(self, index: int, epoch: int) -> Group: ...


@dataclass(frozen=True)
class SampleRef:
    """One group of a dataset, not yet built."""

    dataset: Dataset
    index: int
    epoch: int = 0

    def size(self) -> GroupSize:
        return self.dataset.size(self.index, self.epoch)

    def group(self) -> Group:
        return self.dataset.group(self.index, self.epoch)


@dataclass(frozen=True)
class InMemory:
    groups: Sequence[Group]

    def __len__(self) -> int:
        return len(self.groups)

    def size(self, index: int, epoch: int) -> GroupSize:
        return tuple(example.size for example in self.groups[index])

    def group(self, index: int, epoch: int) -> Group:
        return self.groups[index]


def draws_of(dataset: Dataset) -> list[SampleRef]:
    return [SampleRef(dataset, index) for index in range(len(dataset))]


class Tokens(Protocol):
    """A corpus as one long sequence."""

    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> np.ndarray: ...
