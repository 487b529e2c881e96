"""Makes a job's corpus of its tokenized sources: what is held out, and in which order the rest is trained on."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import DataCounts, RowCounts
from trainmaster.api.spec import Spec
from trainmaster.planning.cost import examples_of
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.holdout import Picks, Splits
from trainmaster_trainer.data.order import Blend, Joined, NamedSets, Picked, Shuffled, Subset
from trainmaster_trainer.output.cache import cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.run.reading import Loaded, warnings_of
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.runtime.world import World


def cached_picks(output: OutputFolder, world: World, spec: Spec, keys: list[str], pick: Callable[[], Picks]) -> Picks:
    def build(folder: Path) -> Json:
        arrays: Json = pick()
        with (folder / "rows").open("wb") as file:
            np.savez(file, **arrays)
        return {}

    key = digest(keys, (spec.data.to_json(), spec.training.seed))
    folder, _ = world.on_leader(lambda: cached(output, key, build))
    return dict(np.load(io.BytesIO(world.on_each_node((folder / "rows").fetch).read_bytes())))


def assemble_corpus(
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
        validation=_sample_of_each_set(validation, loaded, spec.evaluation.max_examples),
        test=_sample(splits.held_out.get("test"), spec.evaluation.max_examples),
        counts=DataCounts(**counts),
        batch_size=training.global_batch_size,
        total_examples=examples_of(spec, train.epoch_size) if spec.kind.trains else 0,
        formats=formats,
        keys=keys,
        warnings=warnings_of(loaded, splits),
        to_answer=_sample_of_each_set(validation, loaded, generate.max_examples) if generate else None,
        reading=version,
        columns=list(dict.fromkeys(name for each in loaded for name in each.tally.used_columns)),
        held_out_key=digest(sources, draw, len(validation or ()), spec.evaluation.max_examples),
    )


def _sample(dataset: Dataset | None, most: int | None) -> Dataset | None:
    return Subset(dataset, 0, most, derive_seed("validation")) if dataset and most and most < len(dataset) else dataset


def _sample_of_each_set(validation: Dataset | None, loaded: list[Loaded], most: int | None) -> Dataset | None:
    sources = [each for each in loaded if each.item.role == "validation" and each.dataset is not None]
    if not (validation and any(each.item.entry.name for each in sources)):
        return _sample(validation, most)
    names = np.repeat([each.item.entry.name or "" for each in sources], [len(each.dataset) for each in sources])
    kept = names[validation.indices] if isinstance(validation, Picked) else names  # those that training lacks
    sets = {}
    for name in dict.fromkeys(names.tolist()):
        if own := _sample(Picked(validation, np.flatnonzero(kept == name)), most):
            sets[name] = own
        elif name:
            raise Failure(
                Reason.BAD_DATA,
                f"spec.data.validation: all rows of set {name} are also in data.train. Name other rows, or set "
                "data.allowOverlap: true.",
            )
    return NamedSets(sets)
