"""Text files."""

import re
from collections.abc import Iterator
from typing import IO

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.rows import MAX_ROW_LENGTH, TOO_LONG

_PIECE_LENGTH = 1 << 15
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


def bounded_lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_LENGTH + 1), ""), start=1):
        if len(line) > MAX_ROW_LENGTH:
            raise Failure(Reason.BAD_DATA, f"{name}, line {number}: it is {TOO_LONG}")
        yield line


def read_lines(text: IO[str], name: str) -> Iterator[tuple[str, dict[str, str]]]:
    for number, line in enumerate(bounded_lines(text, name), start=1):
        if line.strip():
            yield f"line {number}", {"text": line.rstrip("\n")}


def read_pieces(text: IO[str]) -> Iterator[tuple[str, bool]]:
    """One document in pieces, each with whether more follow. Cuts fall between words, where tokenizers cut too."""
    held = text.read(_PIECE_LENGTH)
    while more := text.read(_PIECE_LENGTH):
        cut = match.end() if (match := _UP_TO_LAST_WORD.match(held)) else len(held)
        yield held[:cut], True
        held = held[cut:] + more
    yield held, False
