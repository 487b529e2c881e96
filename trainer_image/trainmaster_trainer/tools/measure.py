"""Sizes a model, and counts a job's rows, for `trainmaster plan`."""

from pathlib import Path

import transformers

from trainmaster.api.inputs import Model
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.plan import Planner
from trainmaster.planning.shapes import Shape
from trainmaster_trainer.models.config import load_config
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.run.counting import MOST_COUNTED, count_rows
from trainmaster_trainer.run.locating import find_identity
from trainmaster_trainer.run.planning import planner_for, with_rows
from trainmaster_trainer.run.source_keys import READING_VERSION
from trainmaster_trainer.run.splitting import assemble_corpus
from trainmaster_trainer.storage.digests import Digests, Stamps
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.tools.local_rows import read_rows


def measure(model: Model, folder: Path) -> Shape | None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    described = ModelDescription(load_config(model, folder)[0], None, None, 0)
    described.check_builds(model.config)
    return described.shape


def planner_with_rows(spec: Spec, volumes: dict[str, str], prepared: str | None) -> Planner:
    """As preparation would make it. `prepared`: an output whose cache may hold the tokens. Nothing is written there."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    root = locate(prepared, volumes) if prepared else None
    identity = find_identity(spec, volumes, {}, Digests.kept_in(root) if root else Stamps())
    with read_rows(spec, identity, root) as (model, loaded, splits):
        if splits is None:
            raise Failure(Reason.BAD_DATA, "spec.data: a source has no row left. `trainmaster preview` says why.")
        as_adapted = spec.model_copy(update={"lora": getattr(identity.adapter(spec, model), "settings", None)})
        reference = identity.describe_reference(spec, model)
        planner = planner_for(as_adapted, model, reference, Hardware.stated(spec.resources))
        corpus = assemble_corpus(spec, loaded, splits, [], [], READING_VERSION)
        return with_rows(planner, corpus, count_rows(spec, model, planner.verdict().plan, corpus, MOST_COUNTED))
