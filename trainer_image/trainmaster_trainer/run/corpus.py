"""Loads a job's corpus. Each source is tokenized once, into the output's cache."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.overlong import LengthLimit
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.run.reading import Loaded, fit_model, load_input, split_mock, split_rows
from trainmaster_trainer.run.resolve import ResolvedJob
from trainmaster_trainer.run.source_keys import SourceKeys
from trainmaster_trainer.run.splitting import assemble_corpus, cached_picks
from trainmaster_trainer.run.tasks import TASKS
from trainmaster_trainer.run.tokenizing import tokenized
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.tasks.base import Task


def load_corpus(
    job: ResolvedJob, output: OutputFolder, world: World, note_rows: Callable[[int], None]
) -> tuple[Corpus, ModelDescription]:
    """The model comes back as the data needs it."""
    spec, inputs = job.spec, job.identity.inputs
    task = TASKS[spec.scored_task].rows(spec, job.model)
    task.is_earlier_run = job.is_earlier_run

    keys = SourceKeys.of(job, output, world)

    def load(item: Input) -> Loaded:
        def tokenize(own: Task) -> tuple[Path, Tally]:
            key = keys.key(item, own.as_chats)
            folder, record = tokenized(own, item.entry, item.source, key, output, world, note_rows)
            return world.on_each_node(folder.fetch), Tally.model_validate(record)

        if (found := load_input(item, task, LengthLimit.of(spec, job.model), tokenize)).dataset is None:
            problem = f"all {found.tally.counts.dropped} rows were dropped: {found.tally.reasons}"
            raise Failure(Reason.BAD_DATA, f"{item.field}: {item.entry.source}: {problem}.")
        return found

    loaded, all_keys = list(map(load, inputs)), list(map(keys.key, inputs))
    model = fit_model(spec, task, job.model, loaded) if loaded else job.model
    kept_picks = None if job.is_earlier_run else partial(cached_picks, output, world, spec, all_keys)
    splits = split_mock(spec, task, loaded) if spec.data.mock else split_rows(spec, loaded, kept_picks)
    return assemble_corpus(spec, loaded, splits, task.formats, all_keys, keys.version), model
