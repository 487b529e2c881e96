"""Generates the CustomResourceDefinition from the models."""

import json
from typing import Any

from pydantic import BaseModel

from trainmaster.api.base import Json
from trainmaster.api.job import GROUP, KIND, PLURAL, VERSION
from trainmaster.api.spec import Spec
from trainmaster.api.status import Status

_COLUMNS = (
    ("Phase", "string", ".status.phase", 0),
    ("Step", "integer", ".status.progress.step", 0),
    ("Loss", "number", ".status.progress.loss", 0),
    ("Tokens/s", "integer", ".status.progress.tokensPerSecond", 0),
    ("GPUs", "integer", ".status.plan.gpus", 0),
    ("ETA", "string", ".status.progress.eta", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Scores", "string", ".status.evaluation.summary", 1),
    ("Reason", "string", ".status.reason", 1),
    ("Message", "string", ".status.message", 1),
)


def _structural(schema: Json, definitions: Json, mention_defaults: bool) -> Json:
    """Rewrites JSON Schema as the subset that Kubernetes accepts."""

    def nested(inner: Json) -> Json:
        return _structural(inner, definitions, mention_defaults)

    schema = dict(schema)
    if "anyOf" in schema:
        (only,) = (option for option in schema.pop("anyOf") if option != {"type": "null"})
        return nested(only | schema)
    if "$ref" in schema:
        return nested(definitions[schema.pop("$ref").rpartition("/")[2]] | schema)

    schema.pop("title", None)
    schema.pop("propertyNames", None)
    # Defaults are described, not stored: GitOps tools then find exactly what they applied.
    default = schema.pop("default", None)
    if mention_defaults and default not in (None, {}, []):
        schema["description"] += f" Default: {default if isinstance(default, str) else json.dumps(default)}."
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in schema:
            schema[inclusive], schema[exclusive] = schema[exclusive], True
    if schema.get("maximum") == 2**63:  # implied by the type, and more than Kubernetes can represent
        del schema["maximum"], schema["exclusiveMaximum"]
    if "items" in schema:
        schema["items"] = nested(schema["items"])
    if "properties" in schema:
        schema["properties"] = {name: nested(field) for name, field in schema["properties"].items()}
    others: Any = schema.pop("additionalProperties", False)
    if others is True:
        schema["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        schema["additionalProperties"] = nested(others)
    return schema


def _schema(model: type[BaseModel], description: str, mention_defaults: bool) -> Json:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs"), mention_defaults) | {"description": description}


def spec_schema() -> Json:
    return _schema(Spec, "What to train, on what, and where the result goes.", mention_defaults=True)


def status_schema() -> Json:
    status = _schema(Status, "What has happened so far.", mention_defaults=False)
    # Flux takes an object without a status for healthy.
    return status | {"default": {"observedGeneration": -1}}


def custom_resource_definition() -> Json:
    root = {
        "description": "A TrainingJob trains a language model, and leaves it in a folder that transformers loads.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec_schema(), "status": status_schema()},
    }
    columns = [
        {"name": name, "type": kind, "jsonPath": path} | ({"priority": priority} if priority else {})
        for name, kind, path, priority in _COLUMNS
    ]
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": root},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the CRD would delete every TrainingJob, so it outlives the chart.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["tj"]},
            "versions": [version],
        },
    }
