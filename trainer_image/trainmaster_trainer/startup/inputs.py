"""Finds a job's data, has it prepared once, and splits it for training and validation."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import DataCounts, RowCounts
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.files.folders import NOT_DATA
from trainmaster_trainer.data.files.source import FileSource
from trainmaster_trainer.data.order import Blend, Joined, Shuffled, Subset
from trainmaster_trainer.data.sources import Source, find_source
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.cache import find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.record import find_run
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.startup.tokenizing import tokenized
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.pretraining import Pretraining
from trainmaster_trainer.training.corpus import Corpus

READING_VERSION = 3  # raise it when the same rows would be tokenized or stored differently


@dataclass(frozen=True)
class Input:
    role: str  # train or validation
    field: str
    entry: DataSource
    source: Source
    contents: dict[str, str]

    @property
    def left_out(self) -> dict[str, str]:
        """Files of its folder that are not read, with the reason."""
        files = self.source.selection.left_out if isinstance(self.source, FileSource) else {}
        return {file.location: reason for file, reason in files.items()}

    def warnings(self, tally: Tally, others: list["Input"]) -> list[str]:
        field, read = self.field.removeprefix("spec."), {name for other in others for name in other.contents}
        # Whoever names a split expects the others to be left out.
        expected = (NOT_DATA, *(["of the split"] if self.entry.split else []))
        lost = [
            f"{name} ({why})"
            for name, why in self.left_out.items()
            if name not in read and not why.startswith(expected)
        ]
        return tally.warnings(field) + [f"{field}: {len(lost)} files are left out: {', '.join(lost[:10])}."] * bool(
            lost
        )


def find_inputs(spec: Spec, volumes: dict[str, str], pins: dict[str, str]) -> list[Input]:
    inputs = []
    for role, entries in (("train", spec.data.train), ("validation", spec.data.validation)):
        for index, entry in enumerate(entries or ()):
            field = f"spec.data.{role}[{index}]"
            entry = entry.model_copy(update={"format": entry.format or spec.data.format})
            try:
                source = find_source(entry, field, role, volumes, pins)
                inputs.append(Input(role, field, entry, source, source.contents()))
            except PermissionError as error:
                raise Failure(
                    Reason.BAD_CREDENTIALS,
                    f"{field}.source: {entry.source} may not be read ({error}). Check its permissions.",
                ) from error
    return inputs


def load_corpus(
    spec: Spec,
    task: Task,
    model: ModelDescription,
    inputs: list[Input],
    recipe: object,
    output: OutputFolder,
    world: World,
    note_rows: Callable[[int], None],
) -> tuple[Corpus, ModelDescription]:
    """`recipe` is all else that decides how rows become tokens. The model comes back as the data needs it."""
    datasets: dict[str, list[Dataset]] = {"train": [], "validation": [], "test": []}
    version = world.on_leader(lambda: _reading_of(output, inputs, recipe))
    counts, warnings, keys = dict[str, RowCounts](), [], [_cache_key(item, recipe, version) for item in inputs]
    for item, key in zip(inputs, keys, strict=True):
        dataset, tally = _load_input(item, task, key, output, world, note_rows)
        datasets[item.role].append(dataset)
        total = counts.get(item.role, RowCounts()).model_dump()
        counts[item.role] = RowCounts(**{name: total[name] + getattr(tally.counts, name) for name in total})
        warnings += item.warnings(tally, inputs)
    model = task.model_for(model, datasets["train"], datasets["validation"])
    if spec.data.mock:
        assert isinstance(task, Pretraining)
        datasets["train"].append(task.mock())

    training, weights = spec.training, [entry.weight for entry in spec.data.train or () if entry.weight]
    # Neighbouring sequences share documents, so pre-training holds out the end of each source, not a random part.
    by_source = spec.kind.reads_documents
    parts: list[Dataset] = datasets["train"] if weights or by_source else [Joined(datasets["train"])]
    for role, fraction in (("test", spec.data.test_fraction), ("validation", spec.data.validation_fraction)):
        if fraction:
            # Both fractions are of the whole, though the test part is gone when the validation part is taken.
            share = fraction if role == "test" else fraction / (1 - (spec.data.test_fraction or 0))
            splits = [
                _split(part, share, None if by_source else derive_seed(training.seed, role), role) for part in parts
            ]
            parts, datasets[role] = [kept for kept, _ in splits], [held for _, held in splits]

    streams = [
        Shuffled(part, training.seed + number) for number, part in enumerate(parts if weights else [Joined(parts)])
    ]
    train = Blend(streams, weights or [1])
    validation, test = (_sample(datasets[role], spec.evaluation.max_examples) for role in ("validation", "test"))
    total_examples = (
        training.max_steps * training.global_batch_size
        if training.max_steps
        else (training.epochs or 1) * train.epoch_size
    )
    batch_size = training.global_batch_size
    generate = spec.evaluation.generate if spec.kind.has_answers else None
    to_answer = _sample(datasets["validation"], generate.max_examples) if generate else None
    corpus = Corpus(
        train,
        validation,
        test,
        DataCounts(**counts),
        batch_size,
        total_examples,
        task.formats,
        keys,
        warnings,
        to_answer,
        version,
    )
    return corpus, model


def _split(dataset: Dataset, share: float, seed: int | None, role: str) -> tuple[Dataset, Dataset]:
    kept = len(dataset) - max(1, round(share * len(dataset)))
    if kept < 1:
        raise Failure(
            Reason.BAD_DATA, f"spec.data.{role}Fraction: of {len(dataset)} examples none is left to train on. Lower it."
        )
    return Subset(dataset, 0, kept, seed), Subset(dataset, kept, len(dataset), seed)


def _sample(datasets: list[Dataset], most: int | None) -> Dataset | None:
    whole = Joined(datasets)
    if most and most < len(whole):
        return Subset(whole, 0, most, derive_seed("validation"))
    return whole if datasets else None


def _reading_of(output: OutputFolder, inputs: list[Input], recipe: object) -> int:
    """A run that has trained keeps the tokens that it began with, for as long as its cache holds them."""
    earlier = find_run(output.root)
    version = earlier.get("reading", READING_VERSION) if earlier.get("history") else READING_VERSION
    is_kept = version == READING_VERSION or all(
        find_cached(output, _cache_key(each, recipe, version)) for each in inputs
    )
    return version if is_kept else READING_VERSION


def _cache_key(item: Input, recipe: object, version: int) -> str:
    entry = item.entry.model_dump(exclude={"weight"}, exclude_defaults=True)
    identity = json.dumps([version, recipe, entry, item.contents], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _load_input(
    item: Input, task: Task, key: str, output: OutputFolder, world: World, note_rows: Callable[[int], None]
) -> tuple[Dataset, Tally]:
    folder, record = tokenized(task, item.entry, item.source, key, output, world, note_rows)
    tally = Tally.model_validate(record)
    if not tally.kept:
        problem = (
            f"all {tally.counts.dropped} rows were dropped: {tally.reasons}" if tally.drops else "it holds no rows"
        )
        raise Failure(Reason.BAD_DATA, f"{item.field}: {item.entry.source}: {problem}.")
    return task.open(item.entry, item.source, world.on_each_node(folder.fetch)), tally
