"""The seam between a loss and an engine."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch

from trainmaster_trainer.data.examples import Group, GroupSize

Counts = dict[str, int]  # denominators, such as the step's number of target tokens
Factors = dict[str, float]  # for each denominator, what to multiply a sum by


class ModelOutputs(Protocol):
    """One forward pass. Each engine has an implementation, which never holds all logits at once."""

    def cross_entropy(self, factor: float) -> torch.Tensor:
        """Summed over the targets. `factor` is applied before the gradient is rounded to the model's format."""

    def pooled(self) -> torch.Tensor:
        """The class logits of each example that has a label."""


class Batch(Protocol):
    """What a loss may read of a micro-batch."""

    @property
    def groups(self) -> Sequence[Group]: ...

    @property
    def targets(self) -> torch.Tensor: ...

    @property
    def labels(self) -> torch.Tensor: ...


class Objective(ABC):
    """A loss is a sum over examples divided by counts of the whole step, so no batching can change it."""

    width = 1  # of the sums that `loss` returns

    @abstractmethod
    def counts(self, group: GroupSize) -> Counts:
        """One group's share of the step's denominators."""

    @abstractmethod
    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        """The pass's share of the loss, and plain sums for `metrics`. It must not wait for the GPU."""

    @abstractmethod
    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        """From the sums of all passes and ranks: `loss`, and whatever else is to be logged, by name."""

    def total_counts(self, groups: Iterable[GroupSize]) -> Counts:
        """At least 1, since they divide."""
        total: Counter[str] = Counter()
        for group in groups:
            total.update(self.counts(group))
        return {name: max(1, count) for name, count in total.items()}


def as_sums(*values: torch.Tensor) -> torch.Tensor:
    return torch.cat([value.detach().double().reshape(-1) for value in values])
