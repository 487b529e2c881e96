"""A row of a data source, which knows where it came from."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.images.paths import ImagePaths

MAX_ROW_LENGTH = 64 << 20
MAX_ROW_DEPTH = 100
TOO_LONG = f"longer than the limit of {MAX_ROW_LENGTH:,} characters. Split it into several rows."


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Answer Text `, `answer-text` and `answer_text` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\xa0\ufeff")).casefold()


class TypedNumber(float):
    """A JSON number that remembers its spelling, so that 1.50 is trained on as 1.50."""

    spelling: str

    @classmethod
    def parse(cls, spelling: str) -> "TypedNumber":
        number = cls(spelling)
        number.spelling = spelling
        return number


class DeclaredLabel(str):
    """The name of a class, where a file stores numbers and declares their names."""

    names: tuple[str, ...]
    number: int

    @classmethod
    def of(cls, names: tuple[str, ...], number: int) -> "DeclaredLabel":
        label = cls(names[number] if number >= 0 else "")
        label.names, label.number = names, number
        return label


class Columns:
    """Finds our columns among a source's."""

    def __init__(self, renames: dict[str, str]) -> None:
        self.mapping, self._renames = renames, {column_key(ours): theirs for ours, theirs in renames.items()}
        self.seen: dict[str, None] = {}
        self.used: set[str] = set()
        self.in_turns: dict[str, Any] = {}  # what the turns of the present row's chat hold that nothing reads
        self.find = functools.lru_cache(maxsize=1024)(self._find)

    def theirs(self, ours: str) -> str:
        return self._renames.get(column_key(ours), ours)

    def _find(self, names: tuple[str, ...], ours: str) -> list[str]:
        wanted = self.theirs(ours)
        exact = [name for name in names if name == wanted]
        return exact or [name for name in names if column_key(name) == column_key(wanted)]

    def has_all(self, names: Iterable[str], wanted: Iterable[str]) -> bool:
        return all(self.find(tuple(names), ours) for ours in wanted)


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    origin: str
    columns: Columns
    continued: bool = False  # a piece of a long text, whose rest is in the next row
    continues: bool = False  # and one whose beginning is in the row before
    image_paths: ImagePaths | None = None
    note_to: Callable[["Row", str], None] = lambda *_: None
    images: Mapping[int, Any] = field(default_factory=dict)  # the layout of each that its text marks, by its key

    def error(self, problem: str) -> Failure:
        return Failure(Reason.BAD_DATA, f"{self.origin}: {problem}".encode(errors="replace").decode())

    def note(self, text: str) -> None:
        """For a warning that counts the rows that it is about."""
        self.note_to(self, text)

    def has(self, *wanted: str) -> bool:
        return self.columns.has_all(self.values, wanted)

    def get(self, column: str) -> Any:
        names = self.columns.find(tuple(self.values), column)
        if len(names) > 1:
            raise self.error(f"both {names[0]} and {names[1]} could be {column}. Choose one in `columns`.")
        self.columns.used.update(names)
        return self.values[names[0]] if names else None

    def value(self, column: str) -> Any:
        if (value := self.get(column)) is None and not self.has(column):
            raise self.error(
                f"no column {self.columns.theirs(column)}. Its columns are: {', '.join(self.values)[:400]}. "
                f"If {column} has another name, give it in `columns`.{self.header_advice}"
            )
        return value

    @property
    def header_advice(self) -> str:
        is_table = re.search(r"\.[ct]sv(\.\w+)?, line \d+$", self.origin, re.IGNORECASE)
        return " If the table has no header line, name its columns in `header`." if is_table else ""

    def text(self, column: str) -> str:
        return self.as_text(self.value(column), column)

    def nested(self, column: str) -> Any:
        """A column that holds either text or messages. In a table, messages are JSON text."""
        value = self.value(column)
        if isinstance(value, str) and _MESSAGES.match(value):
            return self.structured(value, column)
        self.refuse_python_text(value, column)
        return value

    def refuse_python_text(self, value: Any, what: str) -> None:
        if isinstance(value, str) and _MESSAGES_IN_PYTHON.match(value):
            raise self.error(
                f"{what} holds messages as Python prints them, which is how pandas and datasets write them to CSV. "
                "Save the table with to_json or to_parquet instead."
            )

    def structured(self, value: Any, what: str) -> Any:
        """Tables, and many files, hold nested values as JSON text."""
        self.refuse_python_text(value, what)
        try:
            if isinstance(value, str):
                value = json.loads(self.as_text(value, what)) if value.strip() else None
            _check_nested(value, 0)
        except RecursionError as error:
            raise self.error(f"{what} is nested more than {MAX_ROW_DEPTH} deep.") from error
        except UnicodeError as error:
            raise self.error(f"{what} {_HALF_A_PAIR}") from error
        except ValueError as error:
            raise self.error(
                f"{what} is text, but not JSON ({getattr(error, 'msg', 'a number is too long')})."
            ) from error
        return value

    def as_text(self, value: Any, what: str) -> str:
        """Null is empty, as a blank cell is."""
        if isinstance(value, str):
            if len(value) > MAX_ROW_LENGTH:
                raise self.error(f"{what} is {TOO_LONG}")
            if not value.isascii() and _SURROGATE.search(value):
                raise self.error(f"{what} {_HALF_A_PAIR}")
            return value
        if isinstance(value, list | dict | bytes):
            raise self.error(f"{what} must be text, not {type(value).__name__}.")
        if isinstance(value, bool):
            return str(value).lower()
        return "" if value is None else getattr(value, "spelling", None) or str(value)


def without_columns(rows: Iterable[Row], ignored: list[str] | None, owner: str) -> Iterator[Row]:
    """A name that no row has is refused, since the column that was meant would be read."""
    # A key of a chat's turns, as in messages[].images, is never read, and is named only to say so.
    keys, found = {column_key(name): name for name in ignored or () if "[]." not in name}, set[str]()
    for row in rows:
        for name in [name for name in row.values if column_key(name) in keys] if keys else ():
            found.add(column_key(name))
            del row.values[name]
        yield row
    for key in keys.keys() - found:
        raise Failure(
            Reason.INVALID_SPEC, f"{owner}.ignoreColumns: no row has a column {keys[key]}. Check its spelling."
        )


_MESSAGES = re.compile(
    r'\s*\[?\s*\{\s*"(role|from|content|value|messages)"\s*:(?=.*"(role|from|content|value)"\s*:)', re.DOTALL
)
_MESSAGES_IN_PYTHON = re.compile(_MESSAGES.pattern.replace('"', "'"), re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_HALF_A_PAIR = "holds half of a \\u surrogate pair, which is no character. Remove it."


def _check_nested(value: Any, depth: int) -> None:
    if depth > MAX_ROW_DEPTH:
        raise RecursionError
    if isinstance(value, str) and not value.isascii():
        value.encode()
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_nested(item, depth + 1)
