"""A frozen model with its learned prompts, for inference."""

from pathlib import Path
from typing import Any

import torch
import transformers

from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.templates import Template
from trainmaster_trainer.adapters.prompts.filling import Filler, embed
from trainmaster_trainer.adapters.prompts.table import PromptTable
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.runtime.backends import cudnn_attention
from trainmaster_trainer.storage.locations import locate


class PromptedModel:
    def __init__(self, folder: str | Path, model: Any = None) -> None:
        """Takes a job's model folder, and the base as transformers loads it. Left out, the base is loaded by name."""
        place = locate(str(folder), {})
        self._table = table = PromptTable.read(place)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(place.fetch())
        self.model = model or transformers.AutoModelForCausalLM.from_pretrained(
            table.base.name, revision=table.base.revision, dtype=torch.float32
        )
        weights = self.model.state_dict()
        if not table.base.matches(lambda name: weights[name][0] if name in weights else None):
            raise table.wrong_base(str(folder))

    @property
    def tasks(self) -> list[str]:
        return list(self._table.tasks)

    @torch.no_grad()
    def embed(self, row: dict[str, Any], task: str | None = None, reserve: int = 0) -> torch.Tensor:
        """The row's prompt as `inputs_embeds`. A long row is cut as in training, leaving `reserve` positions free."""
        task = task or row.get("taskname") or (self.tasks[0] if len(self.tasks) == 1 else None)
        if task not in self.tasks:
            problem = f"There is no task {task}" if task else "No task is named"
            raise Failure(Reason.BAD_DATA, f"{problem}. Choose one of: {', '.join(self.tasks)}.")
        vocabulary, device = self.model.config.get_text_config().vocab_size, self.model.device
        filler = Filler(Template.of(self._table.tasks[task]), self.tokenizer, vocabulary)
        given, room = Row(row, "The row", Columns({})), self._table.sequence_length - reserve
        if not (filled := filler.fit(given, filler.values(given, room, with_answer=False), room)):
            raise given.error(f"task {task}: the prompt has more than {room} tokens. Shorten it.")
        tokens = torch.tensor([filled.tokens], device=device)
        return embed(tokens, self.model.get_input_embeddings(), self._table.vectors[task].to(device), vocabulary)

    @cudnn_attention(False)
    def generate(self, row: dict[str, Any], task: str | None = None, max_tokens: int = 128) -> str:
        """The greedy answer to a row that lacks its answer field."""
        length = self._table.sequence_length
        inputs = self.embed(row, task, reserve=min(max_tokens, max(1, length // 8)))
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or length + max_tokens
        output = self.model.generate(
            inputs_embeds=inputs,
            attention_mask=torch.ones(inputs.shape[:2], dtype=torch.int64, device=inputs.device),
            max_new_tokens=min(max_tokens, limit - inputs.shape[1]),
            do_sample=False,
            eos_token_id=self.tokenizer.eos_token_id,
            pad_token_id=self.tokenizer.eos_token_id,
        )
        return self.tokenizer.decode(output[0], skip_special_tokens=True).strip()
