"""What becomes of a row that is longer than the sequence."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainmaster.api.report import RowCounts
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.store import Tokenized


@dataclass(frozen=True)
class LengthLimit:
    length: int
    policy: str

    def refuse_if_asked(self, row: Row, length: int) -> None:
        if length > self.length and self.policy == "error":
            raise row.error(
                f"{length} tokens or more, and training.sequenceLength is {self.length}. "
                "Raise it, or set data.overlong to truncate or drop."
            )

    def apply(self, row: Row, tokenized: Tokenized, counts: RowCounts) -> Iterator[Tokenized]:
        """Yields the row as it will be trained on, or nothing, and counts it."""
        self.refuse_if_asked(row, len(tokenized.tokens))
        too_long = len(tokenized.tokens) > self.length
        trained = tokenized.trained[: self.length]
        if (too_long and self.policy == "drop") or not any(trained[1:]):
            counts.dropped += 1
            return
        counts.kept += 1
        counts.truncated += too_long
        end = len(trained) - trained[::-1].index(True)  # what follows the last target teaches nothing
        yield Tokenized(tokenized.tokens[:end], trained[:end])
