"""Turns a step's draws into this rank's micro-batches."""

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

    def rank_batch(self, draws: Sequence[Draw]) -> RankBatch:
        sizes = [draw.size() for draw in draws]
        lengths = [sum(size.tokens for size in group) for group in sizes]
        assign, room = (assign_packed, self.sequence_length) if self.packed else (assign_padded, 1)
        passes = assign(lengths, self.data_size, room * self.micro_batch_size, self.pass_multiple)[self.data_rank]
        batches = [collate([draws[index].group() for index in indices], self.packed) for indices in passes]
        return RankBatch([batch.pinned() for batch in batches] if self.pinned else batches, sizes)
