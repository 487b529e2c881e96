"""A classifier's losses, as transformers has them for each of its problem types."""

from collections.abc import Sequence

import numpy as np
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


def _values(groups: Sequence[Group], width: int) -> np.ndarray:
    return np.array([example.values for (example,) in groups], np.float64).reshape(-1, width)


def _macro_f1(right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> float:
    occurs = predicted + true > 0.5  # as in scikit-learn, other classes are left out of the mean
    f1 = 2 * right[occurs] / (predicted + true)[occurs]
    return float(f1.sum()) / max(1, len(f1))


class _OfExamples(Objective):
    def counts(self, group: GroupSize) -> Counts:
        return {"examples": len(group)}


class ClassificationLoss(_OfExamples):
    def __init__(self, classes: int) -> None:
        self._classes, self.width = classes, 1 + 3 * classes

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> LossAndSums:
        logits = outputs.pooled()
        loss = F.cross_entropy(logits, batch.labels, reduction="sum")
        classes = torch.arange(self._classes, device=logits.device)
        predicted, true = logits.argmax(dim=1)[:, None] == classes, batch.labels[:, None] == classes
        return loss * factors["examples"], as_sums(loss, (predicted & true).sum(0), predicted.sum(0), true.sum(0))

    def guess(self, groups: Sequence[Group]) -> torch.Tensor:
        return torch.from_numpy(
            np.bincount([each.label or 0 for (each,) in groups], minlength=self._classes) + 0.5
        ).log()

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        right, predicted, true = np.reshape(sums[1:], (3, -1))
        return {
            "loss": sums[0] / counts["examples"],
            "accuracy": float(right.sum()) / counts["examples"],
            "macroF1": _macro_f1(right, predicted, true),
        }


class MultiLabelLoss(_OfExamples):
    def __init__(self, classes: int) -> None:
        self._classes, self.width = classes, 2 + 3 * classes

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> LossAndSums:
        logits = outputs.pooled()
        marks = on_device(_values(batch.groups, self._classes), logits).to(logits.dtype)
        loss = F.binary_cross_entropy_with_logits(logits, marks, reduction="sum") / self._classes
        predicted, true = logits > 0, marks > 0
        by_class = (predicted & true).sum(0), predicted.sum(0), true.sum(0)
        return loss * factors["examples"], as_sums(loss, (predicted == true).all(dim=1).sum(), *by_class)

    def guess(self, groups: Sequence[Group]) -> torch.Tensor:
        return torch.from_numpy(
            (sum(_values([each], self._classes)[0] for each in groups) + np.full(1, 0.5)) / (len(groups) + 1)
        ).logit()

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        right, predicted, true = np.reshape(sums[2:], (3, -1))
        found = {"loss": sums[0] / counts["examples"], "accuracy": sums[1] / counts["examples"]}
        micro = 2 * float(right.sum()) / max(1.0, float(predicted.sum() + true.sum()))
        return found | {"macroF1": _macro_f1(right, predicted, true), "microF1": micro}


class RegressionLoss(_OfExamples):
    width = 7

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> LossAndSums:
        said = outputs.pooled()[:, 0].double()
        true = on_device(_values(batch.groups, 1)[:, 0], said)
        terms = (said - true).square(), (said - true).abs(), said, true, said.square(), true.square(), said * true
        sums = [each.sum() for each in terms]
        return sums[0].float() * factors["examples"], as_sums(*sums)

    def guess(self, groups: Sequence[Group]) -> torch.Tensor:
        return torch.from_numpy(_values(groups, 1).mean(axis=0))

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        loss, error, said, true, said_squared, true_squared, product = (each / counts["examples"] for each in sums)
        spread = (said_squared - said**2) * (true_squared - true**2)
        is_constant = said_squared - said**2 <= 1e-12 * said_squared or true_squared - true**2 <= 1e-12 * true_squared
        pearson = 0.0 if is_constant else (product - said * true) / spread**0.5
        return {"loss": loss, "meanAbsoluteError": error, "pearson": pearson}
