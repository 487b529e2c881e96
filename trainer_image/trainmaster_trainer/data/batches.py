"""Lays examples out as the tensors of one forward pass."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from trainmaster_trainer.data.examples import IGNORED, Example, Group
from trainmaster_trainer.data.images.layout import BatchImages
from trainmaster_trainer.data.trees import Forest

# A rank with nothing to do must still join every collective.
_FILLER = Example(np.zeros(2, np.int64), np.full(2, IGNORED))


@dataclass(frozen=True)
class MicroBatch:
    groups: Sequence[Group]  # on the host. Empty in a micro-batch that only keeps step with the other ranks
    tokens: torch.Tensor  # (rows, width); one row if packed
    positions: torch.Tensor
    lengths: tuple[int, ...]  # of each example
    packed: bool
    target_places: torch.Tensor  # indices into the flattened tokens, example by example
    targets: torch.Tensor
    token_types: torch.Tensor
    label_places: torch.Tensor  # of the examples that have a label
    labels: torch.Tensor
    # In a forest, `lengths` are the branches' own, and each branch attends to the tokens at its run of `key_places`.
    key_places: torch.Tensor | None = None
    key_lengths: tuple[int, ...] = ()
    paths: Sequence[np.ndarray] = ()
    per_target: Mapping[str, torch.Tensor] = field(default_factory=dict)  # the examples', joined
    images: BatchImages | None = None

    @property
    def is_forest(self) -> bool:
        return self.key_places is not None

    def example_places(self) -> Sequence[np.ndarray]:
        """For each example, the indices of its tokens among the flattened ones."""
        if self.is_forest or not self.groups:
            return self.paths if self.groups else ()
        starts = itertools.accumulate(
            self.lengths if self.packed else [max(self.lengths)] * len(self.lengths), initial=0
        )
        return [np.arange(start, start + length) for start, length in zip(starts, self.lengths, strict=False)]

    def _changed(self, change: Callable[[torch.Tensor], Any]) -> "MicroBatch":
        changed = {name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        changed |= {"images": self.images.changed(change)} if self.images else {}
        return replace(self, **changed, per_target={name: change(each) for name, each in self.per_target.items()})

    def pinned(self) -> "MicroBatch":
        """So that the copy to a GPU waits for nothing."""
        return self._changed(torch.Tensor.pin_memory)

    def to(self, device: torch.device) -> "MicroBatch":
        return self._changed(lambda tensor: tensor.to(device, non_blocking=True))


def _per_target(examples: list[Example]) -> dict[str, torch.Tensor]:
    names = examples[0].per_target
    return {name: torch.from_numpy(np.concatenate([each.per_target[name] for each in examples])) for name in names}


def collate(groups: Sequence[Group], packed: bool) -> MicroBatch:
    examples = [example for group in groups for example in group] or [_FILLER]
    lengths = tuple(len(example.tokens) for example in examples)

    def lay_out(rows: list[np.ndarray], padding: int) -> torch.Tensor:
        if packed:
            return torch.from_numpy(np.concatenate(rows))[None]
        return torch.from_numpy(
            np.stack([np.pad(row, (0, max(lengths) - len(row)), constant_values=padding) for row in rows])
        )

    targets = lay_out([example.targets for example in examples], IGNORED).flatten()
    places = (targets != IGNORED).nonzero().flatten()
    starts = itertools.accumulate(lengths if packed else [max(lengths)] * len(lengths), initial=0)
    labelled = [(start, each) for start, each in zip(starts, examples, strict=False) if each.label is not None]
    types = [np.zeros_like(each.tokens) if each.token_types is None else each.token_types for each in examples]
    return MicroBatch(
        groups=groups,
        tokens=lay_out([example.tokens for example in examples], 0),
        positions=lay_out([np.arange(length) for length in lengths], 0),
        lengths=lengths,
        packed=packed,
        target_places=places,
        targets=targets[places],
        token_types=lay_out(types, 0),
        label_places=torch.tensor([start + each.label_place for start, each in labelled], dtype=torch.int64),
        labels=torch.tensor([each.label for _, each in labelled], dtype=torch.int64),
        per_target=_per_target(examples),
    )


def collate_forest(groups: Sequence[Group]) -> MicroBatch:
    """One row in which each shared token is there once. Several targets may then have the same place."""
    examples = [example for group in groups for example in group] or [_FILLER]
    forest = Forest.of([example.tokens for example in examples])
    placed = list(zip(examples, forest.paths, strict=True))
    labelled = [(each, path) for each, path in placed if each.label is not None]
    tokens = torch.from_numpy(forest.tokens)[None]
    return MicroBatch(
        groups=groups,
        tokens=tokens,
        positions=torch.from_numpy(forest.positions)[None],
        lengths=tuple(forest.lengths),
        packed=True,
        target_places=torch.from_numpy(np.concatenate([path[each.targets != IGNORED] for each, path in placed])),
        targets=torch.from_numpy(np.concatenate([each.targets[each.targets != IGNORED] for each in examples])),
        token_types=torch.zeros_like(tokens),
        label_places=torch.tensor([path[each.label_place] for each, path in labelled], dtype=torch.int64),
        labels=torch.tensor([each.label for each, _ in labelled], dtype=torch.int64),
        key_places=torch.from_numpy(np.concatenate(forest.branches)),
        key_lengths=tuple(map(len, forest.branches)),
        paths=forest.paths,
        per_target=_per_target(examples),
    )
