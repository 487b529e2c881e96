"""What becomes of a row that is longer than the sequence."""

from dataclasses import dataclass

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription

TOO_LONG = "the row is longer than training.sequenceLength"
PROMPT_TOO_LONG = "the prompt fills training.sequenceLength"
NO_ANSWER = "there is no answer to train on"
_MOST_LOST = 0.05
_COUNTED_UP_TO = 1 << 16  # tokens of a row, to know how much of it is lost
_SETTLE = "set data.overlong: truncate to cut such rows, or data.overlong: drop to leave them out"


@dataclass(frozen=True)
class LengthLimit:
    length: int
    policy: str | None
    is_stated: bool  # or it is the model's own

    @classmethod
    def of(cls, spec: Spec, model: ModelDescription) -> "LengthLimit":
        is_stated = spec.training.sequence_length is not None
        # An embedding model cuts its texts at its own limit wherever it is used.
        usual = "truncate" if model.pooling and model.pooling.is_the_sources and not is_stated else None
        return cls(model.length_limit, spec.data.overlong or usual, is_stated)

    @property
    def reach(self) -> int:
        """How far a row must be tokenized."""
        return max(self.length, _COUNTED_UP_TO) if self.is_stated and not self.policy else self.length

    def refuse_if_asked(self, row: Row, length: int) -> None:
        if length <= self.length:
            return
        if not self.is_stated and self.policy in (None, "error"):
            raise row.error(f"{length} tokens or more, and the model takes {self.length}. Shorten it, or {_SETTLE}.")
        if self.policy == "error":
            raise row.error(
                f"{length} tokens or more, and training.sequenceLength is {self.length}. "
                "Raise it, or set data.overlong to truncate or drop."
            )

    def count_whole(self, row: Row, texts: list[list[int]], tally: Tally) -> bool:
        """For texts of which every token bears on the loss. Returns whether one is too long."""
        longest = max(map(len, texts))
        self.refuse_if_asked(row, longest)
        tally.count_length(longest, sum(map(len, texts)), sum(len(each[self.length :]) for each in texts))
        return longest > self.length

    def cut(self, row: Row, group: list[Tokenized], tally: Tally) -> tuple[list[Tokenized], bool] | None:
        """What fits and has something to learn, and whether that is less than all. None for a row that is dropped."""
        longest = max((len(each.tokens) for each in group), default=0)
        self.refuse_if_asked(row, longest)
        lost = sum(sum(each.trained[self.length :]) for each in group)
        tally.count_length(longest, sum(sum(each.trained) for each in group), lost)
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

    def check_loss(self, tally: Tally, field: str) -> None:
        """Of a whole source."""
        dropped = sum(each.count for reason, each in tally.drops.items() if "fit" in reason or "Length" in reason)
        share = max(tally.lost_targets / max(1, tally.targets), dropped / max(1, dropped + tally.kept))
        if not self.policy and share > _MOST_LOST:
            raise Failure(
                Reason.BAD_DATA,
                f"{field}: training.sequenceLength: {self.length} would lose {share:.0%} of what it teaches: "
                f"{tally.truncated} rows are cut and {dropped} dropped. The longest has {tally.longest} tokens or "
                f"more. Leave the length out or raise it, or {_SETTLE}.",
            )
