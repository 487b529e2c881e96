"""run.json: which run a folder holds, and which settings trained which of its steps."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.identity import differences
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.storage.layout import CHECKPOINT, EXPORTS, NEXT_EXPORT, has_had_a_writer
from trainmaster_trainer.storage.markers import MARKER, read_marker, read_versioned, write_versioned
from trainmaster_trainer.storage.paths import StoragePath

# What an entry of `history` holds besides its first step. The last entry's are repeated at the top.
_SETTINGS = ("spec", "plan", "maxSteps", "schedule", "libraries")
_OF_A_RESULT = ("result", "progress", "warnings")
_NEW_FOLDER = "give output.location a new folder. Nothing was touched."


def _result_folders(root: StoragePath) -> Iterator[StoragePath]:
    yield from (folder for folder in (root / "checkpoints").children() if CHECKPOINT.fullmatch(folder.name))
    yield from (folder for folder in root.children() if folder.name in EXPORTS or NEXT_EXPORT.fullmatch(folder.name))


def has_results(root: StoragePath) -> bool:
    return any((folder / MARKER).exists() for folder in _result_folders(root))


def _stored(root: StoragePath) -> Json | None:
    record = read_versioned(root / "run.json")
    return record if record and isinstance(record.get("fingerprint"), dict) else None


def find_run(root: StoragePath) -> Json:
    """run.json, or if that is lost, the newest copy that a checkpoint or an export holds. Empty if there is none."""
    if record := _stored(root):
        return _with_history(record)
    copies = [marker["run"] for folder in _result_folders(root) if "run" in (marker := read_marker(folder) or {})]
    return max(copies, key=lambda copy: copy["writer"], default={})


def _with_history(record: Json) -> Json:
    """The first release kept only its last launch's settings."""
    return {"history": [{"firstStep": 1} | {key: record[key] for key in _SETTINGS if key in record}]} | record


def history_up_to(record: Json, step: int) -> list[Json]:
    return [entry for entry in record.get("history", ()) if entry["firstStep"] <= step]


def run_id(root: StoragePath, earlier: Json, fingerprint: Json, job: str) -> str:
    """Drawn when a run begins. A job that failed before it had trained leaves its id to no other."""
    if earlier.get("fingerprint") != fingerprint or not (earlier["history"] or earlier.get("job") == job):
        return secrets.token_hex(8)
    # Records without an id are known to their trackers by this one.
    return earlier.get("id") or hashlib.sha256(json.dumps([root.location, fingerprint]).encode()).hexdigest()[:16]


def check_same_run(root: StoragePath, earlier: Json, fingerprint: Json) -> None:
    """A folder without results can be taken over: an earlier job may have failed on a typing mistake."""
    if not earlier:
        if taken := next(_not_provably_ours(root), None):
            raise Failure(
                Reason.OUTPUT_CONFLICT,
                f"{taken.location} exists, but no run.json says that it is Trainmaster's. Move it, or {_NEW_FOLDER}",
            )
    elif (changed := differences(earlier["fingerprint"], fingerprint)) and has_results(root):
        raise Failure(
            Reason.OUTPUT_CONFLICT,
            f"{root.location} holds a different run: {changed}. Undo the change, or {_NEW_FOLDER}",
        )


def _not_provably_ours(root: StoragePath) -> Iterator[StoragePath]:
    yield from (folder for folder in _result_folders(root) if (folder / MARKER).exists())
    if not has_had_a_writer(root):
        yield from (root / name for name in (*EXPORTS, "checkpoints") if (root / name).children())
        yield from (root / name for name in ("run.json", "metrics.jsonl", "compiled.bin") if (root / name).exists())


@dataclass
class RunRecord:
    """Alike on all ranks. Only rank 0 calls `write`."""

    output: OutputFolder
    content: Json
    launch: Json  # what this launch would record, once it has trained a step
    warn: Callable[[str], None]

    @classmethod
    def of(cls, output: OutputFolder, earlier: Json, launch: Json, warn: Callable[[str], None]) -> "RunRecord":
        is_same_run = earlier.get("history") and earlier["fingerprint"] == launch["fingerprint"]
        return cls(output, dict(earlier) if is_same_run else launch | {"history": []}, launch, warn)

    def vouches_for(self, marker: Json) -> bool:
        """Whether an export's steps are still the run's, and have not been trained again in another way."""
        step = marker["step"]
        return history_up_to(marker.get("run", self.content), step) == history_up_to(self.content, step)

    def rewind(self, step: int, copy: Json | None = None) -> None:
        """Forgets what came after this step. `copy`: the record as that step's checkpoint holds it."""
        history = history_up_to(copy or self.content, step)
        settings = {key: value for entry in history[-1:] for key, value in entry.items() if key != "firstStep"}
        self.content = self.content | settings | {"history": history}

    def note_training(self, step: int) -> None:
        history, settings = self.content["history"], {key: self.launch[key] for key in _SETTINGS}
        if not history or history[-1] | {"firstStep": 0} != settings | {"firstStep": 0}:
            history = [*history, {"firstStep": step} | settings]
        self.content = self.launch | {"history": history}

    def unused_settings(self) -> str:
        """Where this launch's spec differs from the one that trained last, in what would change the weights."""

        def flat(record: Json) -> Json:
            sections = {name: record["spec"].get(name, {}) for name in ("optimizer", "training")}
            return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}

        return differences(flat(self.content), flat(self.launch))

    def copy(self) -> Json:
        """For a marker."""
        return {key: value for key, value in self.content.items() if key not in _OF_A_RESULT} | {
            "writer": self.output.writer
        }

    def write(self, **more: object) -> None:
        self.content = {key: value for key, value in (self.content | more).items() if key != "writer"}
        file, stored = self.output.root / "run.json", _stored(self.output.root)
        if stored and {"formatVersion": stored["formatVersion"]} | self.content == _with_history(stored):
            return
        self.output.check_lock()
        if stored is None and file.exists():
            file.move_to(kept := self.output.name_beside(file, "damaged"))
            self.warn(f"{file.location} was damaged, and has been rebuilt. What it held is in {kept.name}.")
        write_versioned(file, self.content)
