"""Classification: each row gives a text, or a pair of texts, and a class, a list of classes or a number."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.inputs import DataSource, ProblemType
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.columns import check_unread
from trainmaster_trainer.data.examples import Dataset, Group, GroupSize
from trainmaster_trainer.data.overlong import TOO_LONG, LengthLimit
from trainmaster_trainer.data.rows import DeclaredLabel, Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import Tokenized, write_store
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.data.tokenizing import check_vocabulary, clipped
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.heads import ScoredTexts, check_head, has_stored_head, with_head
from trainmaster_trainer.tasks.labels import (
    MAX_LABELS,
    Classes,
    as_number,
    choose_classes,
    classes_as_before,
    read_label_as_before,
)
from trainmaster_trainer.tasks.problem_types import Seen, mark_of, read_labels, tell_problem

_TOO_MANY = f"there are over {MAX_LABELS:,} different labels. Is that the right column?"


def texts_of(row: Row) -> list[str]:
    pair = row.as_text(row.get("text_pair") or row.get("textPair"), "textPair")
    return [row.text("text"), *([pair] if pair.strip() else [])]


class LabelledTexts(ScoredTexts):
    """In the store, a label is its number within this source, and each row's record has its labels as text."""

    def __init__(self, folder: Path, model: ModelDescription, is_earlier_run: bool) -> None:
        super().__init__(folder, model)
        self.origins: dict[str, str] = json.loads((folder / "names").read_text())  # for each label, its first row
        self.seen = Seen() if is_earlier_run else Seen.model_validate_json((folder / "seen").read_text())
        self.classes: list[int] = []  # for each label, where a row has one class
        self.values_of: Callable[[Json], np.ndarray] | None = None  # from a row's record, where it has not

    def _class(self, label: int | None) -> int:
        return self.classes[label or 0] if self.classes else 0

    def size(self, index: int, epoch: int) -> GroupSize:
        return tuple(each._replace(label=self._class(each.label)) for each in super().size(index, epoch))

    def group(self, index: int, epoch: int) -> Group:
        (each,) = super().group(index, epoch)
        return (
            replace(
                each, label=self._class(each.label), values=self.values_of(each.row or {}) if self.values_of else None
            ),
        )


def _bad_label(dataset: LabelledTexts, label: str, problem: str) -> Failure:
    return Failure(Reason.BAD_DATA, f"{dataset.origins[label]}: label {label} {problem}.")


def _as_list(label: str | list[str]) -> list[str]:
    return label if isinstance(label, list) else [label]


def _marked(classes: Classes, row: Json) -> np.ndarray:
    marks = np.zeros(len(classes.names), np.float32)
    marks[[classes.number_of(label) or 0 for label in _as_list(row["label"])]] = 1
    return marks


