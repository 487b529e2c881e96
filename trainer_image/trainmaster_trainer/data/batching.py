"""Turns a step's draws into this rank's micro-batches."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure
from trainmaster_trainer.data.balancing import assign_packed, assign_padded
from trainmaster_trainer.data.batches import MicroBatch, collate, collate_forest
from trainmaster_trainer.data.examples import Group, GroupSize, SampleRef
from trainmaster_trainer.data.images.layout import BatchImages
from trainmaster_trainer.data.tree_balancing import assign_trees
from trainmaster_trainer.data.trees import sorted_with_overlaps


class Work(NamedTuple):
    """What all ranks compute in a step."""

    tokens: int
    squares: int  # twice the pairs of a query and a key that causal attention scores


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step."""

    micro_batches: list[MicroBatch]
    sizes: list[GroupSize]  # of the whole step
    computed: Work
    metrics: Json = field(default_factory=dict)  # of how it was made
    draws: Sequence[SampleRef] = ()  # of the whole step

    @property
    def lengths(self) -> list[int]:
        return [size.tokens for group in self.sizes for size in group]


class NoBatch(Exception):
    """Raised on all ranks together, before a step has changed anything, so what is trained can still be saved."""

    def __init__(self, failure: Failure | None) -> None:
        self.failure = failure  # None if the job was told to stop


@dataclass(frozen=True)
class Batching:
    """How an engine wants its examples."""

    data_rank: int
    data_size: int
    micro_batch_size: int
    sequence_length: int
    packed: bool
    micro_batch_multiple: int = 1
    pinned: bool = False
    keeps_groups: bool = False
    keys_per_token: int = 0  # 0 if prefixes are not shared
    load_images: Callable[[np.ndarray, Sequence[np.ndarray]], BatchImages | None] | None = None
    is_distinct: bool = False  # an example that a step has several times is computed once

    def collate(self, groups: Sequence[Group]) -> MicroBatch:
        batch = collate_forest(groups) if self.keys_per_token else collate(groups, self.packed)
        images = self.load_images and self.load_images(batch.tokens.numpy(), batch.example_places())
        return replace(batch, tokens=batch.tokens.clamp(min=0), images=images) if images else batch

    def rank_batch(self, draws: Sequence[SampleRef]) -> RankBatch:
        if not draws:
            return RankBatch([self.collate([])], [], Work(0, 0))
        sizes = [draw.size() for draw in draws]
        # What must stay in one micro-batch. A chat's sequences need not, and together they might not fit.
        units = [
            (number, part)
            for number, group in enumerate(sizes)
            for part in ([slice(None)] if self.keeps_groups else (slice(each, each + 1) for each in range(len(group))))
        ]
        built = functools.cache(lambda number: draws[number].group())

        def unit(index: int) -> Group:
            return built(units[index][0])[units[index][1]]

        if self.is_distinct:
            units = list({unit(index)[0].tokens.tobytes(): each for index, each in enumerate(units)}.values())
        work = _plain_work([size.tokens for number, part in units for size in sizes[number][part]])
        capacity = (self.sequence_length if self.packed else 1) * self.micro_batch_size
        if self.keys_per_token:
            tokens = [[example.tokens for example in unit(index)] for index in range(len(units))]
            micro_batches = assign_trees(tokens, self.data_size, capacity, self.keys_per_token * capacity)
            packs = ([each for index in pack for each in tokens[index]] for own in micro_batches for pack in own)
            saved = _plain_work([overlap for pack in packs for overlap in sorted_with_overlaps(pack)[1]])
            work = Work(work.tokens - saved.tokens, work.squares - saved.squares)
        else:
            lengths = [sum(size.tokens for size in sizes[number][part]) for number, part in units]
            assign = assign_packed if self.packed else assign_padded
            micro_batches = assign(lengths, self.data_size, capacity, self.micro_batch_multiple)
        batches = [self.collate(list(map(unit, pack))) for pack in micro_batches[self.data_rank]]
        return RankBatch([batch.pinned() for batch in batches] if self.pinned else batches, sizes, work, {}, draws)


def _plain_work(lengths: list[int]) -> Work:
    return Work(sum(lengths), sum(length * length for length in lengths))
