"""`trainmaster generate`: loads a run's result, whatever its task, to answer prompts."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers

from trainmaster.api.answering import Decoding, Reply
from trainmaster.api.base import Json
from trainmaster.api.inputs import DataSource
from trainmaster.api.locations import is_input_location
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.prompts.model import PromptedModel
from trainmaster_trainer.data.formats import shapes_of
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.data.sources import find_source
from trainmaster_trainer.output.checkpoint_files import is_checkpoint
from trainmaster_trainer.runtime.backends import use_safe_kernels
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.tools.export import export
from trainmaster_trainer.tools.predicting import Predictor
from trainmaster_trainer.tools.prompting import read_prompt_row
from trainmaster_trainer.tools.trained_model import find_result, load_base, load_model
from trainmaster_trainer.tools.writing import Writer

_ROWS_AT_ONCE = 16
_SHAPES = [*shapes_of(None), ("prompt",), ("instruction",), ("context", "question"), ("anchor",)]
_PROMPT_COLUMNS = {
    "chat": ("prompt", "messages", "conversations", "conversation"),
    "prompt-completion": ("prompt",),
    "alpaca": ("instruction",),
    "squad": ("question",),
}


@dataclass(frozen=True)
class LoadedModel:
    replies: Callable[[Sequence[str | Row]], list[Reply]]
    row_format: str | None  # of a model that writes text
    volumes: dict[str, str]
    columns: dict[str, str]  # as its training rows named them

    @property
    def is_chat(self) -> bool:
        return self.row_format == "chat"

    def _is_a_row(self, row: Row) -> bool:
        """Other JSON is a prompt like any other text."""
        own = _PROMPT_COLUMNS.get(self.row_format or "", ())
        return not self.row_format or any(map(self._as_trained(row, None).has, (*own, "image", "images")))

    def _as_trained(self, row: Row, system: str | None) -> Row:
        mapping = {ours: theirs for ours, theirs in self.columns.items() if row.has(theirs) and not row.has(ours)}
        row = replace(row, columns=Columns(mapping))
        return replace(row, values=row.values | {"system": system}) if system and not row.get("system") else row

    def answer(self, prompt: str, system: str | None) -> Reply:
        row = read_prompt_row(prompt)
        if row is None or not self._is_a_row(row):
            if not system:
                return self.replies([prompt])[0]
            row = Row({"text": prompt}, "PROMPT", Columns({}))
        return self.replies([self._as_trained(row, system)])[0]

    def answer_file(self, source: str, system: str | None) -> Iterator[tuple[Json, Reply]]:
        location = source if "://" in source else str(Path(source).expanduser().resolve())
        if not is_input_location(location):
            raise Failure(Reason.INVALID_SPEC, f"--file: {source} is no path, and on no claim, bucket or hub.")
        rows = find_source(DataSource(source=location), "--file", "validation", self.volumes, {}).rows(_SHAPES)
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            given = [json.loads(json.dumps(row.values, default=lambda _: None)) for row in some]
            yield from zip(given, self.replies([self._as_trained(row, system) for row in some]), strict=True)


@contextlib.contextmanager
def open_model(
    location: str, task: str | None, decoding: Decoding, volumes: dict[str, str], step: int | None = None
) -> Iterator[LoadedModel]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    use_safe_kernels()
    with tempfile.TemporaryDirectory(prefix="trainmaster-") as scratch:
        if step or is_checkpoint(location):
            export(location, step, scratch, False, volumes)
            location = scratch
        loaded = _load(locate(location.rstrip("/"), volumes), task, decoding, volumes)
        torch.seed() if decoding.seed is None else torch.manual_seed(decoding.seed)
        yield loaded


def _load(given: StoragePath, task: str | None, decoding: Decoding, volumes: dict[str, str]) -> LoadedModel:
    if not (found := find_result(given)) and (given / "config.json").exists():
        writer = Writer(load_model(given.fetch()), given.fetch(), None, None, decoding)
        return LoadedModel(writer, writer.row_format, volumes, {})
    if not found:
        raise Failure(
            Reason.MODEL_NOT_FOUND,
            f"{given.location} holds no finished run. Name a job's output.location or a model's folder, or add --step.",
        )
    run, spec, folder = found[0], Spec.model_validate(found[0].spec), found[1].fetch()
    columns = spec.data.train[0].columns if spec.data.train else {}
    if decoding.temperature and (spec.prompt_learning or spec.kind.pools):
        raise Failure(
            Reason.INVALID_SPEC, f"--temperature: the answers of task {spec.task} are not sampled. Leave it out."
        )
    if spec.prompt_learning:
        prompts = folder if found[1].name != "adapter" else (found[1].parent / "model").fetch()
        prompted = PromptedModel(prompts, load_base(spec, run, volumes))
        return LoadedModel(lambda each: [_filled_in(prompted, one, task, decoding) for one in each], None, volumes, {})
    if task:
        raise Failure(Reason.INVALID_SPEC, "--task: only a prompt-learning run has tasks. Leave it out.")
    if spec.kind.pools:
        predictor = Predictor(spec, run, volumes, folder)
        return LoadedModel(lambda each: [Reply(predictor(one)) for one in each], None, volumes, columns)
    model = load_model(folder) if (folder / "config.json").exists() else load_base(spec, run, volumes, folder)
    writer = Writer(model, folder, run.formats[0], spec.data, decoding)
    return LoadedModel(writer, writer.row_format, volumes, columns)


def _filled_in(model: PromptedModel, prompt: str | Row, task: str | None, decoding: Decoding) -> Reply:
    if not (row := prompt if isinstance(prompt, Row) else read_prompt_row(prompt)):
        raise Failure(Reason.BAD_DATA, 'PROMPT: give the fields of the template as JSON, as in {"sentence": "..."}.')
    return Reply(model.generate(row.values, task, decoding.max_tokens or 128))
