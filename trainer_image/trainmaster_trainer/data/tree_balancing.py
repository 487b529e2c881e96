"""Assigns examples to ranks and micro-batches so that common prefixes meet, and ranks compute equally much."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainmaster_trainer.data.balancing import assign_packed
from trainmaster_trainer.data.trees import sorted_with_overlaps, tree_size

_MICRO_BATCH_COST = 64  # what one more micro-batch costs, in tokens
_WORTH_MEETING = 16  # tokens in common


@dataclass(frozen=True)
class _Units:
    """In sorted order. A unit is an example, or a pair that must stay together."""

    costs: list[int]  # tokens to compute, alone
    overlaps: list[int]  # how many of them the unit before has too
    keys: list[int]  # tokens, with nothing shared

    def cost(self, numbers: list[int]) -> int:
        """At most. Only what neighbours share is counted."""
        own = set(numbers)
        return sum(self.costs[number] - (self.overlaps[number] if number - 1 in own else 0) for number in numbers)

    def runs(self, most_tokens: int, most_keys: int) -> list[list[int]]:
        """The fewest stretches of neighbours that keep both limits."""
        runs: list[list[int]] = []
        tokens = keys = 0
        for number, (cost, overlap) in enumerate(zip(self.costs, self.overlaps, strict=True)):
            tokens, keys = tokens + cost - overlap, keys + self.keys[number]
            if not runs or tokens > most_tokens or keys > most_keys:
                runs.append([])
                tokens, keys = cost, self.keys[number]
            runs[-1].append(number)
        return runs


def _cut_evenly(units: _Units, ranks: int, capacity: int, most_keys: int) -> list[list[int]]:
    """Best where most examples share something, such as one system prompt."""
    count = ranks * math.ceil(len(units.runs(capacity, most_keys)) / ranks)
    least = bisect.bisect_left(range(capacity), True, key=lambda room: len(units.runs(room, most_keys)) <= count)
    runs = units.runs(least, most_keys)
    return runs + [[] for _ in range(count - len(runs))]


def _by_clusters(units: _Units, ranks: int, capacity: int, most_keys: int) -> list[list[int]] | None:
    """Best where there are many small trees, or none: each is placed whole, as one example would be."""
    starts = [number for number, overlap in enumerate(units.overlaps) if overlap < _WORTH_MEETING]
    clusters = [list(range(start, end)) for start, end in zip(starts, [*starts[1:], len(units.costs)], strict=True)]
    by_rank = assign_packed(list(map(units.cost, clusters)), ranks, capacity)
    packs = [[number for cluster in pack for number in clusters[cluster]] for own in by_rank for pack in own]
    too_large = (
        units.cost(pack) > capacity or sum(units.keys[each] for each in pack) > most_keys
        for pack in packs
        if len(pack) > 1
    )
    return None if any(too_large) else packs


def assign_trees(
    examples: Sequence[Sequence[np.ndarray]], ranks: int, capacity: int, most_keys: int
) -> list[list[list[int]]]:
    """For each rank, the same number of micro-batches, each of at most `capacity` tokens to compute.

    `examples` holds the tokens of each unit's examples.
    """
    order, overlaps = sorted_with_overlaps([unit[0] for unit in examples])
    units = _Units(
        [tree_size(examples[index]) for index in order], overlaps, [sum(map(len, examples[index])) for index in order]
    )
    # Ranks wait for each other at every micro-batch, so packs of like size run at the same time.
    options = [
        sorted(packs, key=units.cost, reverse=True)
        for way in (_by_clusters, _cut_evenly)
        if (packs := way(units, ranks, capacity, most_keys))
    ]
    packs = min(options, key=lambda packs: sum(units.cost(pack) + _MICRO_BATCH_COST for pack in packs[::ranks]))
    return [[[order[number] for number in pack] for pack in packs[rank::ranks]] for rank in range(ranks)]
