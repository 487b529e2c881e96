"""Has a job's rows tokenized once, into the output's cache, and makes its corpus of them."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import DataCounts, RowCounts
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.holdout import Picks, Splits, hold_out
from trainmaster_trainer.data.order import Blend, Joined, Shuffled, Subset
from trainmaster_trainer.data.overlong import LengthLimit
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.cache import cached, find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.run.reading import Loaded, datasets_of, fit_model, load_input, split_rows, warnings_of
from trainmaster_trainer.run.resolve import ResolvedJob
from trainmaster_trainer.run.tasks import TASKS
from trainmaster_trainer.run.tokenizing import tokenized
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.pretraining import Pretraining

READING_VERSION = 3  # raise it when the same rows would be tokenized or stored differently


def load_corpus(
    job: ResolvedJob, output: OutputFolder, world: World, note_rows: Callable[[int], None]
) -> tuple[Corpus, ModelDescription]:
    """The model comes back as the data needs it."""
    spec, inputs, settings = job.spec, job.identity.inputs, job.identity.tokenizing_settings(job.spec, job.model)
    task = TASKS[spec.task].rows(spec, job.model)
    task.is_earlier_run = job.is_earlier_run

    def key_of(item: Input, version: int, as_chats: bool = False) -> str:
        entry = item.entry.model_dump(exclude={"weight"}, exclude_defaults=True)
        rules = (("as chats", as_chats), ("as before", job.is_earlier_run and version == READING_VERSION))
        return digest(version, settings, entry, item.contents, *(name for name, holds in rules if holds))

    # A run that has trained keeps the tokens that it began with, for as long as its cache holds them.
    version = job.earlier.reading if job.earlier and job.is_earlier_run else READING_VERSION
    if version != READING_VERSION and not world.on_leader(
        lambda: all(find_cached(output, key_of(each, version)) for each in inputs)
    ):
        version = READING_VERSION

    def load(item: Input) -> Loaded:
        def tokenize(own: Task) -> tuple[Path, Tally]:
            key = key_of(item, version, own.as_chats)
            folder, record = tokenized(own, item.entry, item.source, key, output, world, note_rows)
            return world.on_each_node(folder.fetch), Tally.model_validate(record)

        if (found := load_input(item, task, LengthLimit.of(spec, job.model), tokenize)).dataset is None:
            problem = f"all {found.tally.counts.dropped} rows were dropped: {found.tally.reasons}"
            raise Failure(Reason.BAD_DATA, f"{item.field}: {item.entry.source}: {problem}.")
        return found

    loaded, keys = list(map(load, inputs)), [key_of(item, version) for item in inputs]
    model = fit_model(spec, task, job.model, loaded) if loaded else job.model
    if spec.data.mock:
        assert isinstance(task, Pretraining)
        splits = hold_out([task.mock()], datasets_of(loaded, "validation"), spec, {})
    else:
        how = spec.data.to_json(), spec.training.seed
        kept_picks = None if job.is_earlier_run else lambda pick: _cached_picks(output, world, digest(keys, how), pick)
        splits = split_rows(spec, loaded, kept_picks)
    return _corpus(spec, loaded, splits, task.formats, keys, version), model


def _cached_picks(output: OutputFolder, world: World, key: str, pick: Callable[[], Picks]) -> Picks:
    def build(folder: Path) -> Json:
        arrays: Json = pick()
        with (folder / "rows").open("wb") as file:
            np.savez(file, **arrays)
        return {}

    folder, _ = world.on_leader(lambda: cached(output, key, build))
    return dict(np.load(io.BytesIO(world.on_each_node((folder / "rows").fetch).read_bytes())))


def _corpus(
    spec: Spec, loaded: list[Loaded], splits: Splits, formats: list[str], keys: list[str], version: int
) -> Corpus:
    training, weights = spec.training, [entry.weight for entry in spec.data.train or () if entry.weight]
    parts = splits.train if weights else [Joined(splits.train)]
    train = Blend([Shuffled(part, training.seed + number) for number, part in enumerate(parts)], weights or [1])
    counts: dict[str, RowCounts] = {}
    for each in loaded:
        total = counts.get(each.item.role, RowCounts()).model_dump()
        counts[each.item.role] = RowCounts(**{name: total[name] + getattr(each.tally.counts, name) for name in total})
    if own := counts.get("validation"):
        own.kept, own.dropped = (
            own.kept - splits.seen.get("validation", 0),
            own.dropped + splits.seen.get("validation", 0),
        )
    validation, generate = (
        splits.held_out.get("validation"),
        spec.evaluation.generate if spec.kind.has_answers else None,
    )
    # Two runs validate on the same rows if they draw as many from the same sources in the same way.
    drawn_from = [each.item for each in loaded if (each.item.role == "validation") == bool(spec.data.validation)]
    draw = None if spec.data.validation else (spec.data.validation_fraction, spec.data.test_fraction, training.seed)
    sources = [(sorted(each.contents.values()), each.entry.split, each.entry.columns) for each in drawn_from]
    return Corpus(
        train=train,
        validation=_sample(validation, spec.evaluation.max_examples),
        test=_sample(splits.held_out.get("test"), spec.evaluation.max_examples),
        counts=DataCounts(**counts),
        batch_size=training.global_batch_size,
        total_examples=(training.max_steps or 0) * training.global_batch_size
        or (training.epochs or 1) * train.epoch_size,
        formats=formats,
        keys=keys,
        warnings=warnings_of(loaded, splits),
        to_answer=_sample(validation, generate.max_examples) if generate else None,
        reading=version,
        held_out_key=digest(sources, draw, len(validation or ()), spec.evaluation.max_examples),
    )


def _sample(dataset: Dataset | None, most: int | None) -> Dataset | None:
    return Subset(dataset, 0, most, derive_seed("validation")) if dataset and most and most < len(dataset) else dataset
