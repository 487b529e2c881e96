"""KTO's rows: one answer to a prompt, marked good or bad."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainmaster.api.inputs import DataSource
from trainmaster_trainer.data.chats.conversations import Conversation, as_context, has_no_weight
from trainmaster_trainer.data.examples import CHOSEN, MISMATCHED, REJECTED, Dataset, Group, GroupSize
from trainmaster_trainer.data.formats import read_row, tell_format
from trainmaster_trainer.data.overlong import NO_ANSWER
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import StoredExamples, Tokenized
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.tasks.answers import Answer
from trainmaster_trainer.tasks.labels import is_missing, normalized, truth_of
from trainmaster_trainer.tasks.sft import FineTuning


def _rating(row: Row) -> int | None:
    if not row.has("label") and row.has("chosen"):
        raise row.error("it is a preference pair, and kto takes single answers. Set preference.loss: dpo.")
    if is_missing(label := normalized(row.text("label"))):
        return None
    if (is_good := truth_of(label)) is None:
        raise row.error(
            f"label {label[:100]} says neither good nor bad. Write true, 1 or yes for a good answer, and false, 0 or "
            "no for a bad one."
        )
    return CHOSEN if is_good else REJECTED


def _only_the_last_answer(chat: Conversation) -> Conversation:
    """A rating is of what follows the user's last message."""
    last = max((number for number, each in enumerate(chat.messages) if each.is_trained), default=0)
    asked = max((number for number, each in enumerate(chat.messages[:last]) if each.role == "user"), default=0)
    return replace(chat, messages=as_context(chat.messages[:asked]) + chat.messages[asked:])


class RatedStore(StoredExamples):
    """Each stored group ends in its mismatched example."""

    def size(self, index: int, epoch: int) -> GroupSize:
        return super().size(index, epoch)[:-1]

    def group(self, index: int, epoch: int) -> Group:
        first, *others, mismatched = super().group(index, epoch)
        return (replace(first, companion=mismatched), *others)


class RatedAnswers(FineTuning):
    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return super().rows(entry.model_copy(update={"format": None}), source)

    def settled(self, entry: DataSource, first: Row) -> DataSource:
        _rating(first)
        if (row_format := tell_format(first)) in ("text", "tokenized"):
            raise first.error("a rated answer needs a prompt and a completion, or messages. Map them in `columns`.")
        return entry.model_copy(update={"format": row_format})

    def _read(self, entry: DataSource, rows: Iterator[Row], tally: Tally) -> Iterator[tuple[Row, str, list[Answer]]]:
        assert entry.format
        for row in rows:
            if _rating(row) is None:
                tally.drop(row, "the label is empty")
            elif has_no_weight(row):
                tally.drop(row, "the weight is 0 or less")
            elif not (answer := read_row(row, entry.format, self._style)):
                tally.drop(row, NO_ANSWER)
            else:
                self._check_unread(row, entry, "preference")
                yield row, entry.format, [_only_the_last_answer(answer) if isinstance(answer, Conversation) else answer]
            row.columns.in_turns.clear()

    def _group(self, row: Row, answers: list[list[Tokenized]], tally: Tally) -> tuple[list[Tokenized], bool] | None:
        return self._limit.cut(row, [replace(each, label=_rating(row)) for each in answers[0]], tally)

    def _completed(self, groups: Iterator[list[Tokenized]], tally: Tally) -> Iterator[list[Tokenized]]:
        """The baseline is taken from each prompt with the answer of the last row before it that has another."""
        block = list(groups)
        starts = [group[0].trained.index(True, 1) for group in block]
        prompts = [group[0].tokens[:start] for group, start in zip(block, starts, strict=True)]
        other = next((each for each in reversed(range(len(block))) if prompts[each] != prompts[0]), -1)
        for number, (group, prompt) in enumerate(zip(block, prompts, strict=True)):
            other = other if prompts[number - 1] == prompt else number - 1
            before, start = block[other][0], starts[other]
            tokens = (prompt + before.tokens[start:])[: self._limit.length]
            tally.count_length(len(tokens), 0, 0)
            trained = ([False] * len(prompt) + before.trained[start:])[: len(tokens)]
            yield [*group, Tokenized(tokens, trained, MISMATCHED, group[-1].answers, group[-1].row)]

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        super().open(entry, source, folder)
        return RatedStore(folder)
