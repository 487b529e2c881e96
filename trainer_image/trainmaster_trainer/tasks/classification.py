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
from trainmaster_trainer.data.columns import check_unread
from trainmaster_trainer.data.examples import IGNORED, Dataset, Example, Group, GroupSize, Size
from trainmaster_trainer.data.overlong import TOO_LONG, LengthLimit
from trainmaster_trainer.data.rows import DeclaredLabel, Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import StoredExamples, Tokenized, write_store
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.data.tokenizing import check_vocabulary, clipped
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.labels import (
    MAX_LABELS,
    choose_classes,
    classes_as_before,
    read_label,
    read_label_as_before,
)

_TOO_MANY = f"there are over {MAX_LABELS:,} different labels. Is that the right column?"


def texts_of(row: Row) -> list[str]:
    pair = row.as_text(row.get("text_pair") or row.get("textPair"), "textPair")
    return [row.text("text"), *([pair] if pair.strip() else [])]


@dataclass
class LabelledTexts:
    """In the store, a label is its number within this source, and the marks are the token types."""

    store: StoredExamples
    origins: dict[str, str]  # for each label, the first row that has it
    declared: list[str]  # the classes that its file names
    padding: int | None  # of a causal model, which is read at the last token that is not this one
    classes: list[int] = field(default_factory=list)  # for each label

    def __len__(self) -> int:
        return len(self.store)

    def row_keys(self) -> np.ndarray:
        return self.store.row_keys()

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
        self._model, self._limit = model, LengthLimit.of(spec, model)
        self._stated, self._trains = spec.data.labels or [], spec.kind.trains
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
        tally, origins, numbers, declared = Tally(), dict[str, str](), dict[str, int](), set[tuple[str, ...]]()

        def groups() -> Iterator[list[Tokenized]]:
            for row in tally.watch(self.rows(entry, source)):
                if isinstance(value := row.get("label"), DeclaredLabel):
                    declared.add(value.names)
                if not (label := read_label_as_before(row) if self.is_earlier_run else read_label(row, self._stated)):
                    tally.drop(row, "the label is empty")
                elif encoded := self._encode(row, tally):
                    if not self.is_earlier_run:
                        check_unread(row, entry.ignore_columns, "classify", has_an_answer=False)
                    origins.setdefault(label, row.origin)
                    if len(origins) > MAX_LABELS:
                        raise row.error(_TOO_MANY)
                    tokens, tally.kept = encoded["input_ids"], tally.kept + 1
                    check_vocabulary(row, tokens, self._model.text_config.vocab_size)
                    types = encoded.get("token_type_ids", [0] * len(tokens))
                    yield [Tokenized(tokens, types, numbers.setdefault(label, len(numbers)))]

        write_store(folder, groups())
        (folder / "names").write_text(json.dumps(origins))
        (folder / "declared").write_text(json.dumps([name for names in sorted(declared) for name in names]))
        return tally

    def join(self, parts: Iterable[dict[str, bytes]], folder: Path) -> None:
        origins, numbers, declared = dict[str, str](), dict[str, int](), dict[str, None]()

        def renumbered() -> Iterator[dict[str, bytes]]:
            for part in parts:
                declared.update(dict.fromkeys(json.loads(part["declared"])))
                for label, origin in (own := json.loads(part["names"])).items():
                    origins.setdefault(label, origin)
                    if numbers.setdefault(label, len(numbers)) == MAX_LABELS:
                        raise Failure(Reason.BAD_DATA, f"{origin}: {_TOO_MANY}")
                table = np.array([numbers[label] for label in own], np.int32)
                yield part | {"labels": table[np.frombuffer(part["labels"], np.int32)].tobytes()}

        super().join(renumbered(), folder)
        (folder / "declared").write_text(json.dumps(list(declared)))
        (folder / "names").write_text(json.dumps(origins))

    def _encode(self, row: Row, tally: Tally) -> Any:
        texts = [clipped(self._tokenizer, row, text, self._limit.reach) for text in texts_of(row)]
        encoded = self._tokenizer(*texts, verbose=False)
        self._limit.refuse_if_asked(row, length := len(encoded["input_ids"]))
        if not (length and "".join(texts).strip()):
            return tally.drop(row, "the text is empty")
        tally.count_length(length, length, max(0, length - self._limit.length))  # all of a text bears on its label
        if length <= self._limit.length:
            return encoded
        if self._limit.policy == "drop":
            return tally.drop(row, TOO_LONG)
        tally.truncated += 1
        return self._tokenizer(*texts, truncation=True, max_length=self._limit.length)

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        padding = None if self._model.is_encoder else self._tokenizer.pad_token_id
        declared = [] if self.is_earlier_run else json.loads((folder / "declared").read_text())
        return LabelledTexts(StoredExamples(folder), json.loads((folder / "names").read_text()), declared, padding)

    def model_for(self, model: ModelDescription, train: list[Any], held_out: list[Any]) -> ModelDescription:
        config, origins = model.config, {label: row for each in train for label, row in each.origins.items()}
        has_head = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        stored = [str(config.id2label[number]) for number in range(config.num_labels)]
        stored *= has_head or model.has_adapters_head
        declared = self._stated or list(dict.fromkeys(name for each in train for name in each.declared))
        classes = (
            classes_as_before(origins, stored) if self.is_earlier_run else choose_classes(origins, declared, stored)
        )
        if not (self._trains or classes.keeps_head):
            known = (
                f"the model's labels are {', '.join(stored)[:400]}" if stored else "the model has no head for labels"
            )
            raise Failure(
                Reason.BAD_DATA,
                f"spec.data.validation: its labels are {', '.join(origins)[:400]}, and {known}. Score a classifier on "
                "its own labels.",
            )
        if model.has_adapters_head and not classes.keeps_head:
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.lora.from: its head is for the labels {', '.join(stored)[:400]}, and the rows have others. "
                "Leave it out, or merge it into its model and train that.",
            )
        for dataset in (*train, *held_out):
            dataset.classes = list(map(classes.number_of, dataset.origins))
            for label in (label for label in dataset.origins if classes.number_of(label) is None):
                raise Failure(
                    Reason.BAD_DATA,
                    f"{dataset.origins[label]}: label {label} is not in the training data, whose labels are: "
                    f"{', '.join(classes.names)[:400]}. Mend it, or add it to {'data.labels' if declared else 'them'}.",
                )
        return self.with_classes(model, classes.names, model.has_adapters_head or not classes.keeps_head)

    def with_classes(self, model: ModelDescription, names: list[str], has_new_head: bool) -> ModelDescription:
        config = copy.deepcopy(model.config)
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = "single_label_classification"
        if not model.is_encoder:
            config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        return replace(model, config=config, has_new_head=has_new_head)
