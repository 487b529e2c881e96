"""Sizes a model for `trainmaster plan`."""

from pathlib import Path

import transformers

from trainmaster.api.inputs import Model
from trainmaster.planning.shapes import Shape
from trainmaster_trainer.models.config import load_config
from trainmaster_trainer.models.description import ModelDescription


def measure(model: Model, folder: Path) -> Shape | None:
    transformers.logging.set_verbosity_error()
    described = ModelDescription(load_config(model, folder)[0], None, None, 0)
    described.check_builds(model.config)
    return described.shape
