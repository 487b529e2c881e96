"""A data source made of files. It picks the reader for each."""

import codecs
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from trainmaster.api.inputs import DataSource, FileType
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.files.folders import Selection
from trainmaster_trainer.data.files.json_rows import read_json
from trainmaster_trainer.data.files.plain_text import read_lines, read_pieces
from trainmaster_trainer.data.files.tables import read_table
from trainmaster_trainer.data.files.types import TYPES, compression_of, decompressed, type_of
from trainmaster_trainer.data.images.paths import ImagePaths
from trainmaster_trainer.data.rows import Columns, Row, without_columns
from trainmaster_trainer.storage.digests import Digests
from trainmaster_trainer.storage.paths import StoragePath


@dataclass(frozen=True)
class FileSource:
    field: str
    entry: DataSource
    selection: Selection
    image_folder: StoragePath | None = None

    @property
    def files(self) -> list[StoragePath]:
        return self.selection.files

    def contents(self, digests: Digests) -> dict[str, str]:
        return dict(zip((file.location for file in self.files), digests.of(self.files), strict=True))

    def rows(self, shapes: list[tuple[str, ...]], whole_texts: bool = False) -> Iterator[Row]:
        return without_columns(self._of_split(shapes, whole_texts), self.entry.ignore_columns, self.field)

    def _of_split(self, shapes: list[tuple[str, ...]], whole_texts: bool) -> Iterator[Row]:
        if "[" not in (split := self.entry.split or ""):
            return self._rows(shapes, whole_texts)
        from datasets import ReadInstruction

        try:
            count = {split.partition("[")[0]: sum(1 for _ in self._rows(shapes, False))}
            (part,) = ReadInstruction.from_spec(split).to_absolute(count)
        except (ValueError, KeyError) as error:
            raise Failure(
                Reason.INVALID_SPEC, f"{self.field}.split: write a slice as train[:500] or train[10%:]."
            ) from error
        return itertools.islice(self._rows(shapes, False), part.from_, part.to)

    def _rows(self, shapes: list[tuple[str, ...]], whole_texts: bool) -> Iterator[Row]:
        columns = Columns(self.entry.columns)

        def is_header(names: list[str]) -> int:
            return max((len(shape) for shape in shapes if columns.has_all(names, shape)), default=0)

        for file in self.files:
            roots = filter(None, (self.image_folder, self.selection.folder or file.parent))
            paths, kind = (
                ImagePaths(self.image_folder or file.parent, tuple(roots)),
                self.entry.file_type or type_of(file),
            )
            if kind is None:
                raise Failure(
                    Reason.BAD_DATA,
                    f"{self.field}: the type of {file.location} cannot be told from its name. "
                    f"Save it as one of {', '.join(TYPES)}, or set fileType.",
                )
            try:
                with file.open() as stored:
                    content = decompressed(file, stored)
                    if kind == "text" and whole_texts:
                        for number, (piece, continued) in enumerate(read_pieces(self._decoded(content))):
                            yield Row({columns.theirs("text"): piece}, file.location, columns, continued, number > 0)
                        continue
                    for place, values in self._read(kind, content, file.location, is_header):
                        yield Row(values, f"{file.location}, {place}", columns, image_paths=paths)
            except UnicodeError as error:
                raise Failure(
                    Reason.BAD_DATA,
                    f"{file.location} is not {self.entry.encoding or 'UTF-8'}. Save it as UTF-8, or set "
                    f"{self.field}.encoding, for example to cp1252 or utf-16.",
                ) from error
            except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
                if getattr(error, "errno", None) or not (codec := compression_of(file)):  # not the file's fault
                    raise
                raise Failure(
                    Reason.BAD_DATA, f"{file.location} is not a whole {codec} file ({error}). Copy it again."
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
        self, kind: FileType, content: IO[bytes], name: str, is_header: Callable[[list[str]], int]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        if kind in ("parquet", "arrow"):
            from trainmaster_trainer.data.files.columnar import read_columnar  # pyarrow takes a while to import

            return read_columnar(kind, content, name)
        text = self._decoded(content)
        if kind in ("csv", "tsv"):
            return read_table(text, name, self.entry, "\t" if kind == "tsv" else ",", is_header)
        return read_lines(text, name) if kind == "text" else read_json(text, name)