class Classification(Task):
    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        self.formats = ["labelled"]
        self._model, self._limit = model, LengthLimit.of(spec, model)
        self._stated, self._problem, self._trains = spec.data.labels or [], spec.data.problem_type, spec.kind.trains
        check_head(model)
        self._tokenizer = model.tokenizer

    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return source.rows([("text", "label"), ("text", "labels")])

    def _label(self, row: Row, seen: Seen) -> str | list[str]:
        if self.is_earlier_run:
            return read_label_as_before(row)
        value = row.get("label") if row.has("label") else row.get("labels")
        for each in value[:1] if isinstance(value, list) else [value]:
            if isinstance(each, DeclaredLabel) and each.names != tuple(seen.declared):
                seen.add(Seen(declared=list(each.names)))
        return read_labels(row, self._stated, self._problem)

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        tally, origins, numbers, seen = Tally(), dict[str, str](), dict[str, int](), Seen()

        def groups() -> Iterator[list[Tokenized]]:
            for row in tally.watch(self.rows(entry, source)):
                if (label := self._label(row, seen)) == "":
                    tally.drop(row, "the label is empty")
                elif encoded := self._encode(row, tally):
                    if not self.is_earlier_run:
                        check_unread(row, entry.ignore_columns, "classify", has_an_answer=False)
                    for each in _as_list(label):
                        origins.setdefault(each, row.origin)
                        numbers.setdefault(each, len(numbers))
                    seen.lengths.setdefault(str(len(label)) if isinstance(label, list) else "", row.origin)
                    tokens, tally.kept = encoded["input_ids"], tally.kept + 1
                    check_vocabulary(row, tokens, self._model.text_config.vocab_size)
                    types, number = (
                        encoded.get("token_type_ids", [0] * len(tokens)),
                        numbers[label] if isinstance(label, str) else None,
                    )
                    yield [Tokenized(tokens, types, number, row={"origin": row.origin, "label": label})]

        write_store(folder, groups())
        seen.rows = tally.kept
        (folder / "names").write_text(json.dumps(origins))
        (folder / "seen").write_text(seen.model_dump_json())
        return tally

    def join(self, parts: Iterable[dict[str, bytes]], folder: Path) -> None:
        """Of numbers, only one more than there may be classes is listed."""
        origins, numbers, seen = dict[str, str](), dict[str, int](), Seen()

        def renumbered() -> Iterator[dict[str, bytes]]:
            for part in parts:
                seen.add(Seen.model_validate_json(part["seen"]))
                for label, origin in (own := json.loads(part["names"])).items():
                    if label not in numbers and len(numbers) >= MAX_LABELS and as_number(label) is None:
                        problem = f"label {label} is no number." if len(numbers) > MAX_LABELS else _TOO_MANY
                        raise Failure(Reason.BAD_DATA, f"{origin}: {problem}")
                    if label not in numbers and len(numbers) <= MAX_LABELS:
                        origins[label], numbers[label] = origin, len(numbers)
                table = np.array([*(numbers.get(label, 0) for label in own), -1], np.int32)
                yield part | {"labels": table[np.frombuffer(part["labels"], np.int32)].tobytes()}

        super().join(renumbered(), folder)
        (folder / "seen").write_text(seen.model_dump_json())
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
        return LabelledTexts(folder, self._model, self.is_earlier_run)

    def model_for(self, model: ModelDescription, train: list[Any], held_out: list[Any]) -> ModelDescription:
        origins, seen, every = (
            {label: row for each in train for label, row in each.origins.items()},
            Seen(),
            train + held_out,
        )
        for each in train:
            seen.add(each.seen)
        stored = [str(model.config.id2label[number]) for number in range(model.config.num_labels)] * has_stored_head(
            model
        )
        if self.is_earlier_run:
            return self._with_classes(model, classes_as_before(origins, stored), "singleLabel", stored, every)
        declared, theirs = self._stated or seen.declared, model.problem_type if stored else None
        has_classes = bool(declared) or (len(stored) > 1 and origins.keys() <= set(stored) and theirs != "multiLabel")
        problem = self._problem or tell_problem(
            origins, seen, has_classes, "regression" if len(stored) == 1 else theirs
        )
        if problem != "multiLabel":
            for origin in (origin for each in every for length, origin in each.seen.lengths.items() if length):
                raise Failure(
                    Reason.BAD_DATA, f"{origin}: its label is a list, and the training rows' are not. Mend it."
                )
        if problem == "regression":
            for dataset in every:
                dataset.values_of = lambda row: np.array([as_number(row["label"])])
                for label in (label for label in dataset.origins if as_number(label) is None):
                    raise _bad_label(dataset, label, "is no number. Write it as in 1234.5")
            return self._with_head(
                model, Classes(stored if len(stored) == 1 else ["LABEL_0"], len(stored) == 1), problem, stored
            )
        for dataset in (each for each in every if len(each.origins) > MAX_LABELS):
            raise Failure(Reason.BAD_DATA, f"{list(dataset.origins.values())[-1]}: {_TOO_MANY}")
        if count := seen.marks(origins):
            return self._with_marks(model, count, stored, every)
        classes = choose_classes(origins, declared, stored, are_classes=bool(self._problem))
        return self._with_classes(model, classes, problem, stored, every)

    def _with_marks(
        self, model: ModelDescription, count: int, stored: list[str], every: list[LabelledTexts]
    ) -> ModelDescription:
        """For rows with a 0 or a 1 for each class."""
        names = self._stated or (stored if len(stored) == count else list(map(str, range(count))))
        for dataset in every:
            dataset.values_of = lambda row: np.array(list(map(mark_of, row["label"])), np.float32)
            for origin in dataset.seen.lengths.values() if dataset.seen.marks(dataset.origins) != len(names) else ():
                raise Failure(
                    Reason.BAD_DATA, f"{origin}: its label must have a 0 or a 1 for each of the {len(names)} classes."
                )
        return self._with_head(model, Classes(names, names == stored), "multiLabel", stored)

    def _with_classes(
        self,
        model: ModelDescription,
        classes: Classes,
        problem: ProblemType,
        stored: list[str],
        every: list[LabelledTexts],
    ) -> ModelDescription:
        model = self._with_head(model, classes, problem, stored)
        for dataset in every:
            for label in (label for label in dataset.origins if classes.number_of(label) is None):
                known, place = (
                    ", ".join(classes.names)[:400],
                    "data.labels" if self._stated or classes.numbered else "them",
                )
                raise _bad_label(
                    dataset,
                    label,
                    f"is not in the training data, whose labels are: {known}. Mend it, or add it to {place}",
                )
            if problem == "multiLabel":
                dataset.values_of = partial(_marked, classes)
            else:
                dataset.classes = [classes.number_of(label) or 0 for label in dataset.origins]
        return model

    def _with_head(
        self, model: ModelDescription, classes: Classes, problem: ProblemType, stored: list[str]
    ) -> ModelDescription:
        if not (self._trains or classes.keeps_head):
            known = (
                f"the model's labels are {', '.join(stored)[:400]}" if stored else "the model has no head for labels"
            )
            own = "numbers" if problem == "regression" else ", ".join(classes.names)[:400]
            raise Failure(
                Reason.BAD_DATA,
                f"spec.data.validation: its labels are {own}, and {known}. Score a classifier on its own labels.",
            )
        if model.has_adapters_head and not classes.keeps_head:
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.lora.from: its head is for the labels {', '.join(stored)[:400]}, and the rows have others. "
                "Leave it out, or merge it into its model and train that.",
            )
        return with_head(model, classes.names, problem, model.has_adapters_head or not classes.keeps_head)
