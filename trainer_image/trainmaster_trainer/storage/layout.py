"""The names that the trainer uses in an output folder."""

import re

from trainmaster.api.kept_logs import LogOrigin
from trainmaster_trainer.storage.paths import StoragePath

EXPORTS = ("model", "adapter")
CHECKPOINT = re.compile(r"step-(\d+)-w(\d+)")
CACHED = re.compile(r"([0-9a-f]{16})-w(\d+)")
NEXT_EXPORT = re.compile(r"\.next-(model|adapter)-w(\d+)")
_OWN_PATHS = re.compile(
    r"/(?=(run\.json|metrics\.jsonl)(\.[^/]*)?$|(trainmaster-)?(evaluation\.json|report\.html)$|"
    r"compiled(-\d+)?\.bin$|sweep\.json$|trials/\d+/|from-checkpoint-[0-9a-f-]+/"
    rf"|(model|adapter)(-step-\d+)?/|(checkpoints|tensorboard|tracking|profiles|logs|writers|launches)/"
    rf"|cache/digests\.json|cache/{CACHED.pattern}/|{NEXT_EXPORT.pattern}/)"
)


def has_had_a_writer(root: StoragePath) -> bool:
    return any(file.name.isdecimal() for file in (root / "writers").children())


def without_outputs(files: list[StoragePath], source: StoragePath) -> list[StoragePath]:
    """Leaves out what runs have written into a data folder, unless `source` points into that."""
    is_output_root: dict[str, bool] = {}

    def is_output(file: StoragePath) -> bool:
        if file.parent.name == "logs" and LogOrigin.of_name(file.name) and file.parent.path != source.path:
            return True  # all that a job leaves if it fails before it has been a writer
        for match in _OWN_PATHS.finditer(file.path, len(source.path)):
            root = file.path[: match.start()]
            if root not in is_output_root:
                folder = type(file)(root, root)
                is_output_root[root] = has_had_a_writer(folder) or any(
                    "formatVersion" in (marker.read_json() or {})
                    for marker in (
                        folder / "run.json",
                        *(each / "trainmaster.json" for each in (folder / "checkpoints").children()),
                    )
                )
            if is_output_root[root]:
                return True
        return False

    return [file for file in files if not is_output(file)]


def highest_writer(root: StoragePath) -> int:
    """By the names of what they wrote, which must stay unique if writers/ has been deleted."""
    places = ((CHECKPOINT, root / "checkpoints"), (CACHED, root / "cache"), (NEXT_EXPORT, root))
    matches = (pattern.fullmatch(child.name) for pattern, folder in places for child in folder.children())
    return max((int(match[2]) for match in matches if match), default=0)
