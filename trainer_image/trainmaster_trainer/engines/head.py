"""The output head and its loss, a chunk of tokens at a time.

With a large vocabulary the logits would be the largest tensor in memory. Each chunk's gradient is taken while its
logits exist, so they are neither kept nor computed twice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F

from trainmaster.planning.memory import logits_per_chunk

# Matrix units run several times slower on a size such as GPT-2's 50,257.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Head:
    """What models do to their logits after the linear layer."""

    vocabulary: int  # rows past it are padding
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any, layer: Any) -> "Head":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        vocabulary = getattr(layer, "out_features", config.vocab_size)
        return cls(vocabulary, scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        logits = F.linear(hidden, weight, bias)[:, : self.vocabulary].float()
        if self.scale != 1.0:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def loss(self, targets: torch.Tensor, hidden: torch.Tensor, *layer: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.logits(hidden, *layer), targets, reduction="sum")


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        chunk_loss: Callable[..., torch.Tensor],
        rows: int,
        factor: float,
        targets: torch.Tensor,
        hidden: torch.Tensor,
        *layer: torch.Tensor,
    ) -> torch.Tensor:
        layer = tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in layer)
        total = torch.zeros((), device=hidden.device)
        hidden_gradients = []
        for chunk, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
            chunk = chunk.detach().requires_grad_()
            with torch.enable_grad():
                loss = chunk_loss(wanted, chunk, *layer) * factor
                loss.backward()
            total += loss.detach()
            hidden_gradients.append(cast(torch.Tensor, chunk.grad))
        context.gradients = (torch.cat(hidden_gradients), *(tensor.grad for tensor in layer))
        return total

    @staticmethod
    def backward(context: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return (
            None,
            None,
            None,
            None,
            *(None if gradient is None else gradient.mul_(outer[0]) for gradient in gradients),
        )


def _for_any_count(
    compiled: Callable[..., torch.Tensor], plain: Callable[..., torch.Tensor], *tensors: torch.Tensor
) -> torch.Tensor:
    if len(tensors[0]) < 2:  # the compiler would make a graph each for no target and for one
        return plain(*tensors)
    for rows in tensors[:2]:
        torch._dynamo.maybe_mark_dynamic(rows, 0)
    return compiled(*tensors)


class ChunkedLoss:
    def __init__(self, chunk_loss: Callable[..., torch.Tensor], compiled: bool = False, dynamic: bool = True) -> None:
        """`dynamic`: whether the number of targets differs from pass to pass."""
        self._chunk_loss = torch.compile(chunk_loss) if compiled else chunk_loss
        if compiled and dynamic:
            self._chunk_loss = partial(_for_any_count, self._chunk_loss, chunk_loss)
        self._logits = logits_per_chunk(compiled)

    def __call__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        factor: float,
    ) -> torch.Tensor:
        """The summed loss times `factor`, which is applied before the gradient is rounded to the model's format."""
        tensors = [tensor for tensor in (weight, bias) if tensor is not None]
        if padding := -len(weight) % _ALIGNMENT:
            tensors = [torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])]) for tensor in tensors]
        # Chunks of one size share a compiled graph.
        rows = math.ceil(len(targets) / (math.ceil(len(targets) * len(weight) / self._logits) or 1)) or 1
        if torch.is_grad_enabled():
            return _ChunkedLoss.apply(self._chunk_loss, rows, factor, targets, hidden, *tensors)
        chunks = zip(targets.split(rows), hidden.split(rows), strict=True)
        return torch.stack([self._chunk_loss(wanted, chunk, *tensors) for wanted, chunk in chunks]).sum() * factor
