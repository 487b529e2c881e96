"""Runs a Hugging Face model on a micro-batch, and gives what an objective reads."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from trainmaster.planning.memory import DISTILLED_LOGITS
from trainmaster_trainer.adapters.base import PROMPTS
from trainmaster_trainer.data.batches import MicroBatch
from trainmaster_trainer.engines.attention import PACKED_ATTENTION, Pack, VarlenKernel
from trainmaster_trainer.engines.context import ContextGroup
from trainmaster_trainer.engines.fsdp2.routing import Routing
from trainmaster_trainer.engines.head import ChunkedLogProbs, ChunkedLoss, Head, HeadInputs, sum_over_chunks
from trainmaster_trainer.engines.images import ImageInputs
from trainmaster_trainer.models.families import family_of
from trainmaster_trainer.models.pooling import Pooling
from trainmaster_trainer.objectives.base import LossAndSums, PerTarget, examples_of

T = TypeVar("T")


class Root(torch.nn.Module):
    """FSDP's root module. The loss is taken inside its forward pass, where the head's weights are gathered."""

    def __init__(
        self,
        model: Any,
        sequence_length: int,
        kernel: VarlenKernel | None,
        classifies: bool = False,
        pooling: Pooling | None = None,
    ) -> None:
        super().__init__()
        self.model, self.family = model, family_of(model.config)
        self.head = Head.of(model.config.get_text_config(), model.get_output_embeddings())
        self.token_loss, self.token_log_probs = ChunkedLoss(self.head.loss), ChunkedLogProbs(self.head)
        self.pools, self.pooling = classifies or bool(pooling), pooling
        self._first_position = self.family.first_position(model.config)
        self.use_own_head = self.pools or isinstance(model.get_output_embeddings(), torch.nn.Linear)
        self._plain_attention = model.config._attn_implementation
        self._sequence_length, self._kernel = sequence_length, kernel
        self.routing: Routing | None = None
        self.context: ContextGroup | None = None
        self.images: ImageInputs | None = None

    def use_packed_attention(self, packed: bool) -> None:
        self.model.config._attn_implementation = PACKED_ATTENTION if packed else self._plain_attention

    def forward(self, batch: MicroBatch, read: Callable[["Outputs"], T]) -> T:
        padded = self.context.padded(batch) if self.context else batch
        own = self.context.own(padded.tokens.shape[1]) if self.context else slice(None)
        with self._embedded(padded, own) as tokens:
            return self._run(batch, self._other_inputs(padded, own) | tokens, read)

    def _run(self, batch: MicroBatch, inputs: dict[str, Any], read: Callable[["Outputs"], T]) -> T:
        if self.use_own_head:
            hidden = self.model.base_model(**inputs).last_hidden_state.flatten(0, 1)
            if self.context:
                return read(SplitOutputs(self, batch, self.context.joined(hidden), self.context))
            return read(Outputs(self, batch, hidden))
        output = self.model(**inputs, output_hidden_states=self.family.has_sentence_head)
        hidden = output.hidden_states[-1] if self.family.has_sentence_head else output[0]
        return read(
            WholeLogits(self, batch, hidden.flatten(0, 1), output[0].flatten(0, 1)[batch.target_places].float())
        )

    def _embedded(self, batch: MicroBatch, own: slice) -> contextlib.AbstractContextManager[dict[str, Any]]:
        if self.images:
            return self.images.embedded(batch.tokens, batch.images, own)
        if prompts := getattr(self.model, PROMPTS, None):
            return contextlib.nullcontext(
                {"inputs_embeds": prompts(batch.tokens[:, own], self.model.get_input_embeddings())}
            )
        return contextlib.nullcontext({"input_ids": batch.tokens[:, own]})

    def _other_inputs(self, batch: MicroBatch, own: slice) -> dict[str, Any]:
        inputs: dict[str, Any] = (
            {"token_type_ids": batch.token_types} if self.family.is_encoder else {"use_cache": False}
        )
        if batch.packed:
            pack = Pack.of(batch.lengths, self._sequence_length, batch.tokens.device, self._kernel)
            pack = pack if batch.key_places is None else pack.as_forest(batch.key_lengths, batch.key_places)
            inputs |= {
                "position_ids": batch.positions[:, own] + self._first_position,
                "pack": replace(pack.with_images(batch.images), context=self.context),
            }
        elif self.images:
            inputs |= self.images.token_types(batch.tokens, batch.images)
        elif self.family.is_encoder and len(set(batch.lengths)) > 1:
            # Padding is on the right, so causal models need no mask for it. Its positions are 0.
            places = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
            inputs["attention_mask"] = places == batch.positions
        return inputs


@dataclass
class _NotingSums:
    """The head adds up its chunks' losses. This keeps what the objective gives beside them."""

    loss_of: PerTarget
    found: list[torch.Tensor] = field(default_factory=list)

    def __call__(self, values: torch.Tensor, rows: slice) -> torch.Tensor:
        loss, sums = self.loss_of(values, rows)
        self.found.append(sums)
        return loss

    def total(self) -> torch.Tensor:
        return torch.stack(self.found).sum(dim=0)


