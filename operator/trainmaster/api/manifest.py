"""Finds the TrainingJob in a file, and checks it as the API server would."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainmaster.api.base import Json, describe_errors
from trainmaster.api.documents import MAX_DEPTH, InvalidManifest, load_documents
from trainmaster.api.job import KIND, TrainingJob

MAX_MANIFEST_BYTES = 1_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


def _as_stored(value: Any, path: str = "", depth: int = 0) -> Any:
    """What the API server would keep: nulls are dropped, and 1e4 is a whole number."""
    if depth > MAX_DEPTH:
        raise InvalidManifest(f"{path[1:200]}: nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        entries = ((_as_stored(str(key), path), item) for key, item in value.items() if item is not None)
        return {key: _as_stored(item, f"{path}.{key[:64]}", depth + 1) for key, item in entries}
    if isinstance(value, list):
        return [_as_stored(item, f"{path}[{number}]", depth + 1) for number, item in enumerate(value)]
    if isinstance(value, str) and _SURROGATE.search(value):
        try:  # JSON writes an emoji as two escapes, which YAML leaves apart
            return value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError as error:
            raise InvalidManifest(f"{path[1:]}: holds half of a \\u surrogate pair. Remove it.") from error
    if isinstance(value, bytes | set):
        raise InvalidManifest(f"{path[1:]}: Kubernetes has no {type(value).__name__}. Remove its YAML tag.")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _override(document: Json, setting: str) -> None:
    path, separator, text = setting.partition("=")
    keys = re.findall(r"[^.\[\]]+", path.removeprefix("spec."))
    if not separator or not 0 < len(keys) < MAX_DEPTH:
        raise InvalidManifest(f"--set {path}: expected PATH=VALUE, as in training.maxSteps=5")
    values = load_documents(text, f"--set {path}")
    parent: Any = document
    for depth, key in enumerate(["spec", *keys]):
        index: Any = key
        if isinstance(parent, list) and key.isdecimal() and len(key) < 9 and int(key) < len(parent):
            index = int(key)
        elif not isinstance(parent, dict):
            raise InvalidManifest(f"--set {path}: spec.{'.'.join(keys[: depth - 1])} has no entry {key}")
        if depth == len(keys):
            parent[index] = values[0] if values else None
        else:
            parent = parent[index] if isinstance(parent, list) else parent.setdefault(index, {})


def validate_job(document: Json) -> TrainingJob:
    try:
        return TrainingJob.model_validate(_as_stored(document), by_alias=True, by_name=False)
    except ValidationError as error:
        raise InvalidManifest("\n".join(describe_errors(error, model=TrainingJob))) from error


def load_job(path: Path | str, settings: Sequence[str] = ()) -> TrainingJob:
    """The one TrainingJob in a file, which may hold other objects too. Each setting is `PATH=VALUE` below spec."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise InvalidManifest(f"{path}: {error.strerror}") from error
    if len(content) > MAX_MANIFEST_BYTES:
        raise InvalidManifest(f"{path}: larger than {MAX_MANIFEST_BYTES:,} bytes, so not a manifest")
    jobs = [item for item in load_documents(content, str(path)) if isinstance(item, dict) and item.get("kind") == KIND]
    if len(jobs) != 1:
        raise InvalidManifest(f"kind: {path} must hold exactly one {KIND}, and holds {len(jobs)}")
    document = _as_stored(jobs[0])
    for setting in settings:
        _override(document, setting)
    return validate_job(document)
