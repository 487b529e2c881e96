"""Whether a column of labels holds classes, sets of classes, or numbers. Where it could be either, it is refused."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from trainmaster.api.base import Record
from trainmaster.api.inputs import ProblemType
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.rows import DeclaredLabel, Row
from trainmaster_trainer.tasks.labels import MAX_LABELS, as_number, is_fraction, read_label

_SEPARATOR = re.compile(r"[,;|]")
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
# As JSON, Python and NumPy print a list. Brackets around bare words may be part of a class's name.
_ITEM = rf"{_QUOTED}|[-+0-9.e]++|[Tt]rue|[Ff]alse"
_LIST = re.compile(rf"\s*\[\s*+(?:(?:{_ITEM})[\s,]*+)*+\]\s*")
_MARKS = {"0": 0, "1": 1, "false": 0, "true": 1}
_MANY = 20


def _items(row: Row, text: str) -> list[str]:
    def plain(item: str) -> str:
        if item[0] == '"':
            return row.structured(item, "label")
        return re.sub(r"\\(['\\])", r"\1", item[1:-1]) if item[0] == "'" else item.lower().removesuffix(".")

    return list(map(plain, re.findall(_ITEM, text)))


def read_labels(row: Row, stated: Sequence[str], problem: ProblemType | None) -> str | list[str]:
    """An empty text if the row has none. An empty list says that no class applies."""
    value = row.value(column := "labels" if row.has("labels") and not row.has("label") else "label")
    is_cell = isinstance(value, str) and not isinstance(value, DeclaredLabel) and value.strip() not in stated
    if is_cell and _LIST.fullmatch(value) and problem != "singleLabel":
        value = _items(row, value)
    elif is_cell and problem == "multiLabel" and read_label(row, value[:256], stated):
        value = _SEPARATOR.split(value.strip().removeprefix("[").removesuffix("]"))
    if isinstance(value, list) and problem in ("singleLabel", "regression"):
        if len(value) > 1:
            raise row.error(f"it has {len(value)} labels, and data.problemType is {problem}. Set it to multiLabel.")
        value = value[0] if value else None
    if not isinstance(value, list):
        return read_label(row, row.as_text(value, column), stated)
    if len(value) > MAX_LABELS:
        raise row.error(f"it has over {MAX_LABELS:,} labels. Is that the right column?")
    return list(filter(None, (read_label(row, row.as_text(each, column), stated) for each in value)))


def mark_of(label: str) -> int | None:
    return _MARKS.get(label.casefold())


class Seen(Record):
    """What the labels of some rows are like."""

    rows: int = 0
    lengths: dict[str, str] = {}  # of the lists, each with the first row that has it; "" stands for no list
    declared: list[str] = []  # the classes that a file names

    def add(self, other: "Seen") -> None:
        self.rows, self.lengths = self.rows + other.rows, other.lengths | self.lengths
        self.declared = list(dict.fromkeys([*self.declared, *other.declared]))

    def marks(self, labels: Iterable[str]) -> int:
        """If each row has a 0 or a 1 for each class, how many those are."""
        (length, *others) = self.lengths
        return (
            int(length)
            if length and not others and int(length) > 1 and all(mark_of(each) is not None for each in labels)
            else 0
        )


def _ambiguous(origin: str, problem: str, one: str, other: str) -> Failure:
    return Failure(Reason.BAD_DATA, f"{origin}: {problem}. Set data.problemType: {one}, or {other}.")


def _check_separators(origins: dict[str, str]) -> None:
    parts = {label: {each.strip(" []") for each in _SEPARATOR.split(label)} for label in origins}
    uses = Counter(part for own in parts.values() for part in own)
    for label in (label for label, own in parts.items() if len(own) > 1 and all(uses[part] > 1 for part in own)):
        problem = f"label {label} may be one class, or a list of several"
        raise _ambiguous(origins[label], problem, "multiLabel for lists", "singleLabel for classes")


def tell_problem(origins: dict[str, str], seen: Seen, has_classes: bool, stored: ProblemType | None) -> ProblemType:
    """`origins`: a row for each label. `has_classes`: the spec or a file lists them. `stored`: the model's own."""
    if lengths := seen.lengths.keys() - {""}:
        if lengths == {"1"} and stored != "multiLabel":
            problem = "the labels are lists, but each has just one"
            raise _ambiguous(seen.lengths["1"], problem, "singleLabel if that always holds", "multiLabel")
        return "multiLabel"
    if has_classes:
        return "singleLabel"
    numbers = [as_number(label) for label in origins]
    is_varied = len(origins) > min(seen.rows / 2, 1000)
    for label in (label for label in origins if is_fraction(label)) if None not in numbers else ():
        if "," in label:  # as in the list 1,2
            _check_separators(origins)
        if stored == "regression" or (is_varied and len(origins) > 3):
            return "regression"
        problem = f"label {label} is no whole number, but there are only {len(origins)} different ones"
        raise _ambiguous(origins[label], problem, "regression for scores", "singleLabel for classes")
    if None not in numbers:
        is_numbering = set(numbers) in ({*range(len(numbers))}, {*range(1, len(numbers) + 1)})
        if stored == "regression" or (is_varied and len(origins) > _MANY and not is_numbering):
            problem = "the labels are whole numbers, which may be amounts or classes"
            raise _ambiguous(next(iter(origins.values())), problem, "regression for amounts", "singleLabel for classes")
    _check_separators(origins)
    return "multiLabel" if stored == "multiLabel" else "singleLabel"
