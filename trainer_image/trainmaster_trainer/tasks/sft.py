"""Supervised fine-tuning: the loss is on the answers only."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.inputs import DataSource
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.chats.conversations import Conversation, has_no_weight
from trainmaster_trainer.data.columns import check_unread
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.formats import (
    Style,
    is_marked_bad,
    read_row,
    shapes_of,
    squad_answers,
    tell_format,
)
from trainmaster_trainer.data.images.reading import ImageReader, references_in
from trainmaster_trainer.data.overlong import NO_ANSWER, LengthLimit
from trainmaster_trainer.data.records import record_of
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import StoredExamples, Tokenized, write_store
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.images.library import ImageLibrary, ImageWriter, has_images
from trainmaster_trainer.tasks.answers import Answer, AnswerTokenizer
from trainmaster_trainer.tasks.base import Task, join_with_formats

_IMAGE_SIZE = 1 << 15  # a block is held in memory, and so has about 32 images


def _record(row: Row, answer: Answer) -> Json:
    """With the prompt of its last answer."""
    if not isinstance(answer, Conversation):
        return record_of(row, getattr(answer, "prompt", ""), has_function=True)
    last = max((place for place, each in enumerate(answer.messages) if each.is_trained), default=0)
    return record_of(row, answer.messages[:last], has_function=True)


class FineTuning(Task):
    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        self.formats = []
        self._limit = LengthLimit.of(spec, model)
        self._answers = AnswerTokenizer(model, self._limit.reach)
        self._has_template = bool(model.tokenizer.chat_template)
        self._for_functions = spec.sources_for_functions
        self._trained_on = {each.source for each in spec.data.train or ()}
        self._images = model.image_processor and ImageReader(model.image_processor, spec.data.fetch_image_urls)
        self._with_images: list[Path] = []  # the folders of such sources
        self._tunes_towers = spec.training.vision == "train" and spec.kind.trains

    def hidden_size(self, row: Row) -> int:
        return _IMAGE_SIZE * len(references_in(row)) if self._images else 0

    def _watched(self, entry: DataSource, source: Source, folder: Path, tally: Tally) -> Iterator[Row]:
        rows = tally.watch(self.rows(entry, source))
        return self._images.marked(rows, ImageWriter(folder)) if self._images else rows

    def _check_unread(self, row: Row, entry: DataSource, task: str, has_an_answer: bool = True) -> None:
        """The other columns of rows that are only scored may be meant for a function."""
        if entry.source in self._for_functions - self._trained_on:
            row.columns.used.update(row.values)
        elif not self.is_earlier_run:
            check_unread(row, entry.ignore_columns, task, has_an_answer)

    @property
    def _style(self) -> Style:
        return Style(self._has_template, self.as_chats, reads_extras=not self.is_earlier_run)

    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return source.rows(shapes_of(entry.format))

    def settled(self, entry: DataSource, first: Row) -> DataSource:
        return entry.model_copy(update={"format": entry.format or tell_format(first)})

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        tally, formats, records = Tally(), set[str](), deque[Json | None]()

        def read() -> Iterator[tuple[Row, list[Answer]]]:
            for row, row_format, answers in self._read(entry, self._watched(entry, source, folder, tally), tally):
                is_chat = isinstance(answers[0], Conversation)
                formats.add("chat" if is_chat else row_format)
                tally.chats, tally.texts = tally.chats + is_chat, tally.texts + (not is_chat)
                records.append(_record(row, answers[0]) if entry.source in self._for_functions else None)
                yield row, answers

        def groups() -> Iterator[list[Tokenized]]:
            for row, answers in self._answers.tokenize(read()):
                record = records.popleft()
                if fitting := self._group(row, answers, tally):
                    tally.kept, tally.truncated = tally.kept + 1, tally.truncated + fitting[1]
                    right = squad_answers(row) if "squad" in formats else ()
                    more: Json = {"answers": right if len(right) > 1 else (), "row": record}
                    yield [replace(each, **more) for each in fitting[0]] if any(more.values()) else fitting[0]

        write_store(folder, self._completed(groups(), tally))
        (folder / "formats").write_text(" ".join(sorted(formats)))
        return tally

    def join(self, parts: Iterable[dict[str, bytes]], folder: Path) -> None:
        join_with_formats(folder, parts)

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        self.formats += (folder / "formats").read_text().split()
        self._with_images += [folder] * has_images(folder)
        return StoredExamples(folder)

    def model_for(self, model: ModelDescription, train: list[Dataset], held_out: list[Dataset]) -> ModelDescription:
        if not (self._with_images and model.image_processor):
            return model
        rows = sum(map(len, (*train, *held_out)))
        images = ImageLibrary(model.image_processor, self._with_images, model.config.vision_config, rows)
        return replace(model, images=images, tunes_towers=self._tunes_towers)

    def _read(self, entry: DataSource, rows: Iterator[Row], tally: Tally) -> Iterator[tuple[Row, str, list[Answer]]]:
        row_format = entry.format
        for row in rows:
            row_format = row_format or tell_format(row)
            if is_marked_bad(row, row_format):
                tally.drop(row, "the label is false")
            elif has_no_weight(row):
                tally.drop(row, "the weight is 0 or less")
            else:
                answer = read_row(row, row_format, self._style)
                if row_format != "tokenized":
                    self._check_unread(row, entry, "sft", has_an_answer=row_format != "text")
                if answer:
                    yield row, row_format, [answer]
                else:
                    tally.drop(row, NO_ANSWER)
            row.columns.in_turns.clear()

    def _group(self, row: Row, answers: list[list[Tokenized]], tally: Tally) -> tuple[list[Tokenized], bool] | None:
        return self._limit.cut(row, answers[0], tally)

    def _completed(self, groups: Iterator[list[Tokenized]], tally: Tally) -> Iterator[list[Tokenized]]:
        """With what needs other rows of the block."""
        return groups