@dataclass
class Outputs:
    """With our own head, which sees the targets only, a chunk at a time."""

    root: Root
    batch: MicroBatch
    hidden: torch.Tensor  # of every token

    def _head_inputs(self, rows: slice = slice(None)) -> HeadInputs:
        model, places = self.root.model, self.batch.target_places[rows]
        hidden = self.hidden if len(places) == len(self.hidden) and not self.batch.is_forest else self.hidden[places]
        layer = model.get_output_embeddings()
        return self.root.family.before_token_head(model, hidden), layer.weight, layer.bias

    def cross_entropy(self, factor: float) -> torch.Tensor:
        return self.root.token_loss(self._head_inputs(), self.batch.targets, factor)

    def log_probs(self) -> torch.Tensor:
        return self.root.token_log_probs(self._head_inputs(), self.batch.targets)

    def sum_over_log_probs(self, loss_of: PerTarget) -> LossAndSums:
        noting = _NotingSums(loss_of)
        return self.root.token_log_probs.summed(self._head_inputs(), self.batch.targets, noting), noting.total()

    def sum_over_logits(self, loss_of: PerTarget) -> LossAndSums:
        def chunk_loss(rows: slice, *tensors: torch.Tensor) -> torch.Tensor:
            return noting(self.root.head.logits(*tensors), rows)

        noting = _NotingSums(loss_of)
        return sum_over_chunks(chunk_loss, DISTILLED_LOGITS, self._head_inputs()), noting.total()

    def logits(self, rows: slice = slice(None)) -> torch.Tensor:
        hidden, weight, bias = self._head_inputs(rows)
        return self.root.head.logits(hidden, weight, bias) if hidden.shape[-1] == weight.shape[1] else hidden

    def routing(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        assert self.root.routing
        found = [each.flatten(0, -2) for each in self.root.routing.found]
        self.root.routing.found.clear()
        return [each for each in found if not each.is_floating_point()], [
            each for each in found if each.is_floating_point()
        ]

    def sum_by_example(self, members: torch.Tensor, per_token: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.stack([members @ each for each in per_token])

    def pooled(self) -> torch.Tensor:
        if self.root.pooling:
            placed = zip(examples_of(self.batch), self.batch.example_places(), strict=True)
            return self.root.pooling(
                self.hidden, [(path, each.label_place) for each, path in placed if each.label is not None]
            )
        family = self.root.family
        head = family.class_logits if self.root.pools else family.sentence_order_logits
        return head(self.root.model, self.hidden[self.batch.label_places]).float()


@dataclass
class SplitOutputs(Outputs):
    """Under context parallelism. Each rank runs the head on an equal share of the targets, wherever they lie."""

    context: ContextGroup

    def __post_init__(self) -> None:
        self._rows, batch = self.context.own(len(self.batch.targets)), self.batch
        own = replace(batch, targets=batch.targets[self._rows], target_places=batch.target_places[self._rows])
        self._own = Outputs(self.root, own, self.hidden)

    def _among_all(self, loss_of: PerTarget) -> PerTarget:
        first, end = self._rows.start, self._rows.stop
        return lambda values, rows: loss_of(values, slice(first + rows.start, min(end, first + rows.stop)))

    def cross_entropy(self, factor: float) -> torch.Tensor:
        return self.context.summed(self._own.cross_entropy(factor))

    def log_probs(self) -> torch.Tensor:
        others = self._rows.start, len(self.batch.targets) - self._rows.stop
        return self.context.summed(F.pad(self._own.log_probs(), others))

    def sum_over_log_probs(self, loss_of: PerTarget) -> LossAndSums:
        loss, sums = self._own.sum_over_log_probs(self._among_all(loss_of))
        return self.context.summed(loss), self.context.summed(sums)

    def sum_over_logits(self, loss_of: PerTarget) -> LossAndSums:
        loss, sums = self._own.sum_over_logits(self._among_all(loss_of))
        return self.context.summed(loss), self.context.summed(sums)

    def sum_by_example(self, members: torch.Tensor, per_token: Iterable[torch.Tensor]) -> torch.Tensor:
        members = F.pad(members, (0, len(self.hidden) - members.shape[1]))[:, self.context.own(len(self.hidden))]
        return self.context.summed(super().sum_by_example(members, per_token))


@dataclass
class WholeLogits(Outputs):
    """For a model that does something to its logits which our head does not."""

    at_targets: torch.Tensor

    def cross_entropy(self, factor: float) -> torch.Tensor:
        return F.cross_entropy(self.at_targets, self.batch.targets, reduction="sum") * factor

    def log_probs(self) -> torch.Tensor:
        logits = self.at_targets / self.root.token_log_probs.temperature
        return -F.cross_entropy(logits, self.batch.targets, reduction="none")

    def sum_over_log_probs(self, loss_of: PerTarget) -> LossAndSums:
        return loss_of(self.log_probs(), slice(None))

    def sum_over_logits(self, loss_of: PerTarget) -> LossAndSums:
        return loss_of(self.at_targets, slice(None))

    def logits(self, rows: slice = slice(None)) -> torch.Tensor:
        return self.at_targets[rows]
