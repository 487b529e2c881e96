"""Finds the tokens that sequences begin with in common, and lays the sequences out so that each is there once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    different = np.flatnonzero(one[:length] != other[:length])
    return int(different[0]) if len(different) else length


def sorted_with_overlaps(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """In sorted order, no earlier sequence shares more with one than its neighbour does. Gives that for each."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    overlaps = [common_length(sequences[before], sequences[own]) for before, own in itertools.pairwise(order)]
    return order, [0, *overlaps][: len(order)]


def tree_size(sequences: Sequence[np.ndarray]) -> int:
    return sum(map(len, sequences)) - sum(sorted_with_overlaps(sequences)[1])


@dataclass(frozen=True)
class Forest:
    """A branch is what one sequence adds to those sorted before it. The branches lie end to end."""

    tokens: np.ndarray
    positions: np.ndarray
    branches: list[np.ndarray]  # for each, the places of all tokens from its root to its end
    lengths: list[int]  # of each branch's own part
    paths: list[np.ndarray]  # for each sequence, in the order given, the places of its tokens

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "Forest":
        paths, path = [np.empty(0, np.int64)] * len(sequences), np.empty(0, np.int64)
        tokens, positions, branches, size = [], [], [], 0
        for index, shared in zip(*sorted_with_overlaps(sequences), strict=True):
            own = sequences[index][shared:]
            paths[index] = path = np.concatenate([path[:shared], np.arange(size, size + len(own))])
            if len(own):  # a duplicate adds nothing
                tokens.append(own)
                positions.append(np.arange(shared, len(path)))
                branches.append(path)
                size += len(own)
        return cls(np.concatenate(tokens), np.concatenate(positions), branches, list(map(len, tokens)), paths)
