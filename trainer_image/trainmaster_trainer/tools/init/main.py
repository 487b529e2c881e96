"""Reads a data set, and drafts the spec that trains on it."""

from dataclasses import dataclass, replace

from trainmaster.api.base import Json
from trainmaster.api.inputs import DataSource, Model
from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.known_models import expected_shape
from trainmaster_trainer.data import pairs
from trainmaster_trainer.data.files.source import FileSource
from trainmaster_trainer.data.formats import shapes_of
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.data.sources import Source, TokenSource, find_source
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.tools.init.columns import Reading, read_sample
from trainmaster_trainer.tools.init.settings import answer_metrics, held_out_share, length_of_run, window_for
from trainmaster_trainer.tools.measure import measure

_SAMPLED = 2000
_FIELD = "spec.data.train[0]"
_SHAPES = [*shapes_of(None), *pairs.SHAPES, ("text", "label"), ("question", "answer"), ("anchor", "positive")]
# Small enough for a CPU, so that the first run needs no cluster.
_MODELS = {
    "classify": "hf://FacebookAI/roberta-base",
    "embed": "hf://sentence-transformers/all-MiniLM-L6-v2",
    "pretrain": "hf://HuggingFaceTB/SmolLM2-135M",
    "images": "hf://HuggingFaceTB/SmolVLM-256M-Instruct",
    "chat": "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
}
_SMALL_MODEL = 1e9  # parameters. Below that a whole model trains on a CPU, and the default rate is too low for it


@dataclass(frozen=True)
class _Seen:
    sample: list[Row]
    count: int
    characters: int


def _look_at(source: Source, entry: DataSource) -> _Seen:
    """The sample is spread over all rows, since a file may be sorted by its label."""
    sample, stride, count, characters = list[Row](), 1, 0, 0
    for count, row in enumerate(source.rows(_SHAPES), start=1):
        characters += sum(len(value) for value in row.values.values() if isinstance(value, str))
        if not (count - 1) % stride:
            sample.append(row)
        if len(sample) > _SAMPLED:
            sample, stride = sample[::2], 2 * stride
    if not sample:
        raise Failure(Reason.BAD_DATA, f"{entry.source} holds no rows.")
    return _Seen(sample, count, characters)


def _has_validation_split(source: Source, entry: DataSource, volumes: dict[str, str]) -> bool:
    if not (isinstance(source, FileSource) and source.selection.folder) or entry.split:
        return False
    try:
        found = find_source(entry, _FIELD, "validation", volumes, {})
    except Failure:
        return False
    return isinstance(found, FileSource) and not set(found.files) & set(source.files)


def _default_model(reading: Reading, sample: list[Row]) -> str:
    has_images = any(
        row.has("image") or row.has("images") or "'type': 'image" in str(row.values) for row in sample[:50]
    )
    return _MODELS.get(reading.task) or _MODELS["images" if has_images else "chat"]


def _parameters(source: str, volumes: dict[str, str]) -> int | None:
    try:
        model = Model(source=source)
        shape = expected_shape(model)
        if not (shape and shape.understood):
            shape = measure(model, ModelFiles("--model", source, volumes).pinned().fetch_description())
    except Failure:
        return None  # the trial of the manifest says why
    return shape.parameters if shape else None


def init(entry: DataSource, model: str | None, task: str | None, volumes: dict[str, str]) -> tuple[Json, list[str]]:
    """The spec but for its output, and notes for its reader."""
    source, stated = find_source(entry, _FIELD, "train", volumes, {}), entry.stated()
    if isinstance(source, TokenSource):
        reading, seen = Reading("pretrain", "tokens"), _Seen([], 0, 2 * source.tokens.size())
        notes = ["The tokens must be those of the model's own tokenizer."]
    else:
        seen = _look_at(source, entry)
        reading = read_sample(seen.sample, entry.columns, task)
        notes = [f"{seen.count:,} rows of {reading.kind}.", *filter(None, [reading.doubt])]
    stated |= {"columns": reading.columns} if reading.columns else {}

    is_text = reading.task == "pretrain"
    window = window_for(seen.characters)
    examples = max(1, seen.characters // 4 // window) if is_text else seen.count
    data: Json = {"train": [stated]}
    if _has_validation_split(source, entry, volumes):
        data["validation"] = [dict(stated)]
    else:
        data["validationFraction"] = held_out_share(examples)

    if not model:
        notes.append("The model is a small one, which trains on a CPU. --model names another.")
    model = model or _default_model(reading, seen.sample)
    is_large = (_parameters(model, volumes) or 0) > _SMALL_MODEL
    spec: Json = {"task": reading.task, "model": {"source": model}}
    spec |= {"lora": {}} if is_large and not is_text else {}
    spec |= {"preference": {"loss": "kto"}} if reading.is_rated else {}
    spec |= {"data": data} | ({"resources": {"gpu": {}}} if is_large else {})
    spec["training"] = length_of_run(examples) | ({"sequenceLength": window} if is_text else {})
    if reading.task in ("sft", "pretrain") and not is_large:
        spec["optimizer"] = {"learningRate": 1e-4}
    rows = [replace(row, columns=Columns(reading.columns)) for row in seen.sample]
    if reading.task == "sft" and (metrics := answer_metrics(rows)):
        spec["evaluation"] = {"generate": {"metrics": metrics}}
    return spec, notes
