"""What is slow to compute and can be computed again, such as tokenized rows."""

from collections.abc import Callable
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.storage.layout import CACHED
from trainmaster_trainer.storage.markers import MARKER, MARKER_FILES, commit, read_commit
from trainmaster_trainer.storage.paths import StoragePath

# All that tasks write there. Nothing else is ever deleted.
_FILES = rf"tokens|trained|ends|labels|groups|names|declared|scores|answers|formats|rows|text\.(bin|idx)|{MARKER_FILES}"


def checksums_of(folder: StoragePath, names: list[str]) -> dict[str, int]:
    return {name: (folder / name).checksum() for name in names}


def _stamps(folder: StoragePath, names: list[str]) -> Json:
    return {name: (folder / name).stamp() for name in names}


def _is_intact(folder: StoragePath, record: Json) -> bool:
    names = list(record["files"])
    if _stamps(folder, names) == record.get("stamps"):
        return True
    return checksums_of(StoragePath(str(folder.fetch()), folder.location), names) == record.get("checksums")


def find_cached(output: OutputFolder, key: str) -> tuple[StoragePath, Json] | None:
    for folder in (output.home / "cache").children():
        if folder.name.startswith(key) and (record := read_commit(folder)) and _is_intact(folder, record):
            return folder, record["result"]
    return None


def cached(output: OutputFolder, key: str, build: Callable[[Path], Json]) -> tuple[StoragePath, Json]:
    """The folder that `build` filled for this key, in this launch or an earlier one, and what it returned."""
    if found := find_cached(output, key):
        return found
    cache = output.home / "cache"
    for folder in (folder for folder in cache.children() if CACHED.fullmatch(folder.name)):
        is_own = folder.name.endswith(f"-w{output.writer}")
        if folder.name.startswith(key) or not (is_own or read_commit(folder)):
            output.check_lock()
            (folder / MARKER).remove()
            folder.remove_files(_FILES)
    folder = cache / f"{key}-w{output.writer}"
    result = build(folder.staging())
    checksums = checksums_of(folder.staged(), list(folder.staged().sizes()))
    folder.publish()
    commit(folder, {"result": result, "checksums": checksums, "stamps": _stamps(folder, list(checksums))})
    return folder, result
