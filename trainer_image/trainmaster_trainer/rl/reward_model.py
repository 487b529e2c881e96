"""Scores answers with a sequence classifier that has one output."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.chats.template import TemplateRefusal, render, template_text
from trainmaster_trainer.data.examples import Example, InMemory, draws_of
from trainmaster_trainer.data.tokenizing import encode
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.objectives.base import FrozenModel
from trainmaster_trainer.runtime.world import World


@dataclass(frozen=True)
class RewardModel:
    """It is sharded over the ranks, and computes a prompt once for all of its answers."""

    frozen: FrozenModel
    model: ModelDescription
    world: World

    def _tokens(self, row: Example, text: str) -> list[int]:
        tokenizer, prompt = self.model.tokenizer, (row.row or {})["prompt"]
        ending = tokenizer.eos_token if getattr(self.model.config, "ends_with_eos", False) else ""
        if isinstance(prompt, str):
            return tokenizer(prompt + text + ending, verbose=False)["input_ids"]
        messages = [*prompt, {"role": "assistant", "content": text}]
        if not tokenizer.chat_template:
            return tokenizer("\n\n".join(each["content"] for each in messages) + ending, verbose=False)["input_ids"]
        try:
            whole = render(template_text(tokenizer, False), messages, None, tokenizer.special_tokens_map, False)
        except TemplateRefusal as refusal:
            origin = (row.row or {})["origin"]
            raise Failure(Reason.BAD_DATA, f"{origin}: the reward model's chat template {refusal}.") from refusal
        return encode(tokenizer, [whole])[0]

    def _example(self, tokens: list[int], number: int) -> Example:
        """Of one that is too long, the start of the prompt goes, except for its first token."""
        most, padding = self.model.sequence_length, self.model.text_config.pad_token_id
        kept = np.array(tokens if len(tokens) <= most else tokens[:1] + tokens[1 - most :], np.int64)
        return Example.pooled(kept, number, None if self.model.is_encoder else -1 if padding is None else padding)

    def score(self, rows: Sequence[Example], texts: Sequence[Sequence[str]]) -> tuple[np.ndarray, float]:
        """For each row and answer; and the share of them that were cut. All ranks call it with the same."""
        tokens = [self._tokens(row, text) for row, own in zip(rows, texts, strict=True) for text in own]
        groups, numbers, values = [(self._example(each, number),) for number, each in enumerate(tokens)], [], []
        for batch, outputs in self.frozen.forward_each(draws_of(InMemory(groups))):
            numbers += [example.label for (example,) in batch.groups]
            with torch.no_grad():
                values.append(outputs.pooled()[:, 0])
        found = np.empty(len(tokens))
        for places, own in self.world.gather((numbers, torch.cat(values).tolist())):
            found[places] = own
        for number in np.flatnonzero(~np.isfinite(found))[:1]:
            origin = (rows[number // len(texts[0])].row or {})["origin"]
            problem = f"the reward model gave {found[number]} for an answer to {origin}. In fp16, try bf16-mixed."
            raise Failure(Reason.FUNCTION_FAILED, f"spec.grpo.rewards: {problem}")
        return found.reshape(len(rows), -1), float(np.mean([len(each) > self.model.sequence_length for each in tokens]))
