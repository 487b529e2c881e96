"""Finds the TrainingJob in a file, and checks it as the API server would."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainmaster.api.base import Json, describe_errors
from trainmaster.api.documents import MAX_DEPTH, InvalidManifest, load_documents
from trainmaster.api.fields import keys_of, set_field
from trainmaster.api.job import KIND, TrainingJob
from trainmaster.api.reasons import Failure
from trainmaster.api.trials import trials_of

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
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


def _override(document: Json, setting: str) -> None:
    path, separator, text = setting.partition("=")
    if not separator or not 0 < len(keys_of(path)) < MAX_DEPTH:
        raise InvalidManifest(f"--set {path}: expected PATH=VALUE, as in training.maxSteps=5")
    values = load_documents(text, f"--set {path}")
    try:
        set_field(document.setdefault("spec", {}), path, values[0] if values else None)
    except LookupError as error:
        raise InvalidManifest(f"--set {path}: {error}") from error


def with_settings(document: Json, settings: Sequence[str]) -> Json:
    """A copy, after each `PATH=VALUE`."""
    document = _as_stored(document)
    for setting in settings:
        _override(document, setting)
    return _as_stored(document)


def validate_job(document: Json) -> TrainingJob:
    try:
        job = TrainingJob.model_validate(_as_stored(document), by_alias=True, by_name=False)
        trials_of(job.spec)
    except ValidationError as error:
        raise InvalidManifest("\n".join(describe_errors(error, model=TrainingJob))) from error
    except Failure as failure:
        raise InvalidManifest(failure.message) from failure
    return job


def read_bounded(path: Path | str, kind: str) -> bytes:
    """`kind`: what the file should be, for the message."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise InvalidManifest(f"{path}: {error.strerror}") from error
    if len(content) > MAX_MANIFEST_BYTES:
        raise InvalidManifest(f"{path}: larger than {MAX_MANIFEST_BYTES:,} bytes, so not a {kind}")
    return content


def _documents_in(path: Path | str) -> list[Json]:
    found = load_documents(read_bounded(path, "manifest"), str(path))
    return [_as_stored(item) for item in found if isinstance(item, dict) and item.get("kind") == KIND]


def _name_in(document: Json) -> str:
    return str(metadata.get("name")) if isinstance(metadata := document.get("metadata"), dict) else ""


def load_jobs(path: Path | str, settings: Sequence[str] = ()) -> list[TrainingJob]:
    """The TrainingJobs of a file, which may hold other objects too.

    Each setting is `PATH=VALUE` below spec, for all jobs, or `NAME:PATH=VALUE` for one.
    """
    if not (documents := _documents_in(path)):
        raise InvalidManifest(f"kind: {path} must hold at least one {KIND}")
    names, jobs = list(map(_name_in, documents)), []
    for name in (name for name in names if names.count(name) > 1):
        raise InvalidManifest(f"metadata.name: {path} has two jobs called {name[:253]}. Rename one.")
    for setting in settings:
        only = re.match(r"([^=:]*):", setting)
        if only and only[1] not in names:
            raise InvalidManifest(f"--set {only[0]}: {path} has no such job. It has {', '.join(names)[:600]}.")
        for document in [documents[names.index(only[1])]] if only else documents:
            _override(document, setting[only.end() :] if only else setting)
    for name, document in zip(names, documents, strict=True):
        try:
            jobs.append(validate_job(document))
        except InvalidManifest as problems:
            raise InvalidManifest(f"In job {name[:253]}:\n" * (len(names) > 1) + str(problems)) from problems
    return jobs


def load_job(path: Path | str, settings: Sequence[str] = ()) -> TrainingJob:
    """The one TrainingJob in a file."""
    if len(jobs := load_jobs(path, settings)) != 1:
        raise InvalidManifest(f"kind: {path} must hold exactly one {KIND}, and holds {len(jobs)}")
    return jobs[0]
