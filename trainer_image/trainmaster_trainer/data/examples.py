"""What tasks produce and engines consume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from trainmaster.api.base import Json

IGNORED = -100
CHOSEN, REJECTED = 0, 1  # the labels of a preference pair's sides, and of a good and a bad answer
MISMATCHED = 2  # a prompt with another row's answer
ANCHOR, POSITIVE, NEGATIVE = 0, 1, 2  # the texts of a row for embeddings


@dataclass(frozen=True)
class Example:
    """One sequence."""

    tokens: np.ndarray
    targets: np.ndarray  # what each position must predict, or IGNORED
    token_types: np.ndarray | None = None
    label: int | None = None  # of the whole example
    label_place: int = 0  # the position whose hidden state predicts the label, or the first of those that are pooled
    answers: tuple[str, ...] = ()  # all that count as right, where a row has several
    row: Json | None = None  # what a user's function is told of the row
    per_target: Mapping[str, np.ndarray] = field(default_factory=dict)  # whatever a loss needs, such as advantages
    values: np.ndarray | None = None  # and what it needs of the whole example, such as a number to predict
    companion: "Example | None" = None  # read for its loss, but not trained on

    @classmethod
    def next_token(cls, tokens: np.ndarray, trained: np.ndarray, label: int | None = None) -> "Example":
        """The last token is a target only, so it is not fed in."""
        tokens = tokens.astype(np.int64)
        return cls(tokens[:-1], np.where(trained[1:], tokens[1:], IGNORED), label=label)

    @classmethod
    def pooled(cls, tokens: np.ndarray, label: int, padding: int | None) -> "Example":
        """A causal model is read at the last token that is not its `padding`, and an encoder at the first."""
        place = 0 if padding is None else int(np.flatnonzero(tokens != padding).max(initial=0))
        return cls(tokens.astype(np.int64), np.full(len(tokens), IGNORED), label=label, label_place=place)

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


def text_key(tokens: Sequence[int] | np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(tokens, np.int64).tobytes())
