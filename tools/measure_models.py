"""Measures the known models for which the planner has no formula: `make generate`."""

import json

import transformers

from trainmaster.api.base import Json
from trainmaster.planning.architectures import ARCHITECTURES
from trainmaster.planning.known_models import KNOWN_MODELS, MEASUREMENTS
from trainmaster_trainer.models.description import ModelDescription


def measured(config: Json) -> Json:
    described = ModelDescription(transformers.AutoConfig.for_model(**config), None, None, 0)
    return described.shape.measurement.to_json()


if __name__ == "__main__":
    unknown = {pattern: config for pattern, config in KNOWN_MODELS.items() if config["model_type"] not in ARCHITECTURES}
    lines = (f"{json.dumps(pattern)}: {json.dumps(measured(config))}" for pattern, config in unknown.items())
    MEASUREMENTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
