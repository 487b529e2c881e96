"""The one place where Megatron's models are built. Their forward passes end in the objective, not in logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.bert import bert_lm_head
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel

from trainmaster_trainer.engines.base import EngineInputs
from trainmaster_trainer.engines.head import ChunkedLoss, Head, HeadInputs
from trainmaster_trainer.engines.megatron.families import megatron_family
from trainmaster_trainer.engines.megatron.feeding import Feed
from trainmaster_trainer.engines.megatron.layers import Norm, block_spec

Read = Callable[[Any], tuple[torch.Tensor, torch.Tensor]]


@dataclass
class Outputs:
    """Of the last stage. It has the parts of ModelOutputs that this engine's tasks read."""

    stage: Any
    feed: Feed
    hidden: torch.Tensor  # of every token

    def head_inputs(self) -> HeadInputs:
        stage = self.stage
        tied = stage.share_embeddings_and_output_weights
        weight = stage.shared_embedding_or_output_weight() if tied else stage.output_layer.weight
        hidden = stage.before_token_head(self.hidden[self.feed.target_places])
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden), weight, stage.output_layer.bias

    def cross_entropy(self, factor: float) -> torch.Tensor:
        return self.stage.token_loss(self.head_inputs(), self.feed.targets, factor)

    def pooled(self) -> torch.Tensor:
        return self.stage.binary_head(self.stage.pooler(self.hidden[self.feed.label_places][None])).float()


class _Head:
    """The last stage's work. The vocabulary is split over the tensor ranks, and padded so that it can be."""

    true_vocabulary: int
    token_loss: ChunkedLoss

    def gathered(self: Any, hidden: torch.Tensor) -> torch.Tensor:
        """From (width, rows, hidden), perhaps split along the width, to all tokens in the order of the feed."""
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return hidden.transpose(0, 1).flatten(0, 1)

    def _logits(self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        logits = F.linear(hidden, weight, bias).float()
        # Padding must take no probability, or the exported model would give other losses.
        real = self.true_vocabulary - parallel_state.get_tensor_model_parallel_rank() * weight.shape[0]
        logits[:, max(0, real) :] = -math.inf
        return logits

    def split_loss(self, targets: torch.Tensor, hidden: torch.Tensor, *layer: torch.Tensor) -> torch.Tensor:
        logits = self._logits(hidden, *layer)
        if not len(targets):
            return F.cross_entropy(logits, targets, reduction="sum")
        return tensor_parallel.vocab_parallel_cross_entropy(logits[:, None], targets[:, None]).sum()

    def before_token_head(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden


class CausalStage(_Head, GPTModel):
    frequencies: torch.Tensor | None = None  # RoPE's, from transformers, which knows each model's scaling

    def forward(self, feed: Feed, read: Read) -> Any:
        embedded = self.embedding(feed.tokens, feed.positions) if self.pre_process else None
        angles = None
        if self.frequencies is not None:
            # Rows are padded on the right and the longest comes first, so the first row's positions hold for all.
            half = torch.outer(feed.positions[0].float(), self.frequencies)
            angles = torch.cat([half, half], dim=-1)[:, None, None]
        hidden = self.decoder(embedded, attention_mask=None, rotary_pos_emb=angles, packed_seq_params=feed.pack)
        return read(Outputs(self, feed, self.gathered(hidden))) if self.post_process else hidden


class MaskedStage(_Head, BertModel):
    def _sanity_check_attention_and_get_attn_mask_dimension(self) -> None:
        """There is no mask: examples are kept apart by their boundaries."""

    def forward(self, feed: Feed, read: Read) -> Any:
        embedded = self.embedding(feed.tokens, feed.positions, feed.token_types) if self.pre_process else None
        hidden = self.encoder(embedded, attention_mask=None, packed_seq_params=feed.pack)
        return read(Outputs(self, feed, self.gathered(hidden))) if self.post_process else hidden

    def before_token_head(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.lm_head(hidden)


def _clone_bias(_: Any, __: Any, output: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """A recomputed function that returned the parameter itself would become its origin, and recurse without end."""
    return output[0], output[1].clone()


def build_stage(inputs: EngineInputs, config: Any, chunk: int | None, has_engine: bool, packed: bool) -> Any:
    """This rank's layers, or with a virtual pipeline one chunk of them."""
    model, device = inputs.model, inputs.world.device
    source, family = model.config, megatron_family(model.config)
    multiple = 128 * config.tensor_model_parallel_size
    common = {
        "config": config,
        "transformer_layer_spec": block_spec(config, model, has_engine, packed, chunk),
        "vocab_size": multiple * math.ceil(source.vocab_size / multiple),
        "max_sequence_length": source.max_position_embeddings,
        "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        "share_embeddings_and_output_weights": source.tie_word_embeddings,
        "vp_stage": chunk,
    }
    stage: Any
    if model.is_encoder:
        bert_lm_head.LNImpl = Norm  # BertModel takes no spec for its head
        stage = MaskedStage(
            num_tokentypes=source.type_vocab_size, add_binary_head=model.family.has_sentence_head, **common
        )
        if stage.post_process:
            # The heads see all tokens on every tensor rank, so their gradients must not be summed.
            for parameter in stage.lm_head.parameters():
                parameter.sequence_parallel = False
            if model.family.has_sentence_head:
                stage.pooler.sequence_parallel = False
    else:
        stage = CausalStage(position_embedding_type="none" if family.has_rope else "learned_absolute", **common)
        if family.has_rope:
            # A copy is no buffer, so it stays in fp32 when the stage is cast.
            stage.frequencies = type(model.skeleton().model.rotary_emb)(source).inv_freq.to(device, copy=True)
    if stage.pre_process and (dropout := family.embedding_dropout(source)) is not None:
        stage.embedding.embedding_dropout.p = dropout
    if config.recompute_granularity == "selective" and config.add_bias_linear:
        for layer in (stage.encoder if model.is_encoder else stage.decoder).layers:
            layer.mlp.register_forward_hook(_clone_bias)
    stage.true_vocabulary = source.vocab_size
    stage.token_loss = (
        ChunkedLoss(stage.split_loss)
        if config.tensor_model_parallel_size > 1
        else ChunkedLoss(Head(source.vocab_size).loss, inputs.compiled, inputs.shapes_vary)
    )
    return stage.to(device, config.params_dtype)
