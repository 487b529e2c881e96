"""What became of a source's rows."""

from trainmaster.api.base import Record
from trainmaster.api.report import RowCounts
from trainmaster_trainer.data.rows import Row


class Occurrences(Record):
    count: int = 0
    first: str  # the first row's place


class Tally(Record):
    kept: int = 0
    truncated: int = 0
    drops: dict[str, Occurrences] = {}  # by their reason
    notes: dict[str, Occurrences] = {}  # of rows that were kept

    def drop(self, row: Row, reason: str) -> None:
        self.drops.setdefault(reason, Occurrences(first=row.origin)).count += 1

    def note(self, row: Row, text: str) -> None:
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
