"""What a classifier or an embedding model gives for each of some texts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from trainmaster_trainer.data.examples import Example, InMemory, draws_of
from trainmaster_trainer.engines.base import Engine, ReadingEngine
from trainmaster_trainer.objectives.base import examples_of
from trainmaster_trainer.runtime.world import World

_AT_ONCE = 1024


def pooled_outputs(
    engine: Engine, world: World, examples: Sequence[Example], give_up: Callable[[], bool]
) -> torch.Tensor | None:
    """On the CPU of all ranks. None if it gave up."""
    assert isinstance(engine, ReadingEngine)
    numbered, parts = draws_of(InMemory([(replace(each, label=number),) for number, each in enumerate(examples)])), []
    for start in range(0, len(numbered), _AT_ONCE):
        if give_up():
            return None
        found = engine.read(
            engine.batching.rank_batch(numbered[start : start + _AT_ONCE]), lambda outputs, _: outputs.pooled()
        )
        numbers = [each.label for batch, _ in found for each in examples_of(batch)]
        parts += world.gather((numbers, torch.cat([own for _, own in found]).cpu().numpy()))
    table = np.zeros((len(examples), parts[0][1].shape[1]), np.float32)
    for numbers, values in parts:
        table[numbers] = values
    return torch.from_numpy(table)
