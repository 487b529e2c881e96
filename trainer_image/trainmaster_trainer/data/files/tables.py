"""CSV and TSV. Every cell is text, exactly as typed."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, Any

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.files.plain_text import bounded_lines
from trainmaster_trainer.data.rows import MAX_ROW_LENGTH, column_key

_DELIMITERS = ",\t;|"
_LINES_SEARCHED = 30
_LONGEST_HEADER = 1 << 17
_IF_UNQUOTED = "If quotes in this file are only text, set quotes: false on its source."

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


def _may_be_unquoted(lines: list[str], cells: list[str], header_line: str) -> bool:
    """Many TSV files know no quoting. In those, quotes at a cell's edge are text, and must not join or change rows."""
    filled = [line for line in lines if line.strip()]
    if len(filled) > 1:
        return all(line.count("\t") == len(cells) - 1 for line in filled)
    typed = filled[0].rstrip("\n").split("\t") if filled else []
    # Writers quote every cell, the header's too, or only those that need it. Excel counts a comma as a need.
    return '"' not in header_line and any(cell and "," not in cell and f'"{cell}"' in typed for cell in cells)


def read_table(
    text: IO[str], name: str, entry: DataSource, usual: str, is_header: Callable[[list[str]], int]
) -> Iterator[tuple[str, dict[str, str]]]:
    rest = bounded_lines(text, name)
    head = list(itertools.islice(rest, _LINES_SEARCHED))
    if not any(line.strip() for line in head):
        return
    if entry.header:
        start, delimiter, header, header_line = -1, entry.delimiter or usual, entry.header, ""
    else:
        start, delimiter = _find_header(head, entry.delimiter or usual + _DELIMITERS, is_header)
        header, header_line = [cell.strip() for cell in _cells(head[start], delimiter)], head[start]
    keys = [column_key(cell) for cell in header]
    # A header typed as "a, b" says that the space after each delimiter is not part of the cell.
    spaced = delimiter != "\t" and 0 < header_line.count(delimiter) == header_line.count(f"{delimiter} ")
    spaced &= header_line == header_line.lstrip() and f" {delimiter}" not in header_line
    taken: list[str] = []  # the lines of the row that was read last

    def lines() -> Iterator[str]:
        for each in itertools.chain(head[start + 1 :], rest):
            taken.append(each)
            yield each

    quoting: Any = csv.QUOTE_NONE if entry.quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=spaced, quoting=quoting)
    line = start + 1

    def error(problem: str) -> Failure:
        return Failure(Reason.BAD_DATA, f"{name}, line {line}: {problem}")

    if twice := [cell for cell, count in Counter(header).items() if cell and count > 1]:
        raise error(f"two columns are named {twice[0]}. Rename one.")
    named = max(number for number, cell in enumerate(header, start=1) if cell) if any(header) else 0
    while True:
        line = start + 2 + reader.line_num
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as cause:
            raise error(
                f'broken quoting ({cause}). Put the cell in quotes, and write each " inside it twice. {_IF_UNQUOTED}'
            ) from cause
        if cells is None:
            return
        is_repeated_header = len(cells) == len(keys) and len(cells[0]) < 100 and list(map(column_key, cells)) == keys
        if is_repeated_header or not any(cell.strip() for cell in cells):
            continue
        if delimiter == "\t" and entry.quotes is None and _may_be_unquoted(taken, cells, header_line):
            raise error(f"its quotes may enclose a cell, or be text. {_IF_UNQUOTED} Otherwise set quotes: true.")
        if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            raise error(
                f"{len(cells)} cells, but the header has {named}. Put quotes around cells that hold {delimiter!r} "
                f"or a line break, or set `delimiter`. {_IF_UNQUOTED}"
            )
        yield f"line {line}", {column: cell for column, cell in zip(header, cells, strict=False) if column}
