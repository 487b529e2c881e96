"""BERT's loss: the masked tokens, and whether the two segments were swapped."""

import torch
import torch.nn.functional as F

from trainmaster_trainer.data.examples import GroupSize
from trainmaster_trainer.objectives.base import Batch, Counts, Factors, ModelOutputs, Objective, as_sums


class MaskedWithSentenceOrder(Objective):
    width = 2

    def counts(self, group: GroupSize) -> Counts:
        return {"targets": sum(size.targets for size in group), "examples": len(group)}

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        masked = outputs.cross_entropy(factors["targets"])
        order = F.cross_entropy(outputs.pooled(), batch.labels, reduction="sum")
        return masked + order * factors["examples"], as_sums(masked.double() / factors["targets"], order)

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        masked, order = sums[0] / counts["targets"], sums[1] / counts["examples"]
        return {"loss": masked + order, "maskedLoss": masked, "sentenceOrderLoss": order}
