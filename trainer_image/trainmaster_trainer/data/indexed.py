"""Megatron's .bin and .idx pair, read and written without Megatron.

The .bin holds the tokens of all sequences end to end. The .idx holds a header, then each sequence's length (int32),
each one's byte offset (int64), and the number of the first sequence of each document (int64).
"""

import os
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage.paths import StoragePath

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def is_index(file: StoragePath) -> bool:
    if not file.exists():
        return False
    with file.open() as content:
        return content.read(len(_MAGIC)) == _MAGIC


def write_indexed(
    prefix: Path, sequences: Iterable[tuple[list[int] | np.ndarray, bool]], vocabulary: int
) -> tuple[int, int]:
    """Takes sequences, each with whether it ends a document. Returns the numbers of documents and tokens."""
    code = 8 if vocabulary < 65500 else 4  # Megatron's own rule
    count = documents = offset = 0
    with ExitStack() as stack:
        tokens, index = (stack.enter_context(open(f"{prefix}.{ending}", "wb")) for ending in ("bin", "idx"))
        # The index's three arrays grow with the corpus, so they wait on disk.
        lengths, offsets, starts = (stack.enter_context(tempfile.TemporaryFile(dir=prefix.parent)) for _ in range(3))
        starts.write(struct.pack("<q", 0))
        for sequence, ends_document in sequences:
            lengths.write(struct.pack("<i", len(sequence)))
            offsets.write(struct.pack("<q", offset))
            offset += tokens.write(np.array(sequence, _TYPES[code]).tobytes())
            count += 1
            if ends_document:
                starts.write(struct.pack("<q", count))
                documents += 1
        index.write(_HEADER.pack(_MAGIC, 1, code, count, documents + 1))
        for part in (lengths, offsets, starts):
            part.seek(0)
            shutil.copyfileobj(part, index)
    return documents, offset // np.dtype(_TYPES[code]).itemsize


def sequences_in(tokens: bytes, index: bytes) -> Iterator[tuple[np.ndarray, bool]]:
    """What `write_indexed` was given."""
    _, _, code, count, marks = _HEADER.unpack_from(index)
    ends = np.frombuffer(index, "<i4", count, _HEADER.size).cumsum().tolist()
    last_of_documents = set(np.frombuffer(index, "<i8", marks, _HEADER.size + 12 * count).tolist())
    whole = np.frombuffer(tokens, _TYPES[code])
    for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False), 1):
        yield whole[start:end], number in last_of_documents


class IndexedTokens:
    """All tokens of a pair as one sequence. Only what is asked for is read."""

    def __init__(self, tokens: Path, index: Path, name: str, vocabulary: int) -> None:
        self._name, self._vocabulary = name, vocabulary
        with index.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            magic, version, code, count, marks = _HEADER.unpack(header)
            if magic != _MAGIC or version != 1 or code not in _TYPES:
                raise self._error(".idx is not a Megatron index of tokens. Write it with `trainmaster tokenize`.")
            if index.stat().st_size < _HEADER.size + 12 * count + 8 * marks:
                raise self._error(".idx is truncated. Copy it again.")
            self.documents, self._type, expected = marks - 1, np.dtype(_TYPES[code]), 0
            if count:
                (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, _HEADER.size + 4 * (count - 1)))
                (offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, _HEADER.size + 12 * count - 8))
                expected = offset + length * self._type.itemsize
        if (size := tokens.stat().st_size) != expected:
            problem = "truncated" if size < expected else "not the file that its .idx describes"
            raise self._error(f".bin is {problem}: it has {size:,} bytes, and should have {expected:,}. Copy it again.")
        self._length = size // self._type.itemsize
        self._path = tokens

    def _error(self, problem: str) -> Failure:
        return Failure(Reason.BAD_DATA, f"{self._name}{problem}")

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, count: int) -> np.ndarray:
        # A mapping that stayed open would keep every page that was ever read in this process's memory.
        window = np.memmap(self._path, self._type, mode="r", offset=start * self._type.itemsize, shape=(count,))
        tokens = np.array(window, np.int64)
        if (wrong := np.flatnonzero((tokens < 0) | (tokens >= self._vocabulary))).size:
            raise self._error(
                f".bin has id {tokens[wrong[0]]} at token {start + wrong[0]:,}, past the model's vocabulary of "
                f"{self._vocabulary}. Use the model that fits its tokenizer, or set model.config.vocab_size."
            )
        return tokens
