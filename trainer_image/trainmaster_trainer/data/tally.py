"""What became of a source's rows."""

from collections.abc import Iterable, Iterator

from trainmaster.api.base import Record
from trainmaster.api.report import RowCounts
from trainmaster_trainer.data.rows import Row

_MOST_NAMES = 200


def _storable(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name[:256].encode(errors="replace").decode() for name in names))[:_MOST_NAMES]


class Occurrences(Record):
    count: int = 0
    first: str  # the first row's place


class Tally(Record):
    kept: int = 0
    truncated: int = 0
    drops: dict[str, Occurrences] = {}  # by their reason
    notes: dict[str, Occurrences] = {}  # of rows that were kept
    used_columns: list[str] = []
    unused_columns: list[str] = []
    longest: int = 0  # of the rows' sequences, before any is cut
    targets: int = 0
    lost_targets: int = 0  # those past the sequence's end
    chats: int = 0  # rows that were read as chats
    texts: int = 0  # and as plain text

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Takes their notes, and in the end the columns that nothing has read."""
        row = None
        for row in rows:
            if len(row.columns.seen) < _MOST_NAMES:
                row.columns.seen.update(dict.fromkeys(row.values))
            yield Row(row.values, row.origin, row.columns, row.continued, row.continues, row.image_paths, self.note)
        if row:
            names = (name for name in row.columns.seen if name not in row.columns.used)
            self.unused_columns, self.used_columns = _storable(names), _storable(sorted(row.columns.used))

    def add(self, later: "Tally") -> None:
        for name in ("kept", "truncated", "chats", "texts"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.count_length(later.longest, later.targets, later.lost_targets)
        self.used_columns = _storable(self.used_columns + later.used_columns)
        unused = self.unused_columns + later.unused_columns
        self.unused_columns = _storable(name for name in unused if name not in self.used_columns)
        for own, theirs in ((self.drops, later.drops), (self.notes, later.notes)):
            for text, each in theirs.items():
                if text in own or len(own) < _MOST_NAMES:
                    own.setdefault(text, Occurrences(first=each.first)).count += each.count

    def count_length(self, length: int, targets: int, lost: int) -> None:
        self.longest = max(self.longest, length)
        self.targets, self.lost_targets = self.targets + targets, self.lost_targets + lost

    def drop(self, row: Row, reason: str) -> None:
        self.drops.setdefault(reason, Occurrences(first=row.origin)).count += 1

    def note(self, row: Row, text: str) -> None:
        if text in self.notes or len(self.notes) < _MOST_NAMES:
            self.notes.setdefault(text, Occurrences(first=row.origin)).count += 1

    @property
    def counts(self) -> RowCounts:
        dropped = sum(each.count for each in self.drops.values())
        return RowCounts(kept=self.kept, truncated=self.truncated, dropped=dropped)

    @property
    def reasons(self) -> str:
        return "; ".join(f"{each.count} because {reason} (first: {each.first})" for reason, each in self.drops.items())

    def warnings(self, field: str) -> list[str]:
        counts, found = self.counts, []
        if counts.dropped or counts.truncated:
            found.append(
                f"{field}: of {counts.kept + counts.dropped} rows, {counts.truncated} were cut to "
                f"training.sequenceLength, and {counts.dropped} were dropped{': ' * bool(self.drops)}{self.reasons}."
            )
        return found + [
            f"{field}, {each.count} rows: {text} (first: {each.first})." for text, each in self.notes.items()
        ]
