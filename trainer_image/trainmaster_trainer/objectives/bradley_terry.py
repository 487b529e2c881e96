"""A reward model's loss. A group is a pair, with the chosen side first."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from trainmaster_trainer.data.examples import Group, GroupSize
from trainmaster_trainer.objectives.base import (
    Batch,
    Counts,
    Factors,
    LossAndSums,
    ModelOutputs,
    Objective,
    as_sums,
    on_device,
)
from trainmaster_trainer.objectives.preference import pairs_won


class BradleyTerry(Objective):
    width = 3

    def counts(self, group: GroupSize) -> Counts:
        return {"pairs": 1}

    def guess(self, groups: Sequence[Group]) -> torch.Tensor:
        return torch.zeros(1)

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> LossAndSums:
        chosen, rejected = outputs.pooled().view(-1, 2).unbind(dim=1)
        lead, margins = chosen - rejected, [(group[0].row or {})["margin"] for group in batch.groups]
        loss = -F.logsigmoid(lead - on_device(margins, lead).float()).sum()
        return loss * factors["pairs"], as_sums(loss, pairs_won(lead), lead.sum())

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        names = ("loss", "rewardAccuracy", "rewardMargin")
        return {name: total / counts["pairs"] for name, total in zip(names, sums, strict=True)}
