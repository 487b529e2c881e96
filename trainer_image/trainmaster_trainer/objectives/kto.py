"""KTO, as TRL has it. A group is one answer, labelled as the chosen side of a pair if it is good."""

from collections import Counter

import numpy as np
import torch

from trainmaster.api.objectives import Preference
from trainmaster_trainer.data.examples import CHOSEN, REJECTED, GroupSize, InMemory, draws_of
from trainmaster_trainer.objectives.base import (
    Batch,
    Counts,
    Factors,
    LossAndSums,
    ModelOutputs,
    Objective,
    Setup,
    Step,
    as_sums,
    examples_of,
    on_device,
)
from trainmaster_trainer.objectives.reference_scores import ReferenceScores, sum_by

_ROWS_COUNTED = 100_000


class KtoLoss(Objective):
    width = 7

    def __init__(self, settings: Preference) -> None:
        self._settings, self._beta = settings, settings.beta or 0.1
        self._weights = np.array([settings.desirable_weight or 1.0, settings.undesirable_weight or 1.0])
        self._baseline: torch.Tensor | None = None

    def prepare(self, setup: Setup) -> None:
        self._reference = ReferenceScores(setup)
        if not (self._settings.desirable_weight or self._settings.undesirable_weight):
            seen = Counter(draw.size()[0].label for draw in setup.training_rows(_ROWS_COUNTED))
            self._weights = np.array(
                [seen.most_common(1)[0][1] / (seen[kind] or seen.total()) for kind in (CHOSEN, REJECTED)]
            )

    def _scores(self, outputs: ModelOutputs, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Each group's log-probability, and that less the reference's."""
        examples, count = examples_of(batch), len(batch.groups)
        slots = [number for number, group in enumerate(batch.groups) for _ in group]
        log_probs = sum_by(outputs.log_probs(), examples, slots, count)
        reference = np.bincount(np.array(slots, np.int64), self._reference.of(examples), count)
        return log_probs, log_probs - on_device(reference, log_probs)

    def begin(self, step: Step | None) -> None:
        """Validation has a baseline of 0, so that its loss does not depend on which rows are scored together."""
        self._baseline = None
        if step:
            mismatched = [(each.companion,) for draw in step.draws for each in draw.group() if each.companion]
            found = step.read_others(draws_of(InMemory(mismatched)), lambda *given: self._scores(*given)[1].sum())
            self._baseline = (step.summed(torch.stack([own for _, own in found]).sum()) / len(mismatched)).clamp(min=0)

    def counts(self, group: GroupSize) -> Counts:
        return {"answers": 1, "chosen": sum(size.targets for size in group if size.label == CHOSEN)}

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> LossAndSums:
        log_probs, ratios = self._scores(outputs, batch)
        kinds = np.array([group[0].label for group in batch.groups], np.int64)
        bad, weights = on_device(kinds, ratios), on_device(self._weights[kinds], ratios)
        good, baseline = 1 - bad, ratios.new_zeros(()) if self._baseline is None else self._baseline
        preference = (weights * torch.sigmoid(self._beta * (bad - good) * (ratios - baseline))).sum()
        sft = -(good * log_probs).sum()
        loss = preference * factors["answers"] + sft * (self._settings.sft_weight * factors["chosen"])
        by_kind = (good * ratios).sum(), good.sum(), (bad * ratios).sum(), bad.sum()
        return loss.float(), as_sums(preference, sft, baseline * len(kinds), *by_kind)

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        preference, sft = sums[0] / counts["answers"], sums[1] / counts["chosen"]
        found = {"loss": preference + self._settings.sft_weight * sft, "preferenceLoss": preference, "sftLoss": sft}
        found |= {} if self._baseline is None else {"kl": sums[2] / counts["answers"]}
        of_good, good, of_bad, bad = sums[3:]
        if min(good, bad) < 0.5:
            return found
        margin = of_good / good - of_bad / bad
        return found | {"rewardMargin": self._beta * margin, "logRatioMargin": margin}
