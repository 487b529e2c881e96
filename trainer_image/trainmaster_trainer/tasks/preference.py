"""Preference tuning: each row gives a chosen and a rejected answer to one prompt."""

from collections.abc import Iterator
from dataclasses import replace

from trainmaster.api.inputs import DataSource
from trainmaster_trainer.data.chats.conversations import has_no_weight
from trainmaster_trainer.data.examples import CHOSEN, REJECTED
from trainmaster_trainer.data.overlong import PROMPT_TOO_LONG
from trainmaster_trainer.data.pairs import SHAPES, read_pair
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.tasks.answers import Answer
from trainmaster_trainer.tasks.sft import FineTuning


class PreferencePairs(FineTuning):
    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return source.rows(SHAPES)

    def settled(self, entry: DataSource, first: Row) -> DataSource:
        return entry

    def _read(self, entry: DataSource, rows: Iterator[Row], tally: Tally) -> Iterator[tuple[Row, str, list[Answer]]]:
        for row in rows:
            if has_no_weight(row):
                tally.drop(row, "the weight is 0 or less")
            elif not (pair := read_pair(row, self._style)):
                tally.drop(row, "the prompt or a side of the pair is empty")
            elif pair[0] == pair[1]:
                tally.drop(row, "both sides of the pair are the same")
            else:
                self._check_unread(row, entry, "preference")
                yield row, "prompt-completion", list(pair)
            row.columns.in_turns.clear()

    def _group(self, row: Row, answers: list[list[Tokenized]], tally: Tally) -> tuple[list[Tokenized], bool] | None:
        """Only the ends of the answers are ever cut, so both sides keep the whole prompt."""
        labelled = [replace(each, label=side) for side in (CHOSEN, REJECTED) for each in answers[side]]
        if not (fitting := self._limit.cut(row, labelled, tally)):
            return None
        chosen, rejected = ([each.tokens for each in fitting[0] if each.label == side] for side in (CHOSEN, REJECTED))
        if chosen and rejected and chosen != rejected:
            return fitting
        tally.drop(row, "both sides are the same as far as they fit" if chosen and rejected else PROMPT_TOO_LONG)
        return None
