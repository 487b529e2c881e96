"""A Hugging Face model together with its loss. This is FSDP's root, so the head is gathered while it is needed."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import masking_utils

from trainmaster.planning.shapes import ENCODERS
from trainmaster_trainer.adapters.base import PROMPTS
from trainmaster_trainer.data.batches import MicroBatch
from trainmaster_trainer.data.examples import ORDER_LOSS, TOKEN_LOSS
from trainmaster_trainer.engines.attention import PACKED_ATTENTION, Pack, VarlenKernel
from trainmaster_trainer.engines.head import ChunkedLoss, Head

# transformers would wait for the GPU in each pass to look for packs, which its own attention is never given here.
masking_utils.find_packed_sequence_indices = lambda _: None


class Objective(torch.nn.Module):
    def __init__(self, model: Any, sequence_length: int, kernel: VarlenKernel | None) -> None:
        super().__init__()
        self.model = model
        self.head = Head.of(model.config.get_text_config(), model.get_output_embeddings())
        self.token_loss = ChunkedLoss(self.head.loss)
        self.use_own_head = isinstance(model.get_output_embeddings(), torch.nn.Linear)
        self._plain_attention = model.config._attn_implementation
        self._sequence_length = sequence_length
        self._kernel = kernel
        self._is_encoder = model.config.model_type in ENCODERS
        self._has_sentence_head = model.config.model_type == "bert"

    def use_packed_attention(self, packed: bool) -> None:
        self.model.config._attn_implementation = PACKED_ATTENTION if packed else self._plain_attention

    def forward(self, batch: MicroBatch, factors: dict[str, float] | None) -> dict[str, torch.Tensor]:
        """Each loss term's sum times its factor. Without factors: the logits at the targets."""
        inputs = self._inputs(batch)
        if self.use_own_head:
            hidden = self.model.base_model(**inputs).last_hidden_state.flatten(0, 1)
            everywhere = len(batch.targets) == len(hidden)
            terms = self._own_head(hidden if everywhere else hidden[batch.target_places], batch, factors)
        else:
            output = self.model(**inputs, output_hidden_states=self._has_sentence_head)
            hidden = output.hidden_states[-1].flatten(0, 1) if self._has_sentence_head else output[0]
            logits = output[0].flatten(0, 1)[batch.target_places].float()
            if factors is None:
                return {"logits": logits}
            terms = {TOKEN_LOSS: F.cross_entropy(logits, batch.targets, reduction="sum") * factors[TOKEN_LOSS]}
        if factors and self._has_sentence_head:
            logits = self.model.cls.seq_relationship(self.model.bert.pooler(hidden[batch.label_places][:, None]))
            terms[ORDER_LOSS] = F.cross_entropy(logits.float(), batch.labels, reduction="sum") * factors[ORDER_LOSS]
        return terms

    def _own_head(
        self, hidden: torch.Tensor, batch: MicroBatch, factors: dict[str, float] | None
    ) -> dict[str, torch.Tensor]:
        layer = self.model.get_output_embeddings()
        if self._is_encoder:
            hidden = self.model.cls.predictions.transform(hidden)
        if factors is None:
            fits = hidden.shape[-1] == layer.in_features
            return {"logits": self.head.logits(hidden, layer.weight, layer.bias) if fits else hidden}
        return {TOKEN_LOSS: self.token_loss(hidden, layer.weight, layer.bias, batch.targets, factors[TOKEN_LOSS])}

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.tokens}
        if prompts := getattr(self.model, PROMPTS, None):
            inputs = {"inputs_embeds": prompts(batch.tokens, self.model.get_input_embeddings())}
        inputs |= {"token_type_ids": batch.token_types} if self._is_encoder else {"use_cache": False}
        if batch.packed:
            pack = Pack.of(batch.lengths, self._sequence_length, batch.tokens.device, self._kernel)
            inputs |= {"position_ids": batch.positions, "pack": pack}
        elif self._is_encoder and len(set(batch.lengths)) > 1:
            # Padding is on the right, so causal models need no mask for it.
            places = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
            inputs["attention_mask"] = places < batch.tokens.new_tensor(batch.lengths)[:, None]
        return inputs
