"""A model that is only read: a teacher, or the reference of preference tuning."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from trainmaster_trainer.data.batches import MicroBatch
from trainmaster_trainer.data.examples import SampleRef
from trainmaster_trainer.engines.base import EngineInputs
from trainmaster_trainer.engines.fsdp2.model import ShardedModel
from trainmaster_trainer.engines.fsdp2.outputs import Outputs
from trainmaster_trainer.objectives.base import Batch
from trainmaster_trainer.runtime import liveness


class ShardedFrozenModel:
    def __init__(self, inputs: EngineInputs) -> None:
        """It is sharded over the ranks of each copy, whatever else the plan does to the model that is trained."""
        # Where its own sizes do not allow the same split, each rank runs all of it.
        shape, classifies = inputs.model.shape, inputs.spec.kind.classifies
        context = math.gcd(inputs.plan.context, shape.heads) if shape and not classifies else 1
        expert = math.gcd(inputs.plan.expert, shape.experts or 1) if shape else 1
        plain = {"tensor": 1, "context": context, "expert": expert, "data_parallel": inputs.world.size // context}
        plain |= {"keep_gathered": False}
        # A teacher should be exact. A reference must round as the policy does, or its errors would count as learning.
        is_exact = inputs.plan.precision == "fp8-mixed" and not inputs.spec.preference
        precision = "bf16-mixed" if is_exact else inputs.plan.precision
        plan = inputs.plan.model_copy(update=plain | {"activation_checkpointing": "none", "precision": precision})
        self._sharded, self._device = ShardedModel(replace(inputs, plan=plan), frozen=True), inputs.world.device
        self._sharded.speed_up(want_packing=inputs.spec.training.packing is not False)
        self._batching = self._sharded.batching()

    @torch.no_grad()
    def outputs(self, batch: Batch) -> Outputs:
        # It may allow packing where the other model does not, or the reverse. The targets' order is the same.
        layout = self._batching.packed, bool(self._batching.keys_per_token)
        if not (isinstance(batch, MicroBatch) and (batch.packed, batch.is_forest) == layout):
            batch = self._batching.collate(batch.groups).to(self._device)
        return self._sharded.root(batch, lambda outputs: outputs)

    def forward_each(self, draws: Sequence[SampleRef]) -> Iterator[tuple[Batch, Outputs]]:
        for batch in self._batching.rank_batch(draws).micro_batches:
            liveness.tick()
            yield (moved := batch.to(self._device)), self.outputs(moved)
