"""Reshapes micro-batches for Megatron, whose pipeline sends tensors of one shape throughout a step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from trainmaster_trainer.data.batches import MicroBatch
from trainmaster_trainer.data.examples import IGNORED, Group
from trainmaster_trainer.engines.attention import Pack, VarlenKernel
from trainmaster_trainer.engines.megatron.layers import PackParams, context_chunks


@dataclass(frozen=True)
class Feed:
    groups: Sequence[Group]
    tokens: torch.Tensor  # (rows, width), of this context rank
    positions: torch.Tensor
    token_types: torch.Tensor
    pack: PackParams | None
    target_places: torch.Tensor  # indices into the flattened tokens
    targets: torch.Tensor
    label_places: torch.Tensor
    labels: torch.Tensor
    per_target: Mapping[str, torch.Tensor] = field(default_factory=dict)  # no loss that runs here has any


@dataclass(frozen=True)
class Feeder:
    as_pack: bool  # one row with boundaries, or plain causal rows
    sequence_length: int
    width_multiple: int
    context_rank: int
    context_size: int
    device: torch.device
    kernel: VarlenKernel | None

    def frame(self, batches: list[MicroBatch]) -> tuple[int, int]:
        """The rows and the width that hold each of them."""
        rows = 1 if self.as_pack else max(len(batch.lengths) for batch in batches)
        width = max(batch.tokens.numel() if self.as_pack else max(batch.lengths) for batch in batches)
        return rows, self.width_multiple * math.ceil(width / self.width_multiple)

    def feed(self, batch: MicroBatch, rows: int, width: int) -> Feed:
        def fit(tensor: torch.Tensor, padding: int = 0) -> torch.Tensor:
            tensor = tensor.view(1, -1) if self.as_pack else tensor.view(len(batch.lengths), -1)
            tensor = F.pad(tensor, (0, width - tensor.shape[1], 0, rows - tensor.shape[0]), value=padding)
            if self.context_size == 1:
                return tensor
            chunks = tensor.chunk(2 * self.context_size, dim=1)
            return torch.cat([chunks[number] for number in context_chunks(self.context_rank, self.context_size)], dim=1)

        spread = torch.full((batch.tokens.numel(),), IGNORED).index_put((batch.target_places,), batch.targets)
        targets = fit(spread, IGNORED).flatten()
        places = (targets != IGNORED).nonzero().flatten()
        tensors = {
            "tokens": fit(batch.tokens),
            "positions": fit(batch.positions),
            "token_types": fit(batch.token_types),
            "target_places": places,
            "targets": targets[places],
            "label_places": batch.label_places,
            "labels": batch.labels,
        }
        moved: dict[str, Any] = {name: tensor.to(self.device, non_blocking=True) for name, tensor in tensors.items()}
        return Feed(batch.groups, pack=self._pack(batch, width) if self.as_pack else None, **moved)

    def _pack(self, batch: MicroBatch, width: int) -> PackParams:
        """Padding becomes examples of its own, which no real one can see."""
        row = batch.tokens.shape[1]
        lengths = [part for length in batch.lengths for part in ((length,) if batch.packed else (length, row - length))]
        whole, rest = divmod(width - sum(lengths), self.sequence_length)
        lengths += [self.sequence_length] * whole + [rest]
        return PackParams(pack=Pack.of(tuple(filter(None, lengths)), self.sequence_length, self.device, self.kernel))
