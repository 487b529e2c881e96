"""Finds and checks checkpoints, and knows which of them to keep."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from pydantic import ValidationError

from trainmaster.api.base import Json, Record
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Checkpoint, Progress, SavedCheckpoints
from trainmaster.api.spec import Spec
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.record import RunRecord, run_in
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.layout import CHECKPOINT
from trainmaster_trainer.storage.markers import MARKER, MARKER_FILES, commit, read_commit
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.storage.unpickling import has_plain_metadata

# All that the engines write there. Nothing else is ever deleted.
_FILES = rf"__\d+_\d+\.distcp|\.metadata(\.tmp|\.bck)?|common\.pt|metadata\.json|{MARKER_FILES}"


class RewardHistory(Record):
    first: float  # the mean reward of the first step
    has_had_signal: bool = False
    idle_steps: int = 0  # the last ones, in which no answers to one prompt differed in reward
    idle_sum: float = 0.0  # of their mean rewards


class TrainerState(Record):
    """All that the loop must remember. The examples and the dropout of a step follow from its number."""

    step: int = 0
    examples: int | None = None  # drawn so far. A run by epochs may end on a short step
    loss: float | None = None
    validation_loss: float | None = None
    validated_step: int | None = None
    test_loss: float | None = None
    metrics: dict[str, float] = {}  # the latest of the objective's others
    lowest_loss: float | None = None  # this and the count below are for early stopping
    validations_since_lowest: int = 0
    owes_validation: bool = False  # it was stopped in the middle of one
    rewards: RewardHistory | None = None
    job: str = ""  # the UID of the TrainingJob that trained_seconds belongs to
    trained_seconds: float = 0.0
    saved_at: datetime | None = None

    @property
    def own_validation_loss(self) -> float | None:
        return self.validation_loss if self.validated_step == self.step else None

    def progress(self, max_steps: int) -> Progress:
        """With few enough digits for a column of `kubectl get`."""
        losses = {name: getattr(self, name) for name in ("loss", "validation_loss", "test_loss")}
        rounded: Json = {name: float(f"{loss:.5g}") for name, loss in losses.items() if loss is not None}
        shown = [(name, value) for name, value in self.metrics.items() if len(name) <= 64]
        rounded["metrics"] = {name: float(f"{value:.5g}") for name, value in shown[:32]} or None
        return Progress(step=self.step, max_steps=max_steps, trained_seconds=round(self.trained_seconds, 2), **rounded)


@dataclass(frozen=True)
class Saved:
    folder: StoragePath
    state: TrainerState
    checksums: dict[str, int] = field(default_factory=dict, compare=False)
    run: RunRecord | None = field(default=None, compare=False)  # run.json as it was then

    def reported(self) -> Checkpoint:
        return Checkpoint(
            step=self.state.step,
            location=self.folder.location,
            validation_loss=self.state.own_validation_loss,
            saved_at=self.state.saved_at,
        )


def read_checkpoint(folder: StoragePath) -> Saved | None:
    if record := read_commit(folder):
        with contextlib.suppress(ValidationError):
            state, checksums = TrainerState.model_validate(record), record.get("checksums", {})
            is_complete = isinstance(checksums, dict) and checksums.keys() <= record["files"].keys()
            if is_complete and folder.name.startswith(f"step-{state.step:08d}-"):
                return Saved(folder, state, checksums, run_in(record))
    return None


def discard(folder: StoragePath) -> None:
    (folder / MARKER).remove()  # first, so that what a crash leaves is not taken for damage
    folder.remove_files(_FILES)


class CheckpointStore:
    def __init__(self, output: OutputFolder, spec: Spec, world: World) -> None:
        self._output = output
        self._root = output.root / "checkpoints"
        self._keep_last = spec.checkpoints.keep_last
        self._keep_best = max(spec.checkpoints.keep_best, spec.output.export == "best")
        self._world = world
        self._kept, self._damaged = world.on_leader(self._survey)

    def _folders(self) -> list[StoragePath]:
        """Oldest first."""
        named = [(match, folder) for folder in self._root.children() if (match := CHECKPOINT.fullmatch(folder.name))]
        return [folder for match, folder in sorted(named, key=lambda item: (int(item[0][1]), int(item[0][2])))]

    def _survey(self) -> tuple[list[Saved], list[StoragePath]]:
        """Those that look whole, and those that were committed and are no longer."""
        whole, damaged = [], []
        for folder in self._folders():
            if saved := read_checkpoint(folder):
                whole.append(saved)
            elif (folder / MARKER).exists():
                damaged.append(folder)
            else:  # its writer is dead or has been replaced, and the space may be needed
                self._output.check_lock()
                discard(folder)
        return whole, damaged

    def is_intact(self, saved: Saved) -> bool:
        own = sorted(saved.checksums.items())[self._world.rank :: self._world.size]
        matches = self._world.on_every_rank(lambda: all((saved.folder / name).checksum() == crc for name, crc in own))
        return all(matches) and self._world.on_leader(lambda: has_plain_metadata(saved.folder))

    @property
    def kept(self) -> list[Saved]:
        """Oldest first."""
        return list(self._kept)

    def pass_over(self, saved: Saved) -> None:
        self._kept.remove(saved)
        self._damaged.append(saved.folder)

    def go_on_from(self, saved: Saved | None, warn: Callable[[str], None]) -> None:
        """Later ones go at the next commit."""
        names = ", ".join(folder.name for folder in self._damaged[:5])
        if names and not saved:
            raise Failure(
                Reason.CHECKPOINT_CORRUPT,
                f"Every checkpoint in {self._root.location} is damaged ({names}). "
                "Restore one from a backup, or delete them to start again from step 0.",
            )
        if names:
            warn(f"Damaged checkpoints are passed over: {names}. Check the storage of {self._root.location}.")
        self._kept = self._kept[: self._kept.index(saved) + 1] if saved else []

    def _best(self, candidates: list[Saved]) -> list[Saved]:
        validated = [saved for saved in candidates if saved.state.own_validation_loss is not None]
        return sorted(validated, key=lambda saved: saved.state.validation_loss or 0.0)[: self._keep_best]

    @property
    def keeps_best(self) -> bool:
        return self._keep_best > 0

    @property
    def latest(self) -> Saved | None:
        return next(reversed(self._kept), None)

    @property
    def best(self) -> Saved | None:
        return next(iter(self._best(self._kept)), None)

    def reported(self) -> SavedCheckpoints | None:
        latest, best = self.latest, self.best
        return SavedCheckpoints(latest=latest.reported(), best=best.reported() if best else None) if latest else None

    def is_among_best(self, state: TrainerState) -> bool:
        candidate = Saved(self._root, state)
        return candidate in self._best([*self._kept, candidate])

    def folder_for(self, step: int) -> StoragePath:
        # The writer's number keeps a stale pod's files out of its successor's checkpoint.
        return self._root / f"step-{step:08d}-w{self._output.writer}"

    def commit(self, saved: Saved) -> list[StoragePath]:
        """Returns, on rank 0, the folders that are no longer wanted."""
        candidates = [*(each for each in self._kept if each.state.step != saved.state.step), saved]
        kept = [each for each in candidates if each in (*candidates[-self._keep_last :], *self._best(candidates))]
        unwanted = self._world.on_leader_only(lambda: self._commit(saved, kept))
        self._kept = kept
        return unwanted or []

    def _commit(self, saved: Saved, kept: list[Saved]) -> list[StoragePath]:
        folders = self._folders()  # listed before the check, so that none of a successor's is among them
        self._output.check_lock()
        names = [name for name in saved.folder.sizes() if re.fullmatch(_FILES, name)]
        small = {name: (saved.folder / name).checksum() for name in names if name not in saved.checksums}
        commit(
            saved.folder,
            saved.state.to_json() | {"checksums": saved.checksums | small, "run": saved.run and saved.run.to_json()},
            names,
        )
        return [folder for folder in folders if folder not in {each.folder for each in kept}]

    def remove(self, folders: list[StoragePath]) -> None:
        for folder in folders:
            self._output.check_lock()
            discard(folder)
