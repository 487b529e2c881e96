"""The seam between a loss and an engine."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch

from trainmaster_trainer.data.examples import Example, Group, GroupSize, SampleRef

Counts = dict[str, int]  # denominators, such as the step's number of target tokens
Factors = dict[str, float]  # for each denominator, what to multiply a sum by
LossAndSums = tuple[torch.Tensor, torch.Tensor]
PerTarget = Callable[[torch.Tensor, slice], LossAndSums]  # from the values of a slice of the targets


class ModelOutputs(Protocol):
    """One forward pass. Each engine has an implementation, which never holds all logits at once."""

    def cross_entropy(self, factor: float) -> torch.Tensor:
        """Summed over the targets. `factor` is applied before the gradient is rounded to the model's format."""

    def log_probs(self) -> torch.Tensor:
        """Of each target, example by example, at the objective's temperature."""

    def sum_over_log_probs(self, loss_of: PerTarget) -> LossAndSums:
        """As below, with the log-probabilities."""

    def sum_over_logits(self, loss_of: PerTarget) -> LossAndSums:
        """`loss_of` gets the logits of each slice of the targets, whose gradient is then taken at once."""

    def logits(self, rows: slice) -> torch.Tensor:
        """Of one such slice."""

    def pooled(self) -> torch.Tensor:
        """The class logits, or the embedding, of each example that has a label."""


class Batch(Protocol):
    """What a loss may read of a micro-batch."""

    @property
    def groups(self) -> Sequence[Group]: ...

    @property
    def targets(self) -> torch.Tensor: ...

    @property
    def labels(self) -> torch.Tensor: ...

    @property
    def per_target(self) -> Mapping[str, torch.Tensor]: ...


class FrozenModel(Protocol):
    """All ranks call it together. Its outputs have no gradient, and last until its next micro-batch."""

    def outputs(self, batch: Batch) -> ModelOutputs: ...

    def forward_each(self, draws: Sequence[SampleRef]) -> Iterator[tuple[Batch, ModelOutputs]]:
        """This rank's share of the draws."""


Read = Callable[[ModelOutputs, Batch], torch.Tensor]


class Step(Protocol):
    """For a loss that depends on all the rows of a step. All ranks make the same calls. Nothing has a gradient."""

    @property
    def draws(self) -> Sequence[SampleRef]: ...

    @property
    def share(self) -> float:
        """Of a value that every rank has whole, what each may add to its loss and sums."""

    def read_ahead(self, read: Read) -> list[tuple[Batch, torch.Tensor]]:
        """This rank's micro-batches after the first, with the dropout that they will get."""

    def read_others(self, draws: Sequence[SampleRef], read: Read) -> list[tuple[Batch, torch.Tensor]]:
        """This rank's share of examples that are not trained on."""

    def summed(self, own: torch.Tensor) -> torch.Tensor:
        """Over the ranks."""


class Setup(Protocol):
    """What an objective may use before the model that is trained is built."""

    def reference_model(self) -> FrozenModel:
        """The teacher or the stated reference; without one, the model as it starts. It is loaded at the first call."""

    def training_rows(self, most: int) -> Iterator[SampleRef]:
        """Those of the first epoch."""

    def once_for_all_rows(self, compute: Callable[[Iterator[list[SampleRef]]], bytes]) -> bytes:
        """Calls `compute` on each part of the data that the run will read, and joins the answers of all ranks.

        They are kept in the output, and a later launch computes only those that it lacks.
        """


class Objective(ABC):
    """A loss is a sum over examples divided by counts of the whole step, so no batching can change it."""

    width = 1  # of the sums that `loss` returns
    temperature = 1.0
    needs_initial_weights = False  # kept beside those that are trained, as a reference
    reads_ahead = False  # its loss is a function of a step's distinct examples, and needs `Step.read_ahead`

    def prepare(self, setup: Setup) -> None:  # noqa: B027 (most need nothing)
        """Called once in each launch, on all ranks."""

    def begin(self, step: Step | None) -> None:  # noqa: B027
        """Called before the micro-batches of a step, and with None before those of a validation."""

    def guess(self, groups: Sequence[Group]) -> torch.Tensor:
        """For a new head: the best `pooled` output for these rows that does not depend on their text."""
        raise NotImplementedError

    @property
    def unwrapped(self) -> "Objective":
        """Without what the model adds to the task's own loss."""
        return self

    @abstractmethod
    def counts(self, group: GroupSize) -> Counts:
        """One group's share of the step's denominators."""

    @abstractmethod
    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> LossAndSums:
        """The micro-batch's share of the loss, and plain sums for `metrics`. It must not wait for the GPU."""

    @abstractmethod
    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        """From the sums of all micro-batches and ranks: `loss`, and whatever else is to be logged, by name."""

    def total_counts(self, groups: Iterable[GroupSize]) -> Counts:
        """At least 1, since they divide."""
        total: Counter[str] = Counter()
        for group in groups:
            total.update(self.counts(group))
        return {name: max(1, count) for name, count in total.items()}


def as_sums(*values: torch.Tensor) -> torch.Tensor:
    return torch.cat([value.detach().double().reshape(-1) for value in values])


def examples_of(batch: Batch) -> list[Example]:
    return [example for group in batch.groups for example in group]


def on_device(values: Sequence[float] | np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.asarray(values)).to(like.device, non_blocking=True)
