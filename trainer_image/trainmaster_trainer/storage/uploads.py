"""fsspec commits a file however it is closed: also after an exception, or when it is collected. These do not."""

import contextlib
import io
from typing import Any


class _Upload(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        try:
            return self._file.write(content)
        except BaseException:
            self._abandon()  # a caller that goes on would leave a gap
            raise

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
        super().close()

    def _abandon(self) -> None:
        if not self._file.closed:
            self._file.closed = True
            with contextlib.suppress(Exception):  # the fault to report is the first
                self._file.discard()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._abandon()
        self.close()

    def __del__(self) -> None:
        self._file.closed = True  # with no request, since the collector may run on the filesystem's own thread


class WholeUploads:
    """For a bucket's filesystem. torch's checkpoints write through these two."""

    cp_file: Any
    rm_file: Any

    def open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        file = super().open(path, mode, **options)  # type: ignore[misc]
        return _Upload(file) if mode == "wb" else file

    def rename(self, source: str, target: str) -> None:
        """fsspec's own takes the names for patterns, and in part hides what goes wrong."""
        self.cp_file(source, target)
        with contextlib.suppress(FileNotFoundError):  # a first try removed it, and the answer was lost
            self.rm_file(source)
