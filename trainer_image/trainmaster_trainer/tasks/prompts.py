"""Reinforcement learning: each row gives a prompt, and perhaps the reference that answers are scored against."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainmaster.api.inputs import DataSource, RowFormat
from trainmaster.api.spec import Spec
from trainmaster_trainer.data import formats
from trainmaster_trainer.data.chats.conversations import Conversation, has_no_weight
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.images.tokens import expanded, with_keys
from trainmaster_trainer.data.records import record_of, reference_of
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import Tokenized, write_store
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.data.tokenizing import check_vocabulary, clipped, encode, opening_tokens
from trainmaster_trainer.functions.metrics import problem_with_reference
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.tasks.sft import FineTuning

_REFERENCE_COLUMNS = ("answer", "answers", "solution", "ground_truth", "reference", "target")
_STAND_IN = "\ufffc"  # for the answer, where a row has none


def _format_of(row: Row) -> RowFormat:
    if row.has("prompt"):
        return "prompt-completion"
    return "alpaca" if row.has("instruction") and not row.has("messages") else formats.tell_format(row)


class Prompts(FineTuning):
    """In the store a prompt is followed by one target, the stop token, so that it reads like any other example."""

    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        super().__init__(spec, model)
        self._model, self._chats, self._opening = model, ChatTokenizer(model), opening_tokens(model.tokenizer)
        self._has_function = bool(spec.reward_functions)
        self._metrics = [each.metric for each in (spec.grpo.rewards if spec.grpo else ()) if each.metric]
        self._metrics += spec.evaluation.generate.metrics if spec.evaluation.generate else []
        self._needs_reference = bool(set(self._metrics) - {"validJson"})

    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return source.rows([("prompt",), ("instruction",), *formats.shapes_of(entry.format)])

    def settled(self, entry: DataSource, first: Row) -> DataSource:
        return entry.model_copy(update={"format": entry.format or _format_of(first)})

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        tally, found = Tally(), set[str]()
        self._chats.forget()

        def groups() -> Iterator[list[Tokenized]]:
            for row in self._watched(entry, source, folder, tally):
                row_format = entry.format or _format_of(row)
                if not self._has_function and has_no_weight(row):
                    tally.drop(row, "the weight is 0 or less")
                elif self._needs_reference and row.has("completion") and formats.is_marked_bad(row, row_format):
                    tally.drop(row, "the label is false")
                elif group := self._group_of(entry, row, row_format, tally):
                    is_chat = isinstance((group[0].row or {})["prompt"], list)
                    found.add("chat" if is_chat else row_format)
                    tally.chats, tally.texts = tally.chats + is_chat, tally.texts + (not is_chat)
                    tally.kept += 1
                    yield group
                row.columns.in_turns.clear()

        write_store(folder, groups())
        (folder / "formats").write_text(" ".join(sorted(found)))
        return tally

    def _group_of(self, entry: DataSource, row: Row, row_format: RowFormat, tally: Tally) -> list[Tokenized] | None:
        prompt, right = self._split(row, row_format)
        if not (prompt.messages if isinstance(prompt, Conversation) else prompt.strip()):
            tally.drop(row, "the prompt is empty")
            return None
        right = self._named_reference(row) if right is None else right
        if self._needs_reference and not any(each.strip() for each in right):
            tally.drop(row, "there is no reference to score answers against")
            return None
        for problem in filter(None, (problem_with_reference(each, right) for each in self._metrics)):
            raise row.error(problem)
        if self._has_function:
            row.columns.used.update(row.values)
        else:
            self._check_unread(row, entry, "grpo")
        tokens = [*self._tokens(row, prompt), self._model.tokenizer.eos_token_id]
        check_vocabulary(row, tokens, self._model.text_config.vocab_size)
        if not (fitting := self._limit.cut(row, [Tokenized(tokens, [False] * (len(tokens) - 1) + [True])], tally)):
            return None
        has_function = self._has_function or entry.source in self._for_functions
        record = record_of(row, prompt.messages if isinstance(prompt, Conversation) else prompt, has_function)
        return [replace(fitting[0][0], row=record | {"right": right})]

    def _split(self, row: Row, row_format: RowFormat) -> tuple[str | Conversation, tuple[str, ...] | None]:
        """The prompt, and the row's own answers if its shape has a place for them."""
        if row_format in ("text", "tokens"):
            raise row.error("plain text has no prompt to answer. Map one, as in columns: {prompt: text}.")
        column = {"prompt-completion": "completion", "alpaca": "output"}.get(row_format)
        is_bare = bool(column and not str(row.get(column) if row.get(column) is not None else "").strip())
        name = next(iter(row.columns.find(tuple(row.values), column)), row.columns.theirs(column)) if column else ""
        whole = formats.read_row(
            replace(row, values=row.values | {name: _STAND_IN}) if is_bare else row, row_format, self._style
        )
        if whole is None:  # a chat without messages, or a question that has no answer
            return "" if row_format == "chat" else formats.prompt_of(row, row_format, self._style), ()
        if isinstance(whole, Tokenized):
            start = len(list(itertools.takewhile(lambda is_trained: not is_trained, whole.trained)))
            decode = self._model.tokenizer.decode
            return decode(whole.tokens[:start]), (decode(whole.tokens[start:], skip_special_tokens=True),)
        right: tuple[str, ...] | None
        if isinstance(whole, formats.Completion):
            prompt, right = whole.prompt, formats.squad_answers(row) if row_format == "squad" else (whole.completion,)
            return prompt, right if not is_bare else () if column and row.has(column) else None
        messages, right = whole.messages, None
        if messages[-1].role == "assistant":
            messages, right = messages[:-1], None if is_bare else (reference_of(messages[-1]),)
        if messages and messages[-1].role == "assistant":
            raise row.error("its prompt ends in the assistant's turn, so there is nothing to answer. Remove that turn.")
        return replace(whole, messages=messages), right

    def _named_reference(self, row: Row) -> tuple[str, ...]:
        if not self._needs_reference:
            return ()
        names = ["completion"] if row.has("completion") else [name for name in _REFERENCE_COLUMNS if row.has(name)]
        if len(names) != 1:
            found = f"both {' and '.join(names)} could be that" if names else f"it has {', '.join(row.values)[:300]}"
            raise row.error(
                f"the metrics need a reference to score answers against, and {found}. Name its column, as in "
                f"columns: {{completion: {names[0] if names else 'answer'}}}."
            )
        return formats.squad_answers(row, names[0])

    def _tokens(self, row: Row, prompt: str | Conversation) -> list[int]:
        """As at inference. Of a prompt that cannot fit, only enough to show that."""
        tokenizer = self._model.tokenizer
        text = prompt if isinstance(prompt, str) else " ".join(each.content for each in prompt.messages)
        whole = expanded(row, text, self._model.image_processor)
        start = clipped(tokenizer, row, whole, self._limit.length)
        if isinstance(prompt, Conversation) and len(start) == len(whole):
            return self._chats.prompt(row, prompt)
        tokens = with_keys(row, encode(tokenizer, [start])[0], [text], self._model.image_processor)
        return tokens if tokens[:1] == self._opening else self._opening + tokens
