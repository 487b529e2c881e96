"""Lays examples out as the tensors of one forward pass."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from trainmaster_trainer.data.examples import IGNORED, Example, Group

# A rank with nothing to do must still join every collective.
_FILLER = Example(np.zeros(2, np.int64), np.full(2, IGNORED))


@dataclass(frozen=True)
class MicroBatch:
    groups: Sequence[Group]  # on the host. Empty in a pass that only keeps step with the other ranks
    tokens: torch.Tensor  # (rows, width); one row if packed
    positions: torch.Tensor
    lengths: tuple[int, ...]  # of each example
    packed: bool
    target_places: torch.Tensor  # indices into the flattened tokens, example by example
    targets: torch.Tensor
    token_types: torch.Tensor
    label_places: torch.Tensor  # of the examples that have a label
    labels: torch.Tensor

    def _changed(self, change: Callable[[torch.Tensor], Any]) -> "MicroBatch":
        tensors = {field.name: value for field in fields(self) if torch.is_tensor(value := getattr(self, field.name))}
        return replace(self, **{name: change(tensor) for name, tensor in tensors.items()})

    def pinned(self) -> "MicroBatch":
        """So that the copy to a GPU waits for nothing."""
        return self._changed(torch.Tensor.pin_memory)

    def to(self, device: torch.device) -> "MicroBatch":
        return self._changed(lambda tensor: tensor.to(device, non_blocking=True))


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
    )
