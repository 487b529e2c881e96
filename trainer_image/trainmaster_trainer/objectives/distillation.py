"""(1 - w) T^2 KL(teacher, student) + w cross-entropy, on the target tokens."""

import torch
import torch.nn.functional as F

from trainmaster.api.objectives import Distillation
from trainmaster_trainer.objectives.base import Batch, Counts, Factors, LossAndSums, ModelOutputs, Setup, as_sums
from trainmaster_trainer.objectives.next_token import NextToken


class DistillationLoss(NextToken):
    width = 2

    def __init__(self, settings: Distillation) -> None:
        self._temperature, self._hard_weight = settings.temperature, settings.hard_weight

    def prepare(self, setup: Setup) -> None:
        self._teacher = setup.reference_model()

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        teacher = self._teacher.outputs(batch)

        def chunk_loss(logits: torch.Tensor, rows: slice) -> LossAndSums:
            taught = teacher.logits(rows)
            shared = min(logits.shape[1], taught.shape[1])  # past it lies padding, which no token has
            student, taught = (F.log_softmax(each[:, :shared] / self._temperature, dim=1) for each in (logits, taught))
            soft = F.kl_div(student, taught, reduction="sum", log_target=True) * self._temperature**2
            hard = F.cross_entropy(logits, batch.targets[rows], reduction="sum")
            return ((1 - self._hard_weight) * soft + self._hard_weight * hard) * factors["targets"], as_sums(soft, hard)

        return outputs.sum_over_logits(chunk_loss)

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        soft, hard = (total / counts["targets"] for total in sums)
        return {"loss": (1 - self._hard_weight) * soft + self._hard_weight * hard, "softLoss": soft, "hardLoss": hard}
