"""DPO, IPO and SimPO. A group is a pair, and each example's label is its side."""

import numpy as np
import torch
import torch.nn.functional as F

from trainmaster.api.objectives import Preference
from trainmaster_trainer.data.examples import CHOSEN, GroupSize
from trainmaster_trainer.objectives.base import (
    Batch,
    Counts,
    Factors,
    ModelOutputs,
    Objective,
    Setup,
    as_sums,
    examples_of,
    on_device,
)
from trainmaster_trainer.objectives.reference_scores import ReferenceScores, sum_by

_TIE = 1e-4  # a smaller lead is rounding, and counts as half right


def pairs_won(lead: torch.Tensor) -> torch.Tensor:
    return (lead.abs().gt(_TIE) * lead.sign() + 1).sum() / 2


class PreferenceLoss(Objective):
    width = 4

    def __init__(self, settings: Preference) -> None:
        is_simpo = settings.loss == "simpo"
        self._settings, self._beta = settings, settings.beta or (2.0 if is_simpo else 0.1)
        self._margin = 0.5 * is_simpo if settings.margin is None else settings.margin
        self._reference: ReferenceScores | None = None

    def prepare(self, setup: Setup) -> None:
        self._reference = ReferenceScores(setup) if self._settings.uses_reference else None

    def counts(self, group: GroupSize) -> Counts:
        return {"pairs": 1, "chosen": sum(size.targets for size in group if size.label == CHOSEN)}

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        examples, count = examples_of(batch), 2 * len(batch.groups)
        slots = [2 * pair + (each.label or 0) for pair, group in enumerate(batch.groups) for each in group]
        log_probs = sum_by(outputs.log_probs(), examples, slots, count).view(-1, 2)

        def by_side(values: np.ndarray | list[int]) -> torch.Tensor:
            return on_device(np.bincount(np.array(slots, np.int64), values, count), log_probs).view(-1, 2)

        ratios = log_probs - by_side(self._reference.of(examples)) if self._reference else log_probs
        means = ratios / by_side([each.size.targets for each in examples])
        rewards = self._beta * (ratios if self._reference else means)
        lead = rewards[:, 0] - rewards[:, 1]
        if self._settings.loss == "ipo":
            preference = (means[:, 0] - means[:, 1] - 1 / (2 * self._beta)).square().sum()
        else:
            preference = -F.logsigmoid(lead - self._margin).sum()
        sft = -log_probs[:, CHOSEN].sum()
        loss = preference * factors["pairs"] + sft * (self._settings.sft_weight * factors["chosen"])
        return loss.float(), as_sums(preference, sft, pairs_won(lead), lead.sum())

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        preference, accuracy, margin = (sums[index] / counts["pairs"] for index in (0, 2, 3))
        sft = sums[1] / counts["chosen"]
        terms = {"loss": preference + self._settings.sft_weight * sft, "preferenceLoss": preference, "sftLoss": sft}
        return terms | {"rewardAccuracy": accuracy, "rewardMargin": margin}
