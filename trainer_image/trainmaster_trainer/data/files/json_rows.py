"""JSON and JSON Lines, whichever a file turns out to be, one row at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.rows import MAX_ROW_LENGTH, TypedNumber

_BLOCK = 1 << 20
# A whole data set in one object, as SQuAD's is.
_WRAPPER = re.compile(r'\{\s*("version"\s*:[^,]{0,100},\s*)?"data"\s*:\s*\[\s*\{')
_MAX_WRAPPER_LENGTH = 256 << 20
# Files that were joined end to end bring their byte-order marks along.
_SPACE = re.compile(r"[\s\ufeff]*")
# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(parse_float=TypedNumber.parse, parse_constant=lambda _: None)


class _Scanner:
    """Decodes values from a window on the text, and counts lines."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._window, self._at = "", 0
        self.line = 1

    def error(self, problem: str) -> Failure:
        return Failure(Reason.BAD_DATA, f"{self._name}, line {self.line}: {problem}")

    def _widen(self) -> bool:
        held = len(self._window) - self._at
        limit = _MAX_WRAPPER_LENGTH if _WRAPPER.match(self._window, self._at) else MAX_ROW_LENGTH
        if held > limit:
            raise self.error(f"one value is longer than {limit:,} characters. Put one shorter row on each line.")
        more = self._text.read(min(max(_BLOCK, held), limit + 1 - held))
        self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._window.count("\n", self._at, position)
        self._at = position

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._window) or not self._widen():
                return self._window[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                lines_down = self._window.count("\n", self._at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if cut_short and self._widen():
                    continue
                where = f", noticed on line {self.line + lines_down}" if lines_down else ""
                raise self.error(
                    f"not JSON ({error.msg.removesuffix(' at')}{where}). Mend or remove the row."
                ) from error
            except ValueError as error:
                raise self.error("a number has thousands of digits. Put quotes around it.") from error
            except RecursionError as error:
                raise self.error("nested too deeply to be a row.") from error
            self._move_to(end)
            return value


def read_json(text: IO[str], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Objects one after another, or in an array. Each comes with its place in the file."""
    scanner = _Scanner(text, name)
    in_array = False
    while scanner.peek():
        if scanner.skip("]" if in_array else "["):
            in_array = not in_array
            continue
        line, value = scanner.line, scanner.value()
        if not isinstance(value, dict):
            raise scanner.error("a row must be a JSON object, with its columns as keys.")
        for place, values in _unwrap(value, scanner):
            yield f"line {line}{place}", values
        scanner.skip(",")
    if in_array:
        raise scanner.error("the array is never closed. The file may be cut short.")


def _unwrap(value: dict[str, Any], scanner: _Scanner) -> Iterator[tuple[str, dict[str, Any]]]:
    """A whole data set under `data`: a list of rows, or of SQuAD's articles."""
    entries = value.get("data")
    is_wrapper = set(value) <= {"data", "version"} and isinstance(entries, list)
    if not (is_wrapper and entries and all(isinstance(entry, dict) for entry in entries)):
        yield "", value
        return
    for number, entry in enumerate(entries):
        if "paragraphs" not in entry:
            yield f", data[{number}]", entry
            continue
        try:
            for paragraph in entry["paragraphs"]:
                for question in paragraph["qas"]:
                    yield (
                        f", data[{number}], question {question.get('id')}",
                        {"context": paragraph["context"]} | question,
                    )
        except (KeyError, TypeError, AttributeError) as error:
            raise scanner.error(
                f"data[{number}]: each of SQuAD's paragraphs needs a context and a list of qas."
            ) from error
