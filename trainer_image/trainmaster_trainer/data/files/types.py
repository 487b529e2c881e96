"""Tells a file's type and compression from its name, and opens it."""

import zipfile
from typing import IO, Any

from fsspec.compression import compr
from fsspec.utils import compressions

from trainmaster.api.inputs import FileType
from trainmaster_trainer.storage.paths import StoragePath

TYPES: dict[str, FileType] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
    "arrow": "arrow",
    "txt": "text",
    "md": "text",
}
_PYARROW_CODECS = {"zst": "zstd", "zstd": "zstd", "lz4": "lz4", "br": "brotli"}


def _ending(name: str) -> str:
    return name.lower().rpartition(".")[2] if "." in name else ""


def compression_of(file: StoragePath) -> str | None:
    return _PYARROW_CODECS.get(_ending(file.name)) or compressions.get(_ending(file.name))


def type_of(file: StoragePath) -> FileType | None:
    return TYPES.get(_ending(file.name.rpartition(".")[0] if compression_of(file) else file.name))


def decompressed(file: StoragePath, stored: IO[bytes]) -> Any:
    if (codec := compression_of(file)) in _PYARROW_CODECS.values():
        import pyarrow

        return pyarrow.CompressedInputStream(stored, codec)
    if codec == "zip":  # fsspec would read its first file, and pass over the others
        archive = zipfile.ZipFile(stored)
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise zipfile.BadZipFile(f"it holds {len(names)} files, and only one can be read; unpack it")
        return archive.open(names[0])
    return compr[codec](stored, mode="rb") if codec else stored
