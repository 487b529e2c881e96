"""Context parallelism by all-to-all on heads (DeepSpeed's Ulysses). Each rank holds a stretch of a pack's tokens.

For attention, the ranks swap that for all tokens of some heads. The kernel then sees the whole pack, so boundaries,
windows and shared prefixes work unchanged. torch's ring knows only causal or full masks over one sequence.

Every rank of a group ends with the whole micro-batch's loss, and the collectives' gradients count each of those.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as collectives
from torch.distributed.distributed_c10d import _resolve_process_group

from trainmaster_trainer.data.batches import MicroBatch


def _all_to_all(parts: torch.Tensor, group_name: str) -> torch.Tensor:
    return collectives.wait_tensor(collectives.all_to_all_single(parts.contiguous(), None, None, group_name))  # type: ignore[arg-type]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parts: torch.Tensor, group_name: str) -> torch.Tensor:
        context.group_name = group_name
        return _all_to_all(parts, group_name)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _all_to_all(gradients[0], context.group_name), None


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        context.group, whole = group, own.new_empty(group.size() * len(own), *own.shape[1:])
        dist.all_gather(list(whole.chunk(group.size())), own.contiguous(), group)
        return whole

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        parts = list(gradients[0].contiguous().chunk(context.group.size()))
        dist.reduce_scatter(own := torch.empty_like(parts[0]), parts, group=context.group)
        return own, None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        context.size = group.size()
        dist.all_reduce(total := own.clone(), group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradients[0] * context.size, None  # what follows is the same on each rank, and so is its gradient


@dataclass(frozen=True)
class ContextGroup:
    name: str  # of its process group
    size: int
    rank: int

    def own(self, count: int) -> slice:
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def padded(self, batch: MicroBatch) -> MicroBatch:
        """With one more example, if the tokens cannot be shared out evenly. A compiled block wants two or more."""
        tokens = batch.tokens.shape[1]
        if not (more := max(-tokens % self.size, 2 * self.size - tokens)):
            return batch
        rows = {name: F.pad(getattr(batch, name), (0, more)) for name in ("tokens", "positions", "token_types")}
        batch = replace(batch, **rows, lengths=(*batch.lengths, more))  # type: ignore[arg-type]
        if batch.key_places is None:
            return batch
        places = torch.cat([batch.key_places, torch.arange(tokens, tokens + more, device=batch.tokens.device)])
        return replace(batch, key_places=places, key_lengths=(*batch.key_lengths, more))

    def by_heads(self, tensor: torch.Tensor) -> torch.Tensor:
        """From (1, heads, own tokens, size) to (1, own heads, tokens, size). Ranks that share a key each get a copy."""
        heads = tensor.shape[1]
        copies = self.size // math.gcd(heads, self.size)
        tensor = (
            tensor[0, :, None]
            .expand(-1, copies, -1, -1)
            .reshape(self.size, heads * copies // self.size, *tensor.shape[2:])
        )
        return _AllToAll.apply(tensor.transpose(1, 2), self.name).flatten(0, 1).transpose(0, 1)[None]

    def by_tokens(self, tensor: torch.Tensor) -> torch.Tensor:
        """From (1, tokens, own heads, size) to (1, own tokens, heads, size)."""
        return _AllToAll.apply(tensor[0].unflatten(0, (self.size, -1)), self.name).transpose(0, 1).flatten(1, 2)[None]

    def joined(self, own: torch.Tensor) -> torch.Tensor:
        return _Joined.apply(own, _resolve_process_group(self.name))  # type: ignore[arg-type]

    def summed(self, own: torch.Tensor) -> torch.Tensor:
        return _Summed.apply(own, _resolve_process_group(self.name))  # type: ignore[arg-type]
