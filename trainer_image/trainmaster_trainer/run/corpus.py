"""Loads a job's corpus. Each source is tokenized once, into the output's cache."""

from collections.abc import Callable
from pathlib import Path

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.holdout import hold_out
from trainmaster_trainer.data.overlong import LengthLimit
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.cache import find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.run.reading import Loaded, datasets_of, fit_model, load_input, split_rows
from trainmaster_trainer.run.resolve import ResolvedJob
from trainmaster_trainer.run.splitting import assemble_corpus, cached_picks
from trainmaster_trainer.run.tasks import TASKS
from trainmaster_trainer.run.tokenizing import tokenized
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
        kept_picks = None if job.is_earlier_run else lambda pick: cached_picks(output, world, digest(keys, how), pick)
        splits = split_rows(spec, loaded, kept_picks)
    return assemble_corpus(spec, loaded, splits, task.formats, keys, version), model
