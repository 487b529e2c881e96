"""Reads a job's rows in this process, by the path that training takes, and writes nothing to its output."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.layout import check_model
from trainmaster.planning.templates import check_prompt_learning
from trainmaster_trainer.data.holdout import Splits
from trainmaster_trainer.data.overlong import LengthLimit
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.cache import find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.run.identity import Identity
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.run.locating import find_identity
from trainmaster_trainer.run.reading import Loaded, datasets_of, fit_model, load_input, main_role, split_rows
from trainmaster_trainer.run.source_keys import READING_VERSION, SourceKeys
from trainmaster_trainer.run.tasks import TASKS
from trainmaster_trainer.storage.digests import Stamps
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.blocks import prepare_here

Rows = tuple[ModelDescription, list[Loaded], Splits | None]  # there are no splits if a source has no row left


def rows_as_trained(spec: Spec, volumes: dict[str, str]) -> contextlib.AbstractContextManager[Rows]:
    if spec.data.mock:
        raise Failure(Reason.INVALID_SPEC, "spec.data.mock: random tokens have no text to show.")
    return read_rows(spec, find_identity(spec, volumes, {}, Stamps()))


@contextlib.contextmanager
def read_rows(spec: Spec, identity: Identity, prepared: StoragePath | None = None) -> Iterator[Rows]:
    """`prepared`: an output whose cache may hold them."""
    model = identity.describe(spec)
    check_prompt_learning(spec, model.length_limit)
    check_model(spec, model.shape)
    task = TASKS[spec.scored_task].rows(spec, model)
    identity.describe_reference(spec, model)
    keys = SourceKeys(READING_VERSION, identity.tokenizing_settings(spec, model), False, spec.sources_for_functions)
    with tempfile.TemporaryDirectory(prefix="trainmaster-") as scratch:

        def tokenize(item: Input, own: Task) -> tuple[Path, Tally]:
            if prepared and (found := find_cached(OutputFolder(prepared, writer=0), keys.key(item, own.as_chats))):
                return found[0].fetch(), Tally.model_validate(found[1])
            folder = Path(tempfile.mkdtemp(dir=scratch))
            return folder, prepare_here(own, item.entry, item.source, folder)

        loaded = [
            load_input(item, task, LengthLimit.of(spec, model), partial(tokenize, item)) for item in identity.inputs
        ]
        model = fit_model(spec, task, model, loaded) if datasets_of(loaded, main_role(spec)) else model
        has_all = all(each.dataset is not None for each in loaded)
        yield model, loaded, split_rows(spec, loaded, lambda pick: pick()) if has_all else None
