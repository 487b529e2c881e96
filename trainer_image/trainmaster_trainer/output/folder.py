"""The names that the trainer uses in an output folder, and the right to write there."""

import re
from dataclasses import dataclass

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage import Place

EXPORTS = ("model", "adapter")
CHECKPOINT = re.compile(r"step-(\d+)-w(\d+)")
CACHED = re.compile(r"([0-9a-f]{16})-w(\d+)")
NEXT_EXPORT = re.compile(r"\.next-(model|adapter)-w(\d+)")
_OWN_PATHS = re.compile(
    r"/(?=(run\.json|metrics\.jsonl)(\.[^/]*)?$|compiled(-\d+)?\.bin$"
    rf"|(model|adapter)(-step-\d+)?/|(checkpoints|tensorboard|tracking|profiles|logs|writers)/"
    rf"|cache/{CACHED.pattern}/|{NEXT_EXPORT.pattern}/)"
)


def has_been_claimed(root: Place) -> bool:
    return any(file.name.isdecimal() for file in (root / "writers").children())


def without_outputs(files: list[Place], source: Place) -> list[Place]:
    """Leaves out what runs have written into a data folder, unless `source` points into that."""
    claimed: dict[str, bool] = {}

    def is_output(file: Place) -> bool:
        for match in _OWN_PATHS.finditer(file.path, len(source.path)):
            root = file.path[: match.start()]
            if root not in claimed:
                folder = type(file)(root, root)
                claimed[root] = has_been_claimed(folder) or any(
                    "formatVersion" in (marker.read_json() or {})
                    for marker in (
                        folder / "run.json",
                        *(each / "trainmaster.json" for each in (folder / "checkpoints").children()),
                    )
                )
            if claimed[root]:
                return True
        return False

    return [file for file in files if not is_output(file)]


def highest_writer(root: Place) -> int:
    """By the names of what they wrote, which must stay unique if writers/ has been deleted."""
    places = ((CHECKPOINT, root / "checkpoints"), (CACHED, root / "cache"), (NEXT_EXPORT, root))
    matches = (pattern.fullmatch(child.name) for pattern, folder in places for child in folder.children())
    return max((int(match[2]) for match in matches if match), default=0)


@dataclass(frozen=True)
class OutputFolder:
    """The right to write, held until a later launch claims the folder."""

    root: Place
    writer: int

    def check_claim(self) -> None:
        """A pod that was cut off and replaced must not hurt its successor."""
        if (self.root / "writers" / str(self.writer + 1)).exists():
            raise Failure(
                Reason.OUTPUT_CONFLICT,
                f"Another launch has taken over {self.root.location}. Give each job an output.location of its own.",
            )

    def name_beside(self, file: Place, label: str) -> Place:
        """One that is free, for keeping what would otherwise be overwritten."""
        names = (f"{file.name}.{label}-{number}" for number in range(self.writer, self.writer + 1000))
        return next(place for name in names if not (place := file.parent / name).exists())
