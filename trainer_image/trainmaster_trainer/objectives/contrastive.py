"""Each anchor must pick its positive from all the texts of the step, however that is split up.

The loss and its gradient are found from the embeddings alone. Each micro-batch then only carries its own embeddings'
gradients back through the model, as in GradCache.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from trainmaster_trainer.data.examples import Example, Group, GroupSize, text_key
from trainmaster_trainer.objectives.base import (
    Batch,
    Counts,
    Factors,
    LossAndSums,
    ModelOutputs,
    Objective,
    Step,
    as_sums,
    examples_of,
    on_device,
)

_COSINE_SCALE = 20.0  # as in sentence-transformers
_MOST_SCORES = 1 << 24  # at a time


@dataclass(frozen=True)
class Texts:
    """The distinct texts of some rows, in the order of their keys."""

    keys: np.ndarray

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "Texts":
        return cls(np.unique(_keys([each for group in groups for each in group])))

    def places(self, examples: Sequence[Example]) -> np.ndarray:
        return np.searchsorted(self.keys, _keys(examples))


def _keys(examples: Sequence[Example]) -> np.ndarray:
    return np.array([text_key(each.tokens) for each in examples], np.uint64)


class ContrastiveLoss(Objective):
    width, reads_ahead = 2, True

    def __init__(self, by_cosine: bool) -> None:
        self._by_cosine = by_cosine
        self._gradient: torch.Tensor | None = None

    def similarities(self, queries: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
        return (
            _COSINE_SCALE * F.normalize(queries) @ F.normalize(documents).t()
            if self._by_cosine
            else queries @ documents.t()
        )

    def row_losses(
        self, groups: Sequence[Group], texts: Texts, table: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """For some rows at a time: each one's loss, and whether its positive came first. `table`: the embeddings."""
        anchors = texts.places([group[0] for group in groups])
        columns = texts.places([*(group[1] for group in groups), *(each for group in groups for each in group[2:])])
        column_keys, known = texts.keys[columns], defaultdict[int, list[np.ndarray]](list)
        for anchor, group in zip(anchors, groups, strict=True):  # each source knows only its own rows
            assert group[0].values is not None
            known[anchor].append(group[0].values)
        hidden = {anchor: np.flatnonzero(np.isin(column_keys, np.concatenate(own))) for anchor, own in known.items()}
        for rows in np.array_split(np.arange(len(groups)), math.ceil(len(groups) * len(columns) / _MOST_SCORES)):
            mask = np.zeros((len(rows), len(columns)), bool)
            for own, row in zip(mask, rows, strict=True):
                own[hidden[anchors[row]]], own[row] = True, False
            scores = self.similarities(table[on_device(anchors[rows], table)], table[on_device(columns, table)])
            scores, right = scores.masked_fill(on_device(mask, table), -math.inf), on_device(rows, table)
            yield F.cross_entropy(scores, right, reduction="none"), scores.argmax(dim=1) == right

    def begin(self, step: Step | None) -> None:
        assert step, "it is validated by retrieval"
        self._step, self._groups, self._gradient = step, [draw.group() for draw in step.draws], None
        self._texts, self._later = Texts.of(self._groups), step.read_ahead(lambda outputs, _: outputs.pooled())

    def _whole_step(self, first: tuple[Batch, torch.Tensor]) -> torch.Tensor:
        """Keeps the gradient of each text's embedding, and returns the step's sums."""
        own = first[1].new_zeros(len(self._texts.keys), first[1].shape[1])
        for batch, vectors in (first, *self._later):
            own.index_copy_(0, on_device(self._texts.places(examples_of(batch)), own), vectors)
        table, sums = self._step.summed(own).requires_grad_(), []
        self._gradient, self._later = torch.zeros_like(table), []
        for losses, is_first in self.row_losses(self._groups, self._texts, table):
            self._gradient += torch.autograd.grad(losses.sum(), table)[0]
            sums.append(as_sums(losses.sum(), is_first.sum()))
        return torch.stack(sums).sum(dim=0) * self._step.share

    def counts(self, group: GroupSize) -> Counts:
        return {"anchors": 1}

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> LossAndSums:
        """The first micro-batch completes the embeddings, and so runs only once."""
        vectors = outputs.pooled()
        is_first = self._gradient is None
        sums = self._whole_step((batch, vectors.detach())) if is_first else vectors.new_zeros(2, dtype=torch.float64)
        assert self._gradient is not None
        carried = (vectors * self._gradient[on_device(self._texts.places(examples_of(batch)), vectors)]).sum()
        return (carried - carried.detach() + sums[0].float()) * factors["anchors"], sums

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, float]:
        return {"loss": sums[0] / counts["anchors"], "batchAccuracy": sums[1] / counts["anchors"]}
