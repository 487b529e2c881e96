"""What becomes of a row that is longer than the sequence."""

from dataclasses import dataclass

from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.data.tally import Tally

TOO_LONG = "the row is longer than training.sequenceLength"
PROMPT_TOO_LONG = "the prompt fills training.sequenceLength"
NO_ANSWER = "there is no answer to train on"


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

    def cut(self, row: Row, group: list[Tokenized], tally: Tally) -> tuple[list[Tokenized], bool] | None:
        """What fits and has something to learn, and whether that is less than all. None for a row that is dropped."""
        longest = max((len(each.tokens) for each in group), default=0)
        self.refuse_if_asked(row, longest)
        if longest > self.length and self.policy == "drop":
            tally.drop(row, TOO_LONG)
            return None
        kept = []
        for each in group:
            if any((trained := each.trained[: self.length])[1:]):
                end = len(trained) - trained[::-1].index(True)  # what follows the last target teaches nothing
                kept.append(Tokenized(each.tokens[:end], trained[:end], each.label))
        if not kept:
            tally.drop(row, PROMPT_TOO_LONG if longest > self.length else NO_ANSWER)
        return (kept, longest > self.length) if kept else None
