"""Tokenized rows in memory-mapped files, written once and shared by all ranks and attempts."""

import itertools
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from trainmaster.api.base import Json
from trainmaster_trainer.data.examples import REJECTED, Example, Group, GroupSize, Size
from trainmaster_trainer.models.images.library import ImageWriter, runs_of

# `ends` has the end of each sequence among the tokens, and `groups` the end of each group among the sequences.
FILES = {"tokens": np.uint32, "trained": np.bool_, "ends": np.int64, "labels": np.int32, "groups": np.int64}
_NO_LABEL = -1
# An image's key does not fit `tokens`. This file has each stretch of one: its start among the tokens, its end, the key.
_IMAGE_RUNS = "image_runs"


@dataclass(frozen=True)
class Tokenized:
    tokens: list[int]
    trained: list[bool]
    label: int | None = None
    answers: tuple[str, ...] = ()
    row: Json | None = None  # all groups of a store have one, or none

    @property
    def length(self) -> int:
        return len(self.tokens)


def write_store(folder: Path, groups: Iterable[Sequence[Tokenized]]) -> None:
    """For a block of rows: it holds them all in memory."""
    columns: dict[str, list[int]] = {"tokens": [], "trained": [], "ends": [0], "labels": [], "groups": [0]}
    answers: dict[int, tuple[str, ...]] = {}
    rows = []
    for number, group in enumerate(groups):
        if group[-1].row is not None:
            rows.append(json.dumps(group[-1].row, default=str) + "\n")
        if group[-1].answers:
            answers[number] = group[-1].answers
        for each in group:
            columns["tokens"] += each.tokens
            columns["trained"] += each.trained
            columns["ends"].append(len(columns["tokens"]))
            columns["labels"].append(_NO_LABEL if each.label is None else each.label)
        columns["groups"].append(len(columns["labels"]))
    tokens = np.array(columns.pop("tokens"), np.int64)
    if tokens.min(initial=0) < 0:
        runs = [(start, end, tokens[start]) for start, end in runs_of(tokens)]
        (folder / _IMAGE_RUNS).write_bytes(np.array(runs, np.int64).tobytes())
    (folder / "tokens").write_bytes(tokens.clip(0).astype(FILES["tokens"]).tobytes())
    for name, values in columns.items():
        (folder / name).write_bytes(np.array(values, FILES[name]).tobytes())
    if answers:
        (folder / "answers").write_text(json.dumps(answers))
    if rows:
        (folder / "rows").write_text("".join(rows))


def join_stores(folder: Path, parts: Iterable[dict[str, bytes]]) -> None:
    """Writes what `write_store` would have, had it been given the groups of all the parts."""
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        last, groups, answers = {"ends": 0, "groups": 0}, 0, dict[int, list[str]]()
        for name in last:
            files[name].write(np.zeros(1, FILES[name]).tobytes())
        images = ImageWriter(folder)
        for part in parts:
            images.add_all(part)
            if _IMAGE_RUNS in part:
                runs = np.frombuffer(part[_IMAGE_RUNS], np.int64).reshape(-1, 3)
                with (folder / _IMAGE_RUNS).open("ab") as file:
                    file.write((runs + np.array([last["ends"], last["ends"], 0])).tobytes())
            answers |= {groups + int(number): each for number, each in json.loads(part.get("answers", "{}")).items()}
            if "rows" in part:
                with (folder / "rows").open("ab") as rows:
                    rows.write(part["rows"])
            groups += len(part["groups"]) // 8 - 1
            for name in FILES.keys() - last.keys():
                files[name].write(part[name])
            for name in last:
                ends: np.ndarray = np.frombuffer(part[name], FILES[name]) + last[name]
                files[name].write(ends[1:].tobytes())
                last[name] = int(ends[-1])
    if answers:
        (folder / "answers").write_text(json.dumps(answers))


class StoredExamples:
    def __init__(self, folder: Path) -> None:
        self._tokens, self._trained, self._ends, self._labels, self._groups = (
            np.asarray(np.memmap(folder / name, dtype, mode="r")) for name, dtype in FILES.items()
        )
        self._answers = json.loads((folder / "answers").read_bytes()) if (folder / "answers").exists() else {}
        runs = np.fromfile(folder / _IMAGE_RUNS, np.int64) if (folder / _IMAGE_RUNS).exists() else np.empty(0, np.int64)
        self._run_starts, self._run_ends, self._run_keys = runs.reshape(-1, 3).T.copy()
        self._rows, self._row_ends = folder / "rows", None
        if self._rows.exists():
            with self._rows.open("rb") as lines:
                self._row_ends = np.fromiter(itertools.accumulate(map(len, lines), initial=0), np.int64)

    def row(self, index: int) -> Json | None:
        if self._row_ends is None:
            return None
        with self._rows.open("rb") as lines:
            lines.seek(self._row_ends[index])
            return json.loads(lines.readline())

    def _sequence(self, number: int) -> np.ndarray:
        start, end = self._ends[number : number + 2]
        if not len(self._run_keys):
            return self._tokens[start:end]
        runs = range(np.searchsorted(self._run_ends, start, side="right"), np.searchsorted(self._run_starts, end))
        tokens = self._tokens[start:end].astype(np.int64) if runs else self._tokens[start:end]
        for run in runs:
            tokens[max(0, self._run_starts[run] - start) : self._run_ends[run] - start] = self._run_keys[run]
        return tokens

    def __len__(self) -> int:
        return len(self._groups) - 1

    def sequences(self, index: int) -> list[tuple[np.ndarray, np.ndarray, int | None]]:
        """A group's tokens, marks and labels, as they were stored."""
        found = []
        for number in range(*self._groups[index : index + 2]):
            span, label = slice(*self._ends[number : number + 2]), int(self._labels[number])
            found.append((self._sequence(number), self._trained[span], None if label == _NO_LABEL else label))
        return found

    def row_keys(self) -> np.ndarray:
        """Equal for rows with the same prompt and answer. Of a pair, the chosen answer counts."""
        keys = np.empty(len(self), np.uint64)
        for index, (first, end) in enumerate(itertools.pairwise(self._groups.tolist())):
            last = next((each for each in range(end - 1, first, -1) if self._labels[each] < REJECTED), first)
            keys[index] = xxhash.xxh3_64_intdigest(self._sequence(last).data)
        return keys

    def size(self, index: int, epoch: int) -> GroupSize:
        return tuple(
            Size(len(tokens) - 1, int(np.count_nonzero(trained[1:])), label)
            for tokens, trained, label in self.sequences(index)
        )

    def group(self, index: int, epoch: int) -> Group:
        row = self.row(index)
        answers = tuple(self._answers.get(str(index)) or (row or {}).get("right") or ())
        return tuple(replace(Example.next_token(*each), answers=answers, row=row) for each in self.sequences(index))
