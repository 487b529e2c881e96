"""CSV and TSV. Every cell is text, exactly as typed."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.files.plain_text import bounded_lines
from trainmaster_trainer.data.rows import MAX_ROW_LENGTH, column_key

_DELIMITERS = ",\t;|"
_LINES_SEARCHED = 30
_LONGEST_HEADER = 1 << 17

csv.field_size_limit(MAX_ROW_LENGTH)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(head: list[str], delimiters: str, is_header: Callable[[list[str]], int]) -> tuple[int, str]:
    """The first line that names the columns of a format, which also tells the delimiter.

    Failing that, the first of the widest lines, so that the error can list its columns.
    """
    candidates = [(number, delimiter) for number in range(len(head)) for delimiter in delimiters]

    def fits(number: int, delimiter: str) -> bool:
        """One known name is weak evidence: right below a row of the same table it is just a cell, such as `Text`."""
        matched = is_header(_cells(head[number], delimiter))
        if matched != 1 or number == 0:
            return matched > 0
        above, own = (
            sum(bool(cell.strip()) for cell in _cells(head[each], delimiter)) for each in (number - 1, number)
        )
        return above < own or (own == number == 1)

    fitting = [candidate for candidate in candidates if fits(*candidate)]
    if not fitting:
        filled = [number for number, line in enumerate(head) if line.strip()][:1]
        fitting = [(number, delimiter) for number, delimiter in candidates if number in filled]
    first = [candidate for candidate in fitting if candidate[0] == fitting[0][0]]
    return max(first, key=lambda candidate: len(_cells(head[candidate[0]], candidate[1])))


def read_table(
    text: IO[str], name: str, delimiter: str | None, usual: str, is_header: Callable[[list[str]], int]
) -> Iterator[tuple[str, dict[str, str]]]:
    rest = bounded_lines(text, name)
    head = list(itertools.islice(rest, _LINES_SEARCHED))
    if not any(line.strip() for line in head):
        return
    start, delimiter = _find_header(head, delimiter or usual + _DELIMITERS, is_header)
    header = [cell.strip() for cell in _cells(head[start], delimiter)]
    keys = [column_key(cell) for cell in header]
    # A header typed as "a, b" says that the space after each delimiter is not part of the cell.
    spaced = delimiter != "\t" and 0 < head[start].count(delimiter) == head[start].count(f"{delimiter} ")
    spaced &= head[start] == head[start].lstrip() and f" {delimiter}" not in head[start]
    lines = itertools.chain(head[start + 1 :], rest)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    line = start + 1

    def error(problem: str) -> Failure:
        return Failure(Reason.BAD_DATA, f"{name}, line {line}: {problem}")

    if twice := [cell for cell, count in Counter(header).items() if cell and count > 1]:
        raise error(f"two columns are named {twice[0]}. Rename one.")
    named = max(number for number, cell in enumerate(header, start=1) if cell) if any(header) else 0
    while True:
        line = start + 2 + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as cause:
            raise error(
                f'broken quoting ({cause}). Put the cell in quotes, and write each " inside it twice.'
            ) from cause
        if cells is None:
            return
        is_repeated_header = len(cells) == len(keys) and len(cells[0]) < 100 and list(map(column_key, cells)) == keys
        if is_repeated_header or not any(cell.strip() for cell in cells):
            continue
        if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            raise error(
                f"{len(cells)} cells, but the header has {named}. Put quotes around cells that hold {delimiter!r} "
                "or a line break, or set `delimiter`."
            )
        yield f"line {line}", {column: cell for column, cell in zip(header, cells, strict=False) if column}
