"""Fills a template with a row, as tokens. A virtual token's id lies past the vocabulary."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from trainmaster.api.reasons import Failure
from trainmaster.planning.templates import Part, Placeholder, Template
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.data.tokenizing import check_vocabulary, clipped, opening_tokens

Values = dict[str, str]


def embed(tokens: torch.Tensor, embedding: torch.nn.Module, table: torch.Tensor, vocabulary: int) -> torch.Tensor:
    virtual = tokens >= vocabulary
    ordinary = embedding(tokens.masked_fill(virtual, 0))
    learned = torch.nn.functional.embedding((tokens - vocabulary).clamp(min=0), table)
    return torch.where(virtual[..., None], learned.to(ordinary.dtype), ordinary)


class Filler:
    def __init__(self, template: Template, tokenizer: Any, vocabulary: int, offset: int = 0) -> None:
        """`offset` is the number of virtual tokens that other tasks have before this one's."""
        self.template = template
        self._tokenizer, self._vocabulary, self._first_id = tokenizer, vocabulary, vocabulary + offset
        self._opening = opening_tokens(tokenizer)
        added = tokenizer.added_tokens_decoder.items()
        self._specials = {token.content: number for number, token in added if token.special}
        spellings = "|".join(map(re.escape, sorted(self._specials, key=len, reverse=True)))
        self._special = re.compile(f"({spellings or '(?!)'})")

    def values(self, row: Row, most: int, with_answer: bool = True) -> Values:
        """Each is clipped somewhere past `most` tokens."""
        task = self.template.task
        try:
            return {
                field: clipped(self._tokenizer, row, row.text(field), most)
                for field in self.template.fields
                if with_answer or field != task.answer_field
            }
        except Failure as failure:
            cause = failure.message.removeprefix(f"{row.origin}: ")
            raise row.error(f"task {task.name}: {cause}") from failure

    def _encoded(self, text: str, **options: bool) -> Any:
        """Special tokens are the template's to place; in a value they are text."""
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False, **options)

    def _tokens(self, row: Row, parts: Sequence[Part], values: Values) -> list[int]:
        tokens: list[int] = []
        text = ""

        def close_text(*following: int) -> None:
            nonlocal text
            encoded = self._encoded(text)["input_ids"] if text else []
            check_vocabulary(row, encoded, self._vocabulary)
            tokens.extend([*encoded, *following])
            text = ""

        for part in parts:
            if isinstance(part, range):
                close_text(*(self._first_id + number for number in part))
            elif isinstance(part, Placeholder):
                text += values[part.field]
            else:
                for piece in self._special.split(part):
                    if piece in self._specials:
                        close_text(self._specials[piece])
                    else:
                        text += piece
        close_text()
        return tokens

    def fill(self, row: Row, values: Values) -> Tokenized:
        """With the answer among the values, a whole example; without, the prompt for one."""
        template, task = self.template, self.template.task
        tokens = self._tokens(row, template.prompt, values)
        answer: list[int] = []
        if task.answer_field in values:
            # As in fine-tuning, the prompt keeps the tokens that it has by itself.
            whole = self._tokens(row, template.prompt + template.answer, values)
            joins = whole[: len(tokens)] == tokens
            answer = whole[len(tokens) :] if joins else self._tokens(row, template.answer, values)
        # BOS follows the leading virtual tokens, which is where PEFT has it.
        lead = len(template.leading_tokens)
        if tokens[lead : lead + 1] != self._opening:
            tokens[lead:lead] = self._opening
        on_prompt = not task.answer_field or task.answer_only_loss is False
        trained = [on_prompt and token < self._vocabulary and [token] != self._opening for token in tokens]
        return Tokenized(tokens + answer, trained + [True] * len(answer))

    def fit(self, row: Row, values: Values, most: int) -> Tokenized | None:
        """Shortens the truncate field until at most this many tokens are left. None if that cannot be enough."""
        field = self.template.task.truncate_field or ""
        while (excess := len((filled := self.fill(row, values)).tokens) - most) > 0:
            if not values.get(field):
                return None
            starts = [start for start, _ in self._encoded(values[field], return_offsets_mapping=True)["offset_mapping"]]
            kept = len(starts) - math.ceil(excess / self.template.fields.count(field))
            values = values | {field: values[field][: min(starts[kept], len(values[field]) - 1)] if kept > 0 else ""}
        return filled
