"""What is slow to compute and can be computed again, such as tokenized rows."""

from collections.abc import Callable
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster_trainer.output.folder import CACHED, OutputFolder
from trainmaster_trainer.output.markers import MARKER, MARKER_FILES, commit, read_commit
from trainmaster_trainer.storage import Place

# All that tasks write there. Nothing else is ever deleted.
_FILES = rf"tokens|trained|ends|formats|text\.(bin|idx)|{MARKER_FILES}"


def _checksums(folder: Place, names: list[str]) -> dict[str, int]:
    return {name: (folder / name).checksum() for name in names}


def _is_intact(folder: Place, record: Json) -> bool:
    return _checksums(Place(str(folder.fetch()), folder.location), list(record["files"])) == record.get("checksums")


def cached(output: OutputFolder, key: str, build: Callable[[Path], Json]) -> tuple[Place, Json]:
    """The folder that `build` filled for this key, in this launch or an earlier one, and what it returned."""
    cache = output.root / "cache"
    for folder in (folder for folder in cache.children() if CACHED.fullmatch(folder.name)):
        record, is_wanted = read_commit(folder), folder.name.startswith(key)
        if record and is_wanted and _is_intact(folder, record):
            return folder, record["result"]
        if is_wanted or not record:
            output.check_claim()
            (folder / MARKER).remove()
            folder.remove_files(_FILES)
    folder = cache / f"{key}-w{output.writer}"
    result = build(folder.staging())
    checksums = _checksums(folder.staged(), list(folder.staged().sizes()))
    folder.publish()
    commit(folder, {"result": result, "checksums": checksums})
    return folder, result
