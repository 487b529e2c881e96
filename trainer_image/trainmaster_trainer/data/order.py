"""The order of examples: a pure function of seed and position, so there is no loader state to save or lose."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from trainmaster_trainer.data.examples import Dataset, Group, GroupSize, SampleRef
from trainmaster_trainer.runtime.seeds import derive_seed

_MASK = (1 << 64) - 1


def _mix(value: int) -> int:
    """SplitMix64's finalizer."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def permute(index: int, size: int, seed: int) -> int:
    """A Feistel network: it takes no memory, and no library's next release can change it under a resumed run."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_number in range(6):
            left, right = right, left ^ _mix(seed + (round_number << 56) + right & _MASK) & low
        index = left << half | right
        if index < size:
            return index


@dataclass(frozen=True)
class Subset:
    """A fixed part of a dataset: positions start to stop of one permutation, or without a seed of its own order."""

    dataset: Dataset
    start: int
    stop: int
    seed: int | None

    def __len__(self) -> int:
        return self.stop - self.start

    def original(self, index: int) -> int:
        position = self.start + index
        return position if self.seed is None else permute(position, len(self.dataset), self.seed)

    def size(self, index: int, epoch: int) -> GroupSize:
        return self.dataset.size(self.original(index), epoch)

    def group(self, index: int, epoch: int) -> Group:
        return self.dataset.group(self.original(index), epoch)


@dataclass(frozen=True)
class Picked:
    dataset: Dataset
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def size(self, index: int, epoch: int) -> GroupSize:
        return self.dataset.size(int(self.indices[index]), epoch)

    def group(self, index: int, epoch: int) -> Group:
        return self.dataset.group(int(self.indices[index]), epoch)


class Joined:
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self._datasets = datasets
        self._starts = [0, *itertools.accumulate(map(len, datasets))]

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int, epoch: int) -> SampleRef:
        part = bisect.bisect_right(self._starts, index) - 1
        return SampleRef(self._datasets[part], index - self._starts[part], epoch)

    def size(self, index: int, epoch: int) -> GroupSize:
        return self._locate(index, epoch).size()

    def group(self, index: int, epoch: int) -> Group:
        return self._locate(index, epoch).group()


class NamedSets(Joined):
    """Validation sets, one after another. The rows that are in none have the name ""."""

    def __init__(self, sets: dict[str, Dataset]) -> None:
        super().__init__(list(sets.values()))
        self.names = [name for name, each in sets.items() for _ in range(len(each))]


def set_names(dataset: Dataset) -> list[str]:
    """For each row."""
    return dataset.names if isinstance(dataset, NamedSets) else [""] * len(dataset)


@dataclass(frozen=True)
class Shuffled:
    """An endless stream: one epoch after another, each in an order of its own."""

    dataset: Dataset
    seed: int

    def draw(self, position: int) -> SampleRef:
        epoch, index = divmod(position, len(self.dataset))
        return SampleRef(self.dataset, permute(index, len(self.dataset), derive_seed(self.seed, "order", epoch)), epoch)


class Blend:
    """Streams interleaved so that every stretch of the result holds each in its proportion."""

    def __init__(self, streams: Sequence[Shuffled], weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self._streams = streams
        self._shares = [weight / sum(exact[number:]) for number, weight in enumerate(exact)]
        self.epoch_size = sum(len(stream.dataset) for stream in streams)

    def distinct_draws(self, count: int) -> int:
        """Of the first `count` draws, none after this many brings a new row."""
        return min(count, self.epoch_size) if len(self._streams) == 1 else count

    def draws_of_each(self, count: int) -> list[tuple[Shuffled, int]]:
        """How many of the first `count` draws each stream gives."""
        found = []
        for stream, share in zip(self._streams, self._shares, strict=True):
            found.append((stream, taken := count * share.numerator // share.denominator))
            count -= taken
        return found

    def draw(self, position: int) -> SampleRef:
        # Each stream takes its share of the positions that those before it have left.
        for stream, share in zip(self._streams[:-1], self._shares, strict=False):
            taken = position * share.numerator // share.denominator
            if (position + 1) * share.numerator // share.denominator > taken:
                return stream.draw(taken)
            position -= taken
        return self._streams[-1].draw(position)
