"""Classification: each row gives a text, or a pair of texts, and a label."""

import copy
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.examples import IGNORED, Dataset, Example, Group, GroupSize, Size
from trainmaster_trainer.data.overlong import TOO_LONG, LengthLimit
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import StoredExamples, Tokenized, write_store
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.data.tokenizing import check_vocabulary, clipped
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.labels import MAX_LABELS, choose_classes, read_label

_TOO_MANY = f"there are over {MAX_LABELS:,} different labels. Is that the right column?"


def texts_of(row: Row) -> list[str]:
    pair = row.as_text(row.get("text_pair") or row.get("textPair"), "textPair")
    return [row.text("text"), *([pair] if pair.strip() else [])]


@dataclass
class LabelledTexts:
    """In the store, a label is its number within this source, and the marks are the token types."""

    store: StoredExamples
    origins: dict[str, str]  # for each label, the first row that has it
    padding: int | None  # of a causal model, which is read at the last token that is not this one
    classes: list[int] = field(default_factory=list)  # for each label

    def __len__(self) -> int:
        return len(self.store)

    def size(self, index: int, epoch: int) -> GroupSize:
        return tuple(Size(len(tokens), 0, self.classes[label or 0]) for tokens, _, label in self.store.sequences(index))

    def group(self, index: int, epoch: int) -> Group:
        ((tokens, types, label),) = self.store.sequences(index)
        place = 0 if self.padding is None else int(np.flatnonzero(tokens != self.padding).max(initial=0))
        targets = np.full(len(tokens), IGNORED)
        return (Example(tokens.astype(np.int64), targets, types.astype(np.int64), self.classes[label or 0], place),)


class Classification(Task):
    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        self.formats = ["labelled"]
        self._model, self._limit = model, LengthLimit(model.sequence_length, spec.data.overlong)
        self._tokenizer = model.require_tokenizer()
        if self._tokenizer.pad_token is None:  # whoever uses the result in batches needs one
            self._tokenizer.pad_token = model.require_eos().eos_token
        if not hasattr(model.skeleton(), model.family.class_head[-1]):
            raise Failure(
                Reason.UNSUPPORTED_MODEL, "spec.model.source: its classifier has no plain linear head. Use another."
            )

    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return source.rows([("text", "label")])

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        tally, origins, numbers = Tally(), dict[str, str](), dict[str, int]()

        def groups() -> Iterator[list[Tokenized]]:
            for row in tally.watch(self.rows(entry, source)):
                if not (label := read_label(row)):
                    tally.drop(row, "the label is empty")
                elif encoded := self._encode(row, tally):
                    origins.setdefault(label, row.origin)
                    if len(origins) > MAX_LABELS:
                        raise row.error(_TOO_MANY)
                    tokens, tally.kept = encoded["input_ids"], tally.kept + 1
                    check_vocabulary(row, tokens, self._model.text_config.vocab_size)
                    types = encoded.get("token_type_ids", [0] * len(tokens))
                    yield [Tokenized(tokens, types, numbers.setdefault(label, len(numbers)))]

        write_store(folder, groups())
        (folder / "names").write_text(json.dumps(origins))
        return tally

    def join(self, parts: Iterable[dict[str, bytes]], folder: Path) -> None:
        origins, numbers = dict[str, str](), dict[str, int]()

        def renumbered() -> Iterator[dict[str, bytes]]:
            for part in parts:
                for label, origin in (own := json.loads(part["names"])).items():
                    origins.setdefault(label, origin)
                    if numbers.setdefault(label, len(numbers)) == MAX_LABELS:
                        raise Failure(Reason.BAD_DATA, f"{origin}: {_TOO_MANY}")
                table = np.array([numbers[label] for label in own], np.int32)
                yield part | {"labels": table[np.frombuffer(part["labels"], np.int32)].tobytes()}

        super().join(renumbered(), folder)
        (folder / "names").write_text(json.dumps(origins))

    def _encode(self, row: Row, tally: Tally) -> Any:
        texts = [clipped(self._tokenizer, row, text, self._limit.length) for text in texts_of(row)]
        encoded = self._tokenizer(*texts, verbose=False)
        self._limit.refuse_if_asked(row, length := len(encoded["input_ids"]))
        if not (length and "".join(texts).strip()):
            return tally.drop(row, "the text is empty")
        if length <= self._limit.length:
            return encoded
        if self._limit.policy == "drop":
            return tally.drop(row, TOO_LONG)
        tally.truncated += 1
        return self._tokenizer(*texts, truncation=True, max_length=self._limit.length)

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        padding = None if self._model.is_encoder else self._tokenizer.pad_token_id
        return LabelledTexts(StoredExamples(folder), json.loads((folder / "names").read_text()), padding)

    def model_for(self, model: ModelDescription, train: list[Any], held_out: list[Any]) -> ModelDescription:
        labels, keeps_head = choose_classes(
            {label: row for each in train for label, row in each.origins.items()}, model.config
        )
        numbers = {label: number for number, label in enumerate(labels)}
        for dataset in (*train, *held_out):
            for label in (label for label in dataset.origins if label not in numbers):
                raise Failure(
                    Reason.BAD_DATA,
                    f"{dataset.origins[label]}: label {label} is not in the training data, whose labels are: "
                    f"{', '.join(labels)[:400]}. Mend it, or add training rows that have it.",
                )
            dataset.classes = [numbers[label] for label in dataset.origins]
        config = copy.deepcopy(model.config)
        config.id2label, config.label2id = dict(enumerate(labels)), numbers
        config.problem_type = "single_label_classification"
        if not model.is_encoder:
            config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        return replace(model, config=config, has_new_head=not keeps_head)
