"""A data source made of files: finds them, and picks the reader for each."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from trainmaster.api.inputs import DataSource, FileType
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.files.json_rows import read_json
from trainmaster_trainer.data.files.plain_text import read_lines, read_pieces
from trainmaster_trainer.data.files.tables import read_table
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.storage.layout import without_outputs
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath, describe_missing

_TYPES: dict[str, FileType] = {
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
# What tools leave beside the data.
_NOT_DATA = (".", "_", "~$", "readme", "license", "dataset_info", "dataset_dict.json", "state.json")


def _type_of(file: StoragePath) -> FileType | None:
    return _TYPES.get(file.name.lower().removesuffix(".gz").rpartition(".")[2])


def find_files(entry: DataSource, field: str, volumes: dict[str, str]) -> list[StoragePath]:
    place = locate(entry.source, volumes)
    if place.is_folder():
        inside = [
            (file, file.path.removeprefix(place.path).lower().split("/"))
            for file in without_outputs(place.glob("**"), place)
        ]
        files = [file for file, parts in inside if not any(part.startswith(_NOT_DATA) for part in parts)]
        files = [file for file in files if entry.file_type or _type_of(file)]
        problem = f"{entry.source} holds no file that ends in {', '.join(_TYPES)}. For others, set fileType."
    elif place.exists():
        return [place]
    else:
        files = [
            file for file in without_outputs(place.matches(), place.before_wildcards()) if not file.name.startswith(".")
        ]
        problem = f"{describe_missing(place)} Fix the path."
    if not files:
        raise Failure(Reason.DATA_NOT_FOUND, f"{field}.source: {problem}")
    return files


@dataclass(frozen=True)
class FileSource:
    field: str
    entry: DataSource
    files: list[StoragePath]

    def contents(self) -> dict[str, str]:
        return {file.location: file.digest() for file in self.files}

    def rows(self, shapes: list[tuple[str, ...]], whole_texts: bool = False) -> Iterator[Row]:
        columns = Columns(self.entry.columns)

        def is_header(names: list[str]) -> bool:
            return any(columns.has_all(names, shape) for shape in shapes)

        for file in self.files:
            kind = self.entry.file_type or _type_of(file)
            if kind is None:
                raise Failure(
                    Reason.BAD_DATA,
                    f"{self.field}: the type of {file.location} cannot be told from its name. "
                    f"Save it as one of {', '.join(_TYPES)}, or set fileType.",
                )
            try:
                with file.open() as stored:
                    content: Any = gzip.open(stored) if file.name.lower().endswith(".gz") else stored  # noqa: SIM115
                    if kind == "text" and whole_texts:
                        for piece, continued in read_pieces(self._decoded(content)):
                            yield Row({columns.theirs("text"): piece}, file.location, columns, continued)
                        continue
                    for place, values in self._read(kind, content, file.location, is_header):
                        yield Row(values, f"{file.location}, {place}", columns)
            except UnicodeError as error:
                raise Failure(
                    Reason.BAD_DATA,
                    f"{file.location} is not {self.entry.encoding or 'UTF-8'}. Save it as UTF-8, or set "
                    f"{self.field}.encoding, for example to cp1252 or utf-16.",
                ) from error
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise Failure(
                    Reason.BAD_DATA, f"{file.location} is not a whole gzip file ({error}). Copy it again."
                ) from error

    def _decoded(self, content: IO[bytes]) -> IO[str]:
        try:
            encoding = codecs.lookup(self.entry.encoding or "utf-8").name
            return io.TextIOWrapper(content, encoding="utf-8-sig" if encoding == "utf-8" else encoding)
        except LookupError as error:
            raise Failure(
                Reason.INVALID_SPEC, f"{self.field}.encoding: not known. Try utf-8, cp1252 or utf-16."
            ) from error

    def _read(
        self, kind: FileType, content: IO[bytes], name: str, is_header: Callable[[list[str]], bool]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        if kind in ("parquet", "arrow"):
            return _read_columnar(kind, content, name)
        text = self._decoded(content)
        if kind in ("csv", "tsv"):
            return read_table(text, name, self.entry.delimiter, "\t" if kind == "tsv" else ",", is_header)
        return read_lines(text, name) if kind == "text" else read_json(text, name)


def _read_columnar(kind: FileType, content: IO[bytes], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == "parquet":
            batches = pyarrow.parquet.ParquetFile(content, pre_buffer=False, buffer_size=1 << 20).iter_batches(512)
        else:
            batches = pyarrow.ipc.open_stream(content)
        for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), start=1):
            yield f"row {number}", values
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # not the file's fault
            raise
        raise Failure(Reason.BAD_DATA, f"{name} is not a whole {kind} file ({error}). Copy it again.") from error
