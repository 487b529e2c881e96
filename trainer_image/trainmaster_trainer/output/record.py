"""run.json: which run a folder holds, and which settings trained which of its steps."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Iterator

from pydantic import ValidationError

from trainmaster.api.base import Json, Record
from trainmaster.api.identity import differences
from trainmaster.api.inputs import ProblemType
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.output.migrations import migrated
from trainmaster_trainer.storage.layout import CHECKPOINT, EXPORTS, NEXT_EXPORT, has_had_a_writer
from trainmaster_trainer.storage.markers import FORMAT_VERSION, MARKER, read_marker, read_versioned
from trainmaster_trainer.storage.paths import StoragePath

_NEW_FOLDER = "give output.location a new folder. Nothing was touched."
_LONGEST_LINEAGE = 20


class Settings(Record):
    """What steps are trained with."""

    spec: Json = {}
    plan: Json = {}
    max_steps: int | None = None
    schedule: Json | None = None
    libraries: Json | None = None

    def settings(self) -> Json:
        return {name: getattr(self, name) for name in Settings.model_fields}


class HistoryEntry(Settings):
    first_step: int


class Ancestor(Record):
    """A run whose result another began with."""

    output: str
    task: str
    step: int
    base: str | None = None
    data: list[str] = []


class FromRows(Record):
    """What the rows decided of the model, so that a checkpoint can be exported without them."""

    labels: list[str] | None = None
    problem_type: ProblemType | None = None
    cuts_inputs: bool = False
    turns_thinking_on: bool = False


class RunRecord(Settings):
    """Its own settings are those of the last entry of its history."""

    fingerprint: Json
    history: list[HistoryEntry] = []
    id: str | None = None
    began_in_format: int = FORMAT_VERSION
    reading: int  # the version of the rules by which its rows became tokens
    pins: dict[str, str] = {}  # hub branch -> the commit that it had when the run began
    digests: dict[str, str] | None = None  # of whole files, where the fingerprint has only samples of them
    data: Json | None = None
    formats: list[str] = []
    from_rows: FromRows | None = None
    lineage: list[Ancestor] | None = None  # oldest first
    job: str = ""  # the UID of the TrainingJob that lost_steps belongs to
    lost_steps: int = 0
    # A spec and a card, and what has failed under them, which later launches do not try again.
    planned_for: str | None = None
    steps_down: int | None = None
    compile_failure: str | None = None
    needs_source: bool | None = None  # a checkpoint lacks weights that the export needs
    evaluation: Json | None = None
    published: Json | None = None
    result: Json | None = None
    progress: Json | None = None
    warnings: list[str] | None = None
    writer: int | None = None  # only in a marker's copy

    def history_up_to(self, step: int) -> list[HistoryEntry]:
        return [entry for entry in self.history if entry.first_step <= step]


def _parsed(record: Json, version: int) -> RunRecord | None:
    try:
        return RunRecord.model_validate(migrated(record, version))
    except ValidationError:
        return None


def run_in(marker: Json) -> RunRecord | None:
    """The copy in the marker of a checkpoint or an export. Format version 1 has none."""
    return _parsed(marker["run"], marker.get("formatVersion", FORMAT_VERSION)) if marker.get("run") else None


def _result_folders(root: StoragePath) -> Iterator[StoragePath]:
    yield from (folder for folder in (root / "checkpoints").children() if CHECKPOINT.fullmatch(folder.name))
    yield from (folder for folder in root.children() if folder.name in EXPORTS or NEXT_EXPORT.fullmatch(folder.name))


def has_results(root: StoragePath) -> bool:
    return any((folder / MARKER).exists() for folder in _result_folders(root))


def markers_of(root: StoragePath) -> list[Json]:
    """Of all checkpoints and exports."""
    return list(filter(None, map(read_marker, _result_folders(root))))


def stored_run(root: StoragePath) -> RunRecord | None:
    record = read_versioned(root / "run.json")
    return _parsed(record, record["formatVersion"]) if record else None


def find_run(root: StoragePath) -> RunRecord | None:
    """run.json, or if that is lost, the newest copy that a checkpoint or an export holds."""
    if stored := stored_run(root):
        return stored
    return max(filter(None, map(run_in, markers_of(root))), key=lambda copy: copy.writer or 0, default=None)


def run_id(root: StoragePath, earlier: RunRecord | None, fingerprint: Json, job: str) -> str:
    """Drawn when a run begins. A job that failed before it had trained leaves its id to no other."""
    if not (earlier and earlier.fingerprint == fingerprint and (earlier.history or earlier.job == job)):
        return secrets.token_hex(8)
    # Records without an id are known to their trackers by this one.
    return earlier.id or hashlib.sha256(json.dumps([root.location, fingerprint]).encode()).hexdigest()[:16]


def check_same_run(root: StoragePath, earlier: RunRecord | None, fingerprint: Json) -> None:
    """A folder without results can be taken over: an earlier job may have failed on a typing mistake."""
    if (root / "sweep.json").exists() and has_had_a_writer(root) and (root / "trials").children():
        raise Failure(Reason.OUTPUT_CONFLICT, f"{root.location} holds a sweep. Put spec.sweep back, or {_NEW_FOLDER}")
    if not earlier:
        if taken := next(not_provably_ours(root), None):
            raise Failure(
                Reason.OUTPUT_CONFLICT,
                f"{taken.location} exists, but no run.json says that it is Trainmaster's. Move it, or {_NEW_FOLDER}",
            )
    elif (changed := differences(earlier.fingerprint, fingerprint)) and has_results(root):
        raise different_run(root, changed)


def different_run(root: StoragePath, changed: str) -> Failure:
    return Failure(
        Reason.OUTPUT_CONFLICT, f"{root.location} holds a different run: {changed}. Undo the change, or {_NEW_FOLDER}"
    )


def not_provably_ours(root: StoragePath) -> Iterator[StoragePath]:
    yield from (folder for folder in _result_folders(root) if (folder / MARKER).exists())
    if not has_had_a_writer(root):
        yield from (root / name for name in (*EXPORTS, "checkpoints") if (root / name).children())
        yield from (root / name for name in ("run.json", "metrics.jsonl", "compiled.bin") if (root / name).exists())


def lineage_of(folder: StoragePath) -> list[Ancestor] | None:
    """The runs that made a model or an adapter, if Trainmaster did."""
    if not (run := run_in(marker := read_marker(folder) or {})):
        return None
    with contextlib.suppress(LookupError, TypeError, ValidationError):
        spec = run.spec
        own = Ancestor(
            output=spec["output"]["location"],
            task=spec["task"],
            step=marker["weightsStep"],
            base=spec["model"].get("source") or spec["model"].get("preset"),
            data=[each["source"] for each in spec["data"].get("train", ())[:8]],
        )
        return [*(run.lineage or ())[-_LONGEST_LINEAGE:], own]
    return None
