"""GRPO as TRL defines it: a clipped policy gradient, summed over all answers' tokens and divided by their number."""

import numpy as np
import torch

from trainmaster.api.grpo import Grpo
from trainmaster_trainer.objectives.base import Batch, Counts, Factors, LossAndSums, ModelOutputs, as_sums
from trainmaster_trainer.objectives.next_token import NextToken

# What an answer has for each of its tokens. The last two are log-probabilities.
ADVANTAGES, SAMPLED, REFERENCE = "advantages", "sampled", "reference"
_LEAST_SPREAD = 1e-4


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """Of the answers to one prompt. One that no reward applies to, which is NaN, is compared with none."""
    known = rewards[~np.isnan(rewards)]
    if len(known) < 2 or known.min() == known.max():
        return np.zeros_like(rewards)
    return np.nan_to_num((rewards - known.mean()) / (known.std(ddof=1) + _LEAST_SPREAD))


class GrpoLoss(NextToken):
    width = 3

    def __init__(self, settings: Grpo) -> None:
        self._beta, self._clip = settings.beta, settings.clip
        self.temperature, self.needs_initial_weights = settings.temperature, settings.beta > 0

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        def loss_of(log_probs: torch.Tensor, rows: slice) -> LossAndSums:
            # Answers from the present weights have a ratio of 1, and without a reference there is no divergence.
            advantages, sampled, reference = (
                batch.per_target[name][rows] if name in batch.per_target else log_probs.detach()
                for name in (ADVANTAGES, SAMPLED, REFERENCE)
            )
            ratio, gap = (log_probs - sampled).exp(), reference - log_probs
            free, clipped = ratio * advantages, ratio.clamp(1 - self._clip, 1 + self._clip) * advantages
            policy, divergence = -torch.minimum(free, clipped).sum(), ((gap.exp() - gap - 1) * ratio).sum()
            sums = as_sums(policy, divergence, (clipped < free).sum())
            return (policy + self._beta * divergence if self._beta else policy) * factors["targets"], sums

        return outputs.sum_over_log_probs(loss_of)

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        policy, divergence, clipped = (total / counts["targets"] for total in sums)
        return {"loss": policy + self._beta * divergence, "kl": divergence, "clipFraction": clipped}
