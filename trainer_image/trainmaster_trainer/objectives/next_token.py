"""Cross-entropy on the target tokens."""

import torch

from trainmaster_trainer.data.examples import GroupSize
from trainmaster_trainer.objectives.base import Batch, Counts, Factors, ModelOutputs, Objective, as_sums


class NextToken(Objective):
    def counts(self, group: GroupSize) -> Counts:
        return {"targets": sum(size.targets for size in group)}

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        loss = outputs.cross_entropy(factors["targets"])
        return loss, as_sums(loss) / factors["targets"]

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        return {"loss": sums[0] / counts["targets"]}
