"""A classifier's labels: how they are read, and which class each one is."""

import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.rows import DeclaredLabel, Row

MAX_LABELS = 10_000
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(\.0+|,00?)?")
_FRACTION = re.compile(r"[+-]?([0-9]*[.,][0-9]+|[0-9](\.[0-9]+)?e[+-][0-9]+)")
# As spreadsheets, databases and pandas write that there is no value.
_MISSING = re.compile(r"#(N/?A|NV|VALUE!|REF!|NAME\?|DIV/0!|NULL!|NUM!)|NULL|null|-?[Nn]a[Nn]|<NA>|\\N")
_MAY_BE_MISSING = ("NA", "N/A", "n/a", "None", "?")
_UNLABELLED = ("-1", "-100")  # as `datasets` and torch mark a row without a label
_TRUTHS = dict.fromkeys(("true", "1", "yes", "t", "y"), True) | dict.fromkeys(
    ("false", "0", "-1", "no", "f", "n"), False
)
_LOOK_ALIKES = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2212\u2011", "'''\"\"--", "\u200b\u200e\u200f\xad\ufeff")


def normalized(label: str) -> str:
    """Labels that look alike are one. So are 1, 1.0 and "1", which spreadsheets and pandas turn into each other."""
    label = " ".join(unicodedata.normalize("NFC", label).translate(_LOOK_ALIKES).split())
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(label)) and not re.match(r"0[0-9]", label) else label


def _key(label: str) -> str:
    return normalized(label).casefold()


def is_missing(label: str) -> bool:
    return not label or bool(_MISSING.fullmatch(label))


def truth_of(label: str) -> bool | None:
    return _TRUTHS.get(label.casefold())


def as_number(label: str) -> float | None:
    """A comma before three digits may separate thousands, and so is no number."""
    is_plain = re.fullmatch(
        r"[+-]?([0-9]+\.?|[0-9]*\.[0-9]+|[0-9]*,(?![0-9]{3}$)[0-9]+|0,[0-9]+)([eE][+-]?[0-9]+)?", label
    )
    return number if is_plain and abs(number := float(label.replace(",", "."))) < 1e18 else None


def is_fraction(label: str) -> bool:
    return bool(_FRACTION.fullmatch(label))


def read_number(row: Row, column: str) -> float | None:
    if is_missing(text := row.as_text(row.get(column), column).strip()):
        return None
    if (number := as_number(text)) is None:
        raise row.error(f"{column} is {text[:100]}, which is no number. Write it as in 1234.5.")
    return number


def read_label(row: Row, label: str, stated: Sequence[str]) -> str:
    """Empty if it says that there is none."""
    if len(label.strip()) > 256:
        raise row.error("the label is longer than 256 characters. If that column is the text, map them in `columns`.")
    is_declared, label = isinstance(label, DeclaredLabel), normalized(label)
    is_absent = is_missing(label) or (stated and label in (*_MAY_BE_MISSING, *_UNLABELLED))
    return "" if is_absent and not (is_declared or _key(label) in map(_key, stated)) else label


def read_label_as_before(row: Row) -> str:
    """For a run that an earlier release began."""
    label = row.text("label")
    label = str(label.number) if isinstance(label, DeclaredLabel) else label.strip()
    return normalized(label) if re.fullmatch(r"[+-]?[0-9]+(\.0+)?", label) else label


@dataclass(frozen=True)
class Classes:
    names: list[str]
    keeps_head: bool  # whether the stored head is for these
    numbered: Sequence[str] = ()  # the names for which rows may have numbers

    @cached_property
    def _numbers(self) -> dict[str, int]:
        numbers = {_key(name): number for number, name in enumerate(self.names)}
        if not any(_WHOLE.fullmatch(name) for name in self.numbered):
            numbers |= {str(place): numbers[_key(name)] for place, name in enumerate(self.numbered)}
        return numbers | {name: number for number, name in enumerate(self.names)}

    def number_of(self, label: str) -> int | None:
        return self._numbers.get(label, self._numbers.get(_key(label)))


def _check_spellings(origins: dict[str, str]) -> None:
    spellings: dict[str, str] = {}
    for label, origin in origins.items():
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise Failure(Reason.BAD_DATA, f"{origin}: label {label} is {other} in {origins[other]}. Spell it one way.")


def _in_order(labels: Collection[str]) -> list[str]:
    return sorted(labels, key=float) if all(re.fullmatch(r"[+-]?[0-9]+", each) for each in labels) else sorted(labels)


def _sorted(labels: Sequence[str]) -> list[str]:
    if not 2 <= len(labels) <= MAX_LABELS:
        raise Failure(
            Reason.BAD_DATA,
            f"spec.data.train: it has {len(labels)} different labels, and a classifier needs 2 to {MAX_LABELS:,}.",
        )
    return _in_order(labels)


def _as_setting(labels: Sequence[str]) -> str:
    return f"data.labels: {json.dumps(list(labels), ensure_ascii=False) if len(labels) <= 30 else '[...]'}"


def _may_be_unlabelled(label: str, labels: Collection[str]) -> bool:
    """A file exported from `datasets` keeps its -1, but not the ClassLabel that explains it."""
    if label not in _UNLABELLED:
        return False
    is_a_scale = "-2" in labels or set(labels) <= {"-1", "0", "1"}
    return not is_a_scale


def _check_undeclared(origins: dict[str, str], are_classes: bool) -> None:
    _check_spellings(origins)
    if all(truth_of(label) is not None for label in origins):
        spellings: dict[bool | None, str] = {}
        for label in (label for label in origins if label.isdigit() or (label.isalpha() and len(label) > 1)):
            if (other := spellings.setdefault(truth_of(label), label)) != label:
                raise Failure(
                    Reason.BAD_DATA,
                    f"{origins[label]}: label {label} may mean the same as {other} in {origins[other]}. Spell it one "
                    f"way, or if they differ, set {_as_setting(sorted(origins))}.",
                )
    for label, origin in origins.items():
        if is_fraction(label) and not are_classes:
            raise Failure(
                Reason.BAD_DATA,
                f"{origin}: label {label} is no whole number, so it may be a score. If the labels are "
                f"classes, set {_as_setting(sorted(origins))}.",
            )
        if label in _MAY_BE_MISSING or _may_be_unlabelled(label, origins):
            raise Failure(
                Reason.BAD_DATA,
                f"{origin}: label {label} may be a class, or say that there is none. To drop such rows, set "
                f"{_as_setting(_in_order(origins.keys() - {label}))}. To keep them, add it to that list.",
            )


def choose_classes(
    origins: dict[str, str], declared: Sequence[str], stored: list[str], are_classes: bool = False
) -> Classes:
    """`origins`: for each label of the training rows, a row that has it. `stored`: the labels of the model's head.

    `are_classes`: the spec says so, even of fractions.
    """
    known = set(map(_key, stored))
    if all(_key(label) in known for label in declared or origins):
        return Classes(stored, True, declared)
    has_names = stored != [f"LABEL_{number}" for number in range(len(stored))]
    if declared:
        return Classes(list(declared), len(declared) == len(stored) and not has_names, declared)
    _check_undeclared(origins, are_classes)
    labels = _sorted(list(origins))
    fits_head = labels == [str(number) for number in range(len(stored))]
    if fits_head and has_names:
        raise Failure(
            Reason.BAD_DATA,
            "spec.data.train: its labels are numbers, and the model's are names, so either may be in another order. "
            f"Say what 0, 1 and so on mean. If the order is the model's, that is {_as_setting(stored)}.",
        )
    return Classes(labels, fits_head)


def classes_as_before(origins: dict[str, str], stored: list[str]) -> Classes:
    """For a run that an earlier release began, whose head has these classes already."""
    if origins.keys() <= set(stored):
        return Classes(stored, True)
    labels = _sorted(list(origins))
    return Classes(labels, labels == [str(number) for number in range(len(stored))])
