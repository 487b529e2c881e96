"""Forward passes without a gradient, for an objective that must see a whole step before any part of its loss."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from trainmaster_trainer.data.batches import MicroBatch
from trainmaster_trainer.data.batching import Batching, RankBatch
from trainmaster_trainer.data.examples import SampleRef
from trainmaster_trainer.engines.fsdp2.model import ShardedModel
from trainmaster_trainer.objectives.base import Batch, Read
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.world import World


@torch.no_grad()
def read_each(
    model: ShardedModel, batches: Iterable[MicroBatch], read: Read, device: torch.device
) -> list[tuple[Batch, torch.Tensor]]:
    found: list[tuple[Batch, torch.Tensor]] = []
    for batch in (each.to(device) for each in batches):
        found.append((batch, model.root(batch, lambda outputs, batch=batch: read(outputs, batch))))
        if model.root.routing:
            model.root.routing.found.clear()
        liveness.tick()
    model.reshard()
    return found


@dataclass(frozen=True)
class Lookahead:
    model: ShardedModel
    batching: Batching
    rank_batch: RankBatch
    world: World
    seed_dropout: Callable[[int], None]  # for the micro-batch with this number

    @property
    def draws(self) -> Sequence[SampleRef]:
        return self.rank_batch.draws

    @property
    def share(self) -> float:
        return 1 / self.batching.data_size

    def read_ahead(self, read: Read) -> list[tuple[Batch, torch.Tensor]]:
        def seeded() -> Iterable[MicroBatch]:
            for number, batch in enumerate(self.rank_batch.micro_batches[1:], start=1):
                self.seed_dropout(number)
                yield batch

        return read_each(self.model, seeded(), read, self.world.device)

    def read_others(self, draws: Sequence[SampleRef], read: Read) -> list[tuple[Batch, torch.Tensor]]:
        return read_each(self.model, self.batching.rank_batch(draws).micro_batches, read, self.world.device)

    def summed(self, own: torch.Tensor) -> torch.Tensor:
        """Ranks that share a micro-batch have the same values."""
        dist.all_reduce(total := own * (self.batching.data_size / self.world.size))
        return total
