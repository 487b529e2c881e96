"""Turns a step's draws into this rank's micro-batches."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from trainmaster_trainer.data.balancing import assign_packed, assign_padded
from trainmaster_trainer.data.batches import MicroBatch, collate
from trainmaster_trainer.data.examples import Draw, GroupSize


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step."""

    micro_batches: list[MicroBatch]
    sizes: list[GroupSize]  # of the whole step

    @property
    def lengths(self) -> list[int]:
        return [size.tokens for group in self.sizes for size in group]


@dataclass(frozen=True)
class Batching:
    """How an engine wants its examples."""

    data_rank: int
    data_size: int
    micro_batch_size: int
    sequence_length: int
    packed: bool
    pass_multiple: int = 1
    pinned: bool = False
    keeps_groups: bool = False

    def rank_batch(self, draws: Sequence[Draw]) -> RankBatch:
        sizes = [draw.size() for draw in draws]
        # What must stay in one pass. A chat's sequences need not, and together they might not fit.
        units = [
            (number, part)
            for number, group in enumerate(sizes)
            for part in ([slice(None)] if self.keeps_groups else (slice(each, each + 1) for each in range(len(group))))
        ]
        lengths = [sum(size.tokens for size in sizes[number][part]) for number, part in units]
        assign, room = (assign_packed, self.sequence_length) if self.packed else (assign_padded, 1)
        passes = assign(lengths, self.data_size, room * self.micro_batch_size, self.pass_multiple)[self.data_rank]
        group = functools.cache(lambda number: draws[number].group())
        batches = [collate([group(units[each][0])[units[each][1]] for each in own], self.packed) for own in passes]
        return RankBatch([batch.pinned() for batch in batches] if self.pinned else batches, sizes)
