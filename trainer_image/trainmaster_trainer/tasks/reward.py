"""A reward model: each side of a preference pair is one whole text, which gets a score."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.chats.conversations import Conversation, has_no_weight
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.columns import check_unread
from trainmaster_trainer.data.examples import CHOSEN, REJECTED, Dataset
from trainmaster_trainer.data.formats import Completion, Style
from trainmaster_trainer.data.overlong import TOO_LONG, LengthLimit
from trainmaster_trainer.data.pairs import SHAPES, read_pair
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import Tokenized, write_store
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.data.tokenizing import check_vocabulary, clipped
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.tasks.base import Task, join_with_formats
from trainmaster_trainer.tasks.heads import ScoredTexts, check_head, has_stored_head, with_head
from trainmaster_trainer.tasks.labels import read_number


def scored_tokens(
    model: ModelDescription, chats: ChatTokenizer, row: Row, side: Completion | Conversation, most: int
) -> list[int]:
    """As a user of the model will tokenize it, and so as TRL does. It is cut somewhere past `most`."""
    tokenizer = model.tokenizer
    if isinstance(side, Conversation) and tokenizer.chat_template:
        return chats.whole(row, side, most)
    if isinstance(side, Conversation):
        text = "\n\n".join(each.content for each in side.messages)
    else:
        text = side.prompt + side.completion
    ending = "" if model.is_encoder or text.endswith(tokenizer.eos_token or "") else tokenizer.eos_token
    return tokenizer(clipped(tokenizer, row, text, most) + ending, verbose=False)["input_ids"]


class RewardPairs(Task):
    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        self.formats = []
        self._model, self._limit, self._trains = model, LengthLimit.of(spec, model), spec.kind.trains
        check_head(model)
        self._chats = ChatTokenizer(model)

    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return source.rows(SHAPES)

    def _fitting(self, row: Row, sides: list[list[int]], tally: Tally) -> list[list[int]] | None:
        most, is_too_long = self._limit.length, self._limit.count_whole(row, sides, tally)
        if is_too_long and self._limit.policy == "drop":
            tally.drop(row, TOO_LONG)
            return None
        closing = int(self._model.is_encoder)  # its separator stays
        cut = [each if len(each) <= most else each[: most - closing] + each[len(each) - closing :] for each in sides]
        if cut[0] == cut[1]:
            tally.drop(
                row,
                "both sides are the same as far as they fit" if is_too_long else "both sides of the pair are the same",
            )
            return None
        tally.kept, tally.truncated = tally.kept + 1, tally.truncated + is_too_long
        return cut

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        tally, groups, has_template = Tally(), list[list[Tokenized]](), bool(self._model.tokenizer.chat_template)
        self._chats.forget()
        for row in tally.watch(self.rows(entry, source)):
            if has_no_weight(row):
                tally.drop(row, "the weight is 0 or less")
            elif not (pair := read_pair(row, Style(has_template, self.as_chats))):
                tally.drop(row, "the prompt or a side of the pair is empty")
            else:
                record = {"margin": read_number(row, "margin") or 0.0}
                check_unread(row, entry.ignore_columns, "preference")
                is_chat = has_template and isinstance(pair[0], Conversation)
                tally.chats, tally.texts = tally.chats + is_chat, tally.texts + (not is_chat)
                sides = [scored_tokens(self._model, self._chats, row, each, self._limit.reach) for each in pair]
                if fitting := self._fitting(row, sides, tally):
                    check_vocabulary(row, fitting[0] + fitting[1], self._model.text_config.vocab_size)
                    labelled = zip(fitting, (CHOSEN, REJECTED), strict=True)
                    groups.append([Tokenized(each, [False] * len(each), side, row=record) for each, side in labelled])
            row.columns.in_turns.clear()
        write_store(folder, groups)
        (folder / "formats").write_text("chat " * bool(tally.chats) + "prompt-completion " * bool(tally.texts))
        return tally

    def join(self, parts: Iterable[dict[str, bytes]], folder: Path) -> None:
        join_with_formats(folder, parts)

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        self.formats += (folder / "formats").read_text().split()
        return ScoredTexts(folder, self._model)

    def model_for(self, model: ModelDescription, train: list[Any], held_out: list[Any]) -> ModelDescription:
        keeps_head = has_stored_head(model) and model.config.num_labels == 1
        if not keeps_head and (model.has_adapters_head or not self._trains):
            raise Failure(
                Reason.UNSUPPORTED_MODEL,
                f"spec.{'lora.from' if model.has_adapters_head else 'model.source'}: it has no head with one output, "
                "and so gives no rewards. Name a reward model.",
            )
        return as_reward_model(model, self.formats, model.has_adapters_head or not keeps_head)


def as_reward_model(model: ModelDescription, formats: list[str], has_new_head: bool) -> ModelDescription:
    model = with_head(model, ["LABEL_0"], None, has_new_head)
    if "prompt-completion" in formats and not model.is_encoder:
        model.config.ends_with_eos = True  # for whoever scores plain text with it
    return model
