"""Finds and checks a checkpoint from outside its run, which may still be going on. It changes nothing."""

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.output.checkpoints import Saved, read_checkpoint
from trainmaster_trainer.output.record import RunRecord, find_run
from trainmaster_trainer.output.sweep_record import SweepRecord
from trainmaster_trainer.storage.layout import CHECKPOINT
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.storage.unpickling import has_plain_metadata


def is_checkpoint(location: str) -> bool:
    *_, parent, name = "", *location.rstrip("/").split("/")
    return parent == "checkpoints" and bool(CHECKPOINT.fullmatch(name))


def _kept(root: StoragePath) -> dict[int, Saved]:
    named = [(match, each) for each in (root / "checkpoints").children() if (match := CHECKPOINT.fullmatch(each.name))]
    found = (read_checkpoint(each) for _, each in sorted(named, key=lambda item: (int(item[0][1]), int(item[0][2]))))
    return {each.state.step: each for each in found if each}


def _not_kept(root: StoragePath, wanted: str) -> Failure:
    names = ", ".join(each.folder.name for each in list(_kept(root).values())[-20:])
    advice = f"It keeps {names}. checkpoints.keepLast keeps more." if names else "Name a job's output.location."
    return Failure(Reason.MODEL_NOT_FOUND, f"{root.location} has no checkpoint{wanted}. {advice}")


def find_checkpoint(place: StoragePath, step: int | None) -> StoragePath:
    """`place`: an output, or a checkpoint. Of a sweep, it is the best trial's. Without a step, the latest."""
    if is_checkpoint(place.path) and step is None:
        return place
    root = place.parent.parent if is_checkpoint(place.path) else place
    if sweep := SweepRecord.read(root):
        if sweep.best is None:
            raise Failure(
                Reason.MODEL_NOT_FOUND, f"The sweep has no winner yet. Name a trial: {root.location}/trials/0"
            )
        root = root / "trials" / str(sweep.best)
    kept = _kept(root)
    if not (saved := kept.get(step or max(kept, default=0))):
        raise _not_kept(root, f" of step {step}" if step else "")
    return saved.folder


def whole_checkpoint(folder: StoragePath) -> tuple[Saved, RunRecord]:
    """With the record of its run as it was then."""
    if not (saved := read_checkpoint(folder)) or not (run := saved.run or find_run(folder.parent.parent)):
        raise _not_kept(folder.parent.parent, f" {folder.name}")
    if not (
        all((folder / name).checksum() == each for name, each in saved.checksums.items()) and has_plain_metadata(folder)
    ):
        raise Failure(Reason.CHECKPOINT_CORRUPT, f"{folder.location} is damaged. Restore it, or use another step's.")
    return saved, run
