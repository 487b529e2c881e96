"""Cross-entropy on each example's label."""

import numpy as np
import torch
import torch.nn.functional as F

from trainmaster_trainer.data.examples import GroupSize
from trainmaster_trainer.objectives.base import Batch, Counts, Factors, ModelOutputs, Objective, as_sums


class ClassificationLoss(Objective):
    def __init__(self, classes: int) -> None:
        self._classes, self.width = classes, 1 + 3 * classes

    def counts(self, group: GroupSize) -> Counts:
        return {"examples": len(group)}

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        logits = outputs.pooled()
        loss = F.cross_entropy(logits, batch.labels, reduction="sum")
        classes = torch.arange(self._classes, device=logits.device)
        predicted, true = logits.argmax(dim=1)[:, None] == classes, batch.labels[:, None] == classes
        return loss * factors["examples"], as_sums(loss, (predicted & true).sum(0), predicted.sum(0), true.sum(0))

    def sums_of_guessing(self, shares: np.ndarray, labels: list[int]) -> np.ndarray:
        """As `loss` would give them for a model that knows only how common each class is."""
        true = np.bincount(labels, minlength=self._classes)
        guess = np.arange(self._classes) == shares.argmax()
        return np.concatenate([[-(true * np.log(shares)).sum()], true * guess, len(labels) * guess, true])

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        right, predicted, true = np.reshape(sums[1:], (3, -1))
        occurs = predicted + true > 0  # as in scikit-learn, other classes are left out of the mean
        f1 = 2 * right[occurs] / (predicted + true)[occurs]
        return {
            "loss": sums[0] / counts["examples"],
            "accuracy": float(right.sum()) / counts["examples"],
            "macroF1": float(f1.sum()) / max(1, len(f1)),
        }
