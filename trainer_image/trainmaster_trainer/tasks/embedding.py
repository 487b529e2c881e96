"""Embeddings: each row gives an anchor, a text that belongs to it, and perhaps some that do not."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from trainmaster.api.inputs import DataSource
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.columns import check_unread
from trainmaster_trainer.data.examples import (
    ANCHOR,
    IGNORED,
    NEGATIVE,
    POSITIVE,
    Dataset,
    Example,
    Group,
    GroupSize,
    Size,
    text_key,
)
from trainmaster_trainer.data.overlong import TOO_LONG, LengthLimit
from trainmaster_trainer.data.rows import Row, column_key
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import StoredExamples, Tokenized, join_stores, write_store
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.data.tokenizing import check_vocabulary, clipped
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.tasks.base import Task

_MOST_NEGATIVES = 1024
# For each row, keys: of its anchor, its positive, its anchor as a document, and its anchor as it was written.
_PAIRS = "pairs"
_LISTED = re.compile(r"""\s*\[\s*(["'].*["']\s*)?\]\s*""", re.DOTALL)


def _texts(row: Row, column: str) -> list[str]:
    """In a table, a list is JSON text."""
    value = row.value(column)
    value = row.structured(value, column) if isinstance(value, str) and _LISTED.fullmatch(value) else value
    texts = (row.as_text(each, column) for each in (value if isinstance(value, list) else [value]))
    return [text for text in texts if text.strip()]


def _read(row: Row) -> list[str]:
    """The anchor, the positive and the negatives. Empty if one of the first two is."""
    anchor, positives = row.text("anchor"), _texts(row, "positive")
    if len(positives) > 1:
        raise row.error(f"it has {len(positives)} positives. Write a row for each, with the same anchor.")
    numbered = [name for name in row.values if re.fullmatch(r"negative_?[0-9]+", column_key(name))]
    negatives = [text for name in ("negative", "negatives", *numbered) if row.has(name) for text in _texts(row, name)]
    if len(negatives) > _MOST_NEGATIVES:
        raise row.error(f"it has more than {_MOST_NEGATIVES:,} negatives. Keep the hardest.")
    return [anchor, *positives, *negatives] if anchor.strip() and positives else []


class TextTokenizer:
    """As sentence-transformers gives a text to this model."""

    def __init__(self, model: ModelDescription) -> None:
        assert model.pooling
        self._tokenizer, self._pooling = model.require_tokenizer(), model.pooling
        self._skipped = {is_query: self._prompt_length(is_query) for is_query in (False, True)}

    def _prompt_length(self, is_query: bool) -> int:
        if self._pooling.includes_prompt or not (prompt := self._pooling.prompt(is_query)):
            return 0
        tokens = self._tokenizer(prompt)["input_ids"]
        return len(tokens) - (tokens[-1] in self._tokenizer.all_special_ids)

    def tokens(self, texts: list[str], is_query: bool, most: int | None = None) -> list[list[int]]:
        whole = [self._pooling.prompt(is_query) + text for text in texts]
        whole = [text.lower() for text in whole] if self._pooling.text_settings.get("do_lower_case") else whole
        return (
            self._tokenizer(whole, truncation=bool(most), max_length=most, verbose=False)["input_ids"] if texts else []
        )

    def example(self, tokens: np.ndarray, role: int) -> Example:
        first = min(self._skipped[role == ANCHOR], len(tokens) - 1)
        return Example(tokens.astype(np.int64), np.full(len(tokens), IGNORED), label=role, label_place=first)


class Triplets(StoredExamples):
    def __init__(self, folder: Path, texts: TextTokenizer) -> None:
        super().__init__(folder)
        self._texts, self._pairs = texts, np.fromfile(folder / _PAIRS, np.uint64).reshape(-1, 4)
        self._anchors, self._positives = self._pairs[np.argsort(self._pairs[:, 0], kind="stable"), :2].T.copy()

    def row_keys(self) -> np.ndarray:
        return self._pairs[:, 0] * np.uint64(3) + self._pairs[:, 1]

    def size(self, index: int, epoch: int) -> GroupSize:
        return tuple(Size(len(tokens), 0, role) for tokens, _, role in self.sequences(index))

    def group(self, index: int, epoch: int) -> Group:
        """The anchor's `values` are the keys of what is no negative of it: all its positives, and last itself."""
        anchor, *others = (self._texts.example(tokens, role or 0) for tokens, _, role in self.sequences(index))
        key, _, itself, written = self._pairs[index]
        own = self._positives[np.searchsorted(self._anchors, key) : np.searchsorted(self._anchors, key, "right")]
        return (replace(anchor, values=np.append(own, itself), row={"query": int(written)}), *others)


class EmbeddingRows(Task):
    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        assert model.pooling
        self.formats, self._model, self._texts = ["triplets"], model, TextTokenizer(model)
        self._limit, self._is_alone = (
            LengthLimit.of(spec, model),
            spec.kind.trains and spec.training.global_batch_size == 1,
        )

    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return source.rows([("anchor", "positive")])

    def _fitting(self, row: Row, texts: list[str], whole: list[list[int]], tally: Tally) -> list[list[int]] | None:
        most, is_too_long = self._limit.length, self._limit.count_whole(row, whole, tally)
        if not all(whole) or (is_too_long and self._limit.policy == "drop"):
            tally.drop(row, TOO_LONG if all(whole) else "a text has no token")
            return None
        tally.kept, tally.truncated = tally.kept + 1, tally.truncated + is_too_long
        return [
            tokens if len(tokens) <= most else self._texts.tokens([text], not place, most)[0]
            for place, (text, tokens) in enumerate(zip(texts, whole, strict=True))
        ]

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        tally, rows, groups, pairs = Tally(), [], [], []
        for row in tally.watch(self.rows(entry, source)):
            if not (texts := _read(row)):
                tally.drop(row, "the anchor or the positive is empty")
                continue
            check_unread(row, entry.ignore_columns, "embed")
            if self._is_alone and len(texts) == 2:
                raise row.error("it has no negative, and a step has no other row. Raise training.globalBatchSize.")
            rows.append((row, [clipped(self._model.tokenizer, row, text, self._limit.reach) for text in texts]))
        anchors = [texts[0] for _, texts in rows]
        documents = iter(self._texts.tokens([text for _, texts in rows for text in texts[1:]], False))
        as_documents = self._texts.tokens(anchors, False, self._limit.length)
        for (row, texts), anchor, itself in zip(rows, self._texts.tokens(anchors, True), as_documents, strict=True):
            if fitting := self._fitting(row, texts, [anchor, *(next(documents) for _ in texts[1:])], tally):
                check_vocabulary(row, [max(each) for each in fitting], self._model.text_config.vocab_size)
                roles = (ANCHOR, POSITIVE, *[NEGATIVE] * len(texts))
                groups.append(
                    [Tokenized(each, [False] * len(each), role) for each, role in zip(fitting, roles, strict=False)]
                )
                pairs.append([*map(text_key, (*fitting[:2], itself)), xxhash.xxh3_64_intdigest(texts[0].encode())])
        write_store(folder, groups)
        np.array(pairs, np.uint64).tofile(folder / _PAIRS)
        return tally

    def join(self, parts: Iterable[dict[str, bytes]], folder: Path) -> None:
        def noted() -> Iterator[dict[str, bytes]]:
            for part in parts:
                pairs.write(part[_PAIRS])
                yield part

        with (folder / _PAIRS).open("wb") as pairs:
            join_stores(folder, noted())

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        return Triplets(folder, self._texts)
