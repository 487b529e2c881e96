"""Prompt learning: each row goes through the template of the task that it names."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from trainmaster.api.inputs import DataSource
from trainmaster.api.spec import Spec
from trainmaster.planning.templates import Template
from trainmaster_trainer.adapters.prompts.filling import Filler
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.overlong import NO_ANSWER, TOO_LONG, LengthLimit
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import StoredExamples, Tokenized, write_store
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.tasks.base import Task


class PromptTasks(Task):
    def __init__(self, spec: Spec, model: ModelDescription) -> None:
        assert spec.prompt_learning
        self.formats = ["template"]
        tasks, tokenizer = spec.prompt_learning.tasks, model.require_eos()
        offsets = itertools.accumulate((task.virtual_tokens for task in tasks), initial=0)
        self._fillers = {
            task.name: Filler(Template.of(task), tokenizer, model.text_config.vocab_size, offset)
            for task, offset in zip(tasks, offsets, strict=False)
        }
        self._limit = LengthLimit.of(spec, model)
        self._eos, self._eos_text = tokenizer.eos_token_id, tokenizer.eos_token

    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]:
        return source.rows([filler.template.fields for filler in self._fillers.values()])

    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        tally = Tally()
        rows = tally.watch(self.rows(entry, source))
        write_store(folder, ([example] for row in rows for example in self._tokenized(row, tally)))
        return tally

    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        return StoredExamples(folder)

    def _filler(self, row: Row) -> Filler:
        name = row.as_text(row.get("taskname"), "taskname").strip()
        if not name and len(self._fillers) == 1:
            (name,) = self._fillers
        if name not in self._fillers:
            problem = f"this job does not learn task {name[:80]}" if name else "it has no taskname"
            raise row.error(f"{problem}. Name one of promptLearning.tasks: {', '.join(self._fillers)}.")
        return self._fillers[name]

    def _tokenized(self, row: Row, tally: Tally) -> Iterator[Tokenized]:
        filler, room = self._filler(row), self._limit.length - 1  # EOS is never cut
        values, answer = filler.values(row, room), filler.template.task.answer_field
        if answer and (bare := values[answer].rstrip()).endswith(self._eos_text):  # it is added below
            values[answer] = bare.removesuffix(self._eos_text)
        whole = filler.fill(row, values)
        # Whoever names a field to truncate has said what to do.
        is_settled = filler.template.task.truncate_field and not self._limit.policy
        self._limit.refuse_if_asked(row, 0 if is_settled else len(whole.tokens) + 1)
        too_long = len(whole.tokens) > room
        filled = (filler.fit(row, values, room) if self._limit.policy != "drop" else None) if too_long else whole
        tally.count_length(len(whole.tokens) + 1, sum(whole.trained), 0 if filled else sum(whole.trained))
        if filled is None or not any(filled.trained) or (answer and not values[answer].strip()):
            tally.drop(row, TOO_LONG if filled is None else NO_ANSWER)
            return
        tally.kept += 1
        tally.truncated += too_long
        yield Tokenized([*filled.tokens, self._eos], [*filled.trained, True])
