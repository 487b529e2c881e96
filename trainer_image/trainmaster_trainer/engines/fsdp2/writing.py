"""Writes a checkpoint through fsspec, and takes each file's checksum on the way, so that none is read back."""

import contextlib
import io
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from trainmaster_trainer.storage.paths import StoragePath


class _Checksummed(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream, self.checksum = stream, 0

    def write(self, content: Any) -> int:
        self.checksum = zlib.crc32(content, self.checksum)
        return self._stream.write(content)

    def tell(self) -> int:
        return self._stream.tell()

    def writable(self) -> bool:
        return True


def write_state(state: dict[str, Any], folder: StoragePath, group: Any) -> dict[str, int]:
    """Returns the checksums of this rank's shards. They are synced when the folder is published."""
    writer: Any = FsspecWriter(folder.url, sync_files=False)
    create_stream, checksums = writer.fs.create_stream, {}

    @contextlib.contextmanager
    def checksumming(path: Any, mode: str) -> Iterator[_Checksummed]:
        with create_stream(path, mode) as stream:
            yield (counted := _Checksummed(stream))
        checksums[PurePosixPath(path).name] = counted.checksum

    writer.fs.create_stream = checksumming
    dcp.save(state, storage_writer=writer, process_group=group)
    return {name: checksum for name, checksum in checksums.items() if name.endswith(".distcp")}


def stored_keys(folder: StoragePath) -> set[str]:
    return set(FsspecReader(folder.url).read_metadata().state_dict_metadata)
