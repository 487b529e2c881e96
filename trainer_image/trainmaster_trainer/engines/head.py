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
from torch.utils.checkpoint import checkpoint

from trainmaster.planning.memory import logits_per_chunk

# Matrix units run several times slower on a size such as GPT-2's 50,257.
_ALIGNMENT = 64
SliceLoss = Callable[[torch.Tensor, slice], torch.Tensor]  # from the values of a slice of the targets
HeadInputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # the targets' hidden states, weight and bias


@dataclass(frozen=True)
class Head:
    """What models do to their logits after the linear layer."""

    vocabulary: int  # rows past it are padding
    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0  # of the log-probabilities alone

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

    def log_probs(self, targets: torch.Tensor, hidden: torch.Tensor, *layer: torch.Tensor) -> torch.Tensor:
        logits = self.logits(hidden, *layer)
        return -F.cross_entropy(
            logits if self.temperature == 1 else logits / self.temperature, targets, reduction="none"
        )


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        chunk_loss: Callable[..., torch.Tensor],
        chunks: list[slice],
        hidden: torch.Tensor,
        *layer: torch.Tensor,
    ) -> torch.Tensor:
        layer = tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in layer)
        total = torch.zeros((), device=hidden.device)
        hidden_gradients = []
        for rows in chunks:
            chunk = hidden[rows].detach().requires_grad_()
            with torch.enable_grad():
                loss = chunk_loss(rows, chunk, *layer)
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


def _compiled_if(function: Callable[..., torch.Tensor], compiled: bool, dynamic: bool) -> Callable[..., torch.Tensor]:
    if not compiled:
        return function
    return partial(_for_any_count, torch.compile(function), function) if dynamic else torch.compile(function)


def _aligned(weight: torch.Tensor, bias: torch.Tensor | None) -> list[torch.Tensor]:
    tensors = [tensor for tensor in (weight, bias) if tensor is not None]
    if padding := -len(weight) % _ALIGNMENT:
        return [torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])]) for tensor in tensors]
    return tensors


def _chunks(count: int, vocabulary: int, most_logits: int) -> list[slice]:
    """Of equal size, so that they share a compiled graph. Without targets there is one, which is empty."""
    rows = math.ceil(count / (math.ceil(count * vocabulary / most_logits) or 1)) or 1
    return [slice(start, start + rows) for start in range(0, max(1, count), rows)]


def sum_over_chunks(chunk_loss: Callable[..., torch.Tensor], most_logits: int, inputs: HeadInputs) -> torch.Tensor:
    """`chunk_loss` takes a slice of the targets, their hidden states and the head's tensors."""
    hidden, weight, bias = inputs
    chunks, layer = _chunks(len(hidden), len(weight), most_logits), _aligned(weight, bias)
    if torch.is_grad_enabled():
        return _ChunkedLoss.apply(chunk_loss, chunks, hidden, *layer)
    return torch.stack([chunk_loss(rows, hidden[rows], *layer) for rows in chunks]).sum()


class ChunkedLoss:
    def __init__(self, chunk_loss: Callable[..., torch.Tensor], compiled: bool = False, dynamic: bool = True) -> None:
        """`dynamic`: whether the number of targets differs from micro-batch to micro-batch."""
        self._chunk_loss, self._compiled = _compiled_if(chunk_loss, compiled, dynamic), compiled

    def __call__(self, inputs: HeadInputs, targets: torch.Tensor, factor: float) -> torch.Tensor:
        """The summed loss times `factor`, which is applied before the gradient is rounded to the model's format."""
        most = logits_per_chunk(self._compiled, inputs[1].requires_grad)
        return sum_over_chunks(lambda rows, *rest: self._chunk_loss(targets[rows], *rest) * factor, most, inputs)


class ChunkedLogProbs:
    """For losses whose gradient depends on all chunks. With several, the backward pass computes each one again."""

    def __init__(self, head: Head, compiled: bool = False) -> None:
        self._log_probs, self._logits = _compiled_if(head.log_probs, compiled, True), logits_per_chunk(compiled)
        self._compiled, self.temperature = compiled, head.temperature

    def summed(self, inputs: HeadInputs, targets: torch.Tensor, loss_of: SliceLoss) -> torch.Tensor:
        """For a loss that is a sum over the targets, so that no chunk is computed twice."""
        most = logits_per_chunk(self._compiled, inputs[1].requires_grad)
        return sum_over_chunks(lambda rows, *rest: loss_of(self._log_probs(targets[rows], *rest), rows), most, inputs)

    def __call__(self, inputs: HeadInputs, targets: torch.Tensor) -> torch.Tensor:
        hidden, weight, bias = inputs
        chunks, layer = _chunks(len(hidden), len(weight), self._logits), _aligned(weight, bias)
        recomputes = len(chunks) > 1 and torch.is_grad_enabled()
        compute = partial(checkpoint, self._log_probs, use_reentrant=False) if recomputes else self._log_probs
        return torch.cat([compute(targets[rows], hidden[rows], *layer) for rows in chunks])
