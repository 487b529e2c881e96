"""Pre-training: documents end to end, cut into sequences of one length."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.examples import Dataset, Example, Group, GroupSize, Size, Tokens
from trainmaster_trainer.data.files.plain_text import read_pieces
from trainmaster_trainer.data.indexed import IndexedTokens, sequences_in, write_indexed
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source, TokenSource
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.data.tokenizing import check_vocabulary, encode, in_chunks, opening_tokens, without_space_after
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.runtime.seeds import random_state
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.masking import MaskedSequences, WordPieces

_MOCK_SEQUENCES = 1 << 20
_SPOT_CHECKS = 16
_LONGEST_PIECE = 1 << 20


def _pieces(row: Row) -> Iterator[tuple[Row, str]]:
    """Tokenized whole, a long document would take gigabytes."""
    if len(text := row.text("text")) <= _LONGEST_PIECE:
        yield row, text
        return
    for piece, continued in read_pieces(io.StringIO(text)):
        yield replace(row, continued=continued), piece
        row = replace(row, continues=True)


def tokenize_documents(
    tokenizer: Any, rows: Iterable[Row], vocabulary: int, tally: Tally
) -> Iterator[tuple[list[int], bool]]:
    """Sequences, each with whether it ends a document. A document has BOS and EOS if the model uses them."""
    opening = opening_tokens(tokenizer)
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces, endings = (
        (piece for row in tally.watch(rows) for piece in _pieces(row)),
        (tokenizer.eos_token,) * len(closing),
    )
    texts = ((row, text if row.continued else without_space_after(endings, text)) for row, text in pieces)
    for chunk in in_chunks(texts, lambda item: len(item[1])):
        for (row, text), tokens in zip(chunk, encode(tokenizer, [text for _, text in chunk]), strict=True):
            if not (row.continues or row.continued) and not text.strip():
                tally.drop(row, "the text is empty")
                continue
            tokens = (
                ([] if row.continues else opening)
                + tokens
                + ([] if row.continued or tokens[-1:] == closing else closing)
            )
            check_vocabulary(row, tokens, vocabulary)
            tally.kept += not row.continued
            yield tokens, not row.continued


@dataclass(frozen=True)
class CausalSequences:
    tokens: Tokens
    length: int

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.length

    def size(self, index: int, epoch: int) -> GroupSize:
        return (Size(self.length, self.length),)

    def group(self, index: int, epoch: int) -> Group:
        tokens = self.tokens.read(index * self.length, self.length + 1)
        return (Example(tokens[:-1], tokens[1:]),)


@dataclass(frozen=True)
class MockTokens:
    length: int
    vocabulary: int

    def __len__(self) -> int:
        return self.length

    def read(self, start: int, count: int) -> np.ndarray:
        return random_state("mock", start).randint(self.vocabulary, size=count, dtype=np.int64)


class Pretraining(Task):
    reads_token_files = True

    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        self.formats = ["text"]
        self._spec = spec
        self._model = model
        self._vocabulary = model.text_config.vocab_size
        self._pieces = WordPieces.of(model.tokenizer, self._vocabulary, spec.data.mock) if model.is_encoder else None

    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        if entry.format not in (None, "text", "tokens"):
            raise Failure(
                Reason.INVALID_SPEC, f"spec.data.format: pre-training reads text or tokens, not {entry.format}."
            )
        return source.rows([("text",)], whole_texts=True)

    def join(self, parts: Iterable[dict[str, bytes]], folder: Path) -> None:
        sequences = (each for part in parts for each in sequences_in(part["text.bin"], part["text.idx"]))
        write_indexed(folder / "text", sequences, self._vocabulary)

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        if isinstance(source, TokenSource):
            tokens = self._tokens(entry, source, folder)
            # A wrong tokenizer shows at once. Every sequence is checked again when it is read.
            count = min(len(tokens), 1 << 16)
            for start in np.linspace(0, len(tokens) - count, _SPOT_CHECKS if count else 0, dtype=np.int64):
                tokens.read(int(start), count)
            return Tally(kept=tokens.documents)
        tally = Tally()
        documents = tokenize_documents(
            self._model.require_tokenizer(), self.rows(entry, source), self._vocabulary, tally
        )
        write_indexed(folder / "text", documents, self._vocabulary)
        return tally

    def _tokens(self, entry: DataSource, source: Source, folder: Path) -> IndexedTokens:
        if isinstance(source, TokenSource):
            return IndexedTokens(source.tokens.fetch(), source.index.fetch(), source.name, self._vocabulary)
        return IndexedTokens(
            folder / "text.bin", folder / "text.idx", f"The cache of {entry.source}: text", self._vocabulary
        )

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        tokens = self._tokens(entry, source, folder)
        if not len(sequences := self._sequences(tokens)):
            raise Failure(
                Reason.BAD_DATA,
                f"{entry.source} has {len(tokens)} tokens, too few for one sequence. Lower training.sequenceLength.",
            )
        return sequences

    def mock(self) -> Dataset:
        return self._sequences(MockTokens(_MOCK_SEQUENCES * self._model.sequence_length, self._vocabulary))

    def _sequences(self, tokens: Tokens) -> Dataset:
        length = self._model.sequence_length
        if self._pieces:
            return MaskedSequences(
                tokens, length, self._pieces, self._spec.training.seed, self._model.family.has_sentence_head
            )
        return CausalSequences(tokens, length)
