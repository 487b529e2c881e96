"""The small files that say what is whole. Each carries a checksum, so that a damaged one is not believed."""

import json
import zlib

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage.paths import StoragePath

FORMAT_VERSION = 3
MARKER = "trainmaster.json"  # written last, so a folder that has it is whole
UNFINISHED_MARKER = r"trainmaster\.json\.\w{8}\.partial"
MARKER_FILES = rf"trainmaster\.json|{UNFINISHED_MARKER}"


def _checksum(record: Json) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def write_versioned(file: StoragePath, record: Json) -> None:
    versioned = {"formatVersion": FORMAT_VERSION} | record | {"formatVersion": FORMAT_VERSION}
    file.write_json(versioned | {"checksum": _checksum(versioned)})


def read_versioned(file: StoragePath) -> Json | None:
    """None if it is missing or damaged. Format version 1 has no checksums."""
    record = file.read_json()
    if record is None or not isinstance(version := record.get("formatVersion"), int):
        return None
    if version > FORMAT_VERSION:
        raise Failure(
            Reason.OUTPUT_CONFLICT,
            f"{file.location} has format version {version}, and this trainer reads up to {FORMAT_VERSION}. "
            "Use a newer image.",
        )
    return record if record.pop("checksum", None) in (None, _checksum(record)) else None


def commit(folder: StoragePath, record: Json, names: list[str] | None = None) -> None:
    """`names`: the files that belong to it. Default: all that it holds."""
    sizes = {name: size for name, size in folder.sizes().items() if name != MARKER and (names is None or name in names)}
    write_versioned(folder / MARKER, record | {"files": sizes})


def read_marker(folder: StoragePath) -> Json | None:
    record = read_versioned(folder / MARKER)
    return record if record and isinstance(record.get("files"), dict) else None


def read_commit(folder: StoragePath) -> Json | None:
    """None unless the folder was committed and still has all that it had then."""
    record = read_marker(folder)
    return record if record and record["files"].items() <= folder.sizes().items() else None
