"""Supervised fine-tuning: the loss is on the answers only."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainmaster.api.inputs import DataSource
from trainmaster.api.report import RowCounts
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.chat import tokenize_conversations
from trainmaster_trainer.data.conversations import Conversation
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.formats import Completion, read_row, shapes_of, tell_format
from trainmaster_trainer.data.overlong import LengthLimit
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import StoredExamples, Tokenized, write_store
from trainmaster_trainer.data.tokenizing import check_vocabulary, clipped, encode, in_chunks, opening_tokens
from trainmaster_trainer.models.description import ModelDescription


def tokenize_completions(tokenizer: Any, rows: list[Completion]) -> Iterator[Tokenized]:
    opening, eos = opening_tokens(tokenizer), tokenizer.eos_token_id
    prompts = encode(tokenizer, [row.prompt for row in rows])
    wholes = encode(tokenizer, [row.prompt + row.completion for row in rows])
    for row, prompt, whole in zip(rows, prompts, wholes, strict=True):
        # Alone, a completion may gain a leading space; joined, it may merge with the prompt's last token.
        # In use the prompt is tokenized by itself, so that is what must be kept.
        completion = whole[len(prompt) :] if whole[: len(prompt)] == prompt else encode(tokenizer, [row.completion])[0]
        if (prompt or completion)[:1] != opening:
            prompt = opening + prompt
        if completion[-1:] != [eos]:
            completion = [*completion, eos]
        yield Tokenized(prompt + completion, [False] * len(prompt) + [True] * len(completion))


class FineTuning:
    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        self.formats: list[str] = []
        self._limit = LengthLimit(model.sequence_length, spec.data.overlong)
        self._tokenizer = model.require_eos()
        self._vocabulary = model.text_config.vocab_size

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> RowCounts:
        counts, seen = RowCounts(), set[str]()
        write_store(folder, ([each] for each in self._tokenized(self._contents(entry, source, counts, seen), counts)))
        (folder / "formats").write_text(" ".join(sorted(seen)))
        return counts

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        self.formats += (folder / "formats").read_text().split()
        return StoredExamples(folder)

    def _contents(
        self, entry: DataSource, source: Source, counts: RowCounts, seen: set[str]
    ) -> Iterator[tuple[Row, Completion | Conversation]]:
        row_format = entry.format
        for row in source.rows(shapes_of(row_format)):
            row_format = row_format or tell_format(row)
            if content := read_row(row, row_format):
                seen.add("chat" if isinstance(content, Conversation) else row_format)
                if isinstance(content, Completion):
                    texts = (content.prompt, content.completion)
                    content = Completion(*(clipped(self._tokenizer, row, text, self._limit.length) for text in texts))
                yield row, content
            else:
                counts.dropped += 1

    def _tokenized(
        self, contents: Iterator[tuple[Row, Completion | Conversation]], counts: RowCounts
    ) -> Iterator[Tokenized]:
        for chunk in in_chunks(contents, lambda item: item[1].length):
            plain = tokenize_completions(self._tokenizer, [each for _, each in chunk if isinstance(each, Completion)])
            chats = tokenize_conversations(
                self._tokenizer, [(row, each) for row, each in chunk if isinstance(each, Conversation)]
            )
            for row, content in chunk:
                tokenized = next(plain if isinstance(content, Completion) else chats)
                check_vocabulary(row, tokenized.tokens, self._vocabulary)
                yield from self._limit.apply(row, tokenized, counts)
