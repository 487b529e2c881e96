"""Files in a bucket. Each kind of object store adds how it lists them, and what to advise when it refuses."""

import contextlib
import fnmatch
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any, ClassVar, Self

from filelock import FileLock

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.runtime.channel import SCRATCH_VARIABLE
from trainmaster_trainer.storage.paths import StoragePath

Listing = Iterator[tuple[str, int | None]]  # keys and their sizes, which are None for folders


@functools.cache
def _own_scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trainmaster-")


def scratch() -> Path:
    """A local folder that a node's ranks share, and that goes when they do."""
    return Path(os.environ.get(SCRATCH_VARIABLE) or _own_scratch().name)


class BucketPath(StoragePath):
    """In a bucket, where there are no folders and no renames, and a write is all or nothing by itself."""

    SCHEME: ClassVar[str]
    SERVICE: ClassVar[str]
    VERSION_KEY: ClassVar[str]  # of a file's details; its value changes with each write
    ON_REFUSAL: ClassVar[str]
    ON_NO_ANSWER: ClassVar[str]

    @classmethod
    def _store(cls) -> Any:
        """The class of its filesystem. Importing it takes a moment, which jobs on other storage need not pay."""
        raise NotImplementedError

    def _list(self, prefix: str, nested: bool, page_size: int | None = None) -> Listing:
        """What has this prefix in the bucket. Unless `nested`, what lies deeper is summed up as folders."""
        raise NotImplementedError

    @property
    def fs(self) -> Any:
        # Other ranks write too, so a remembered listing would be wrong.
        return self._store()(use_listings_cache=False)

    @property
    def url(self) -> str:
        self._store()  # which registers it with fsspec, because torch's checkpoints open a filesystem of their own
        return f"{self.SCHEME}://{self.path}"

    @property
    def is_local(self) -> bool:
        return False

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    def reachable(self) -> Self:
        """A missing bucket and wrong credentials are worth a message of their own."""
        try:
            self._probe(re.split(r"[*?\[]", self.path.partition("/")[2])[0])
        except FileNotFoundError as error:
            raise Failure(
                Reason.DATA_NOT_FOUND, f"{self.location}: there is no {self._bucket_title}. Create it, or fix the name."
            ) from error
        except PermissionError as error:
            raise Failure(
                Reason.BAD_CREDENTIALS,
                f"{self.location}: no access to {self.SERVICE} ({error.strerror or error}). {self.ON_REFUSAL}",
            ) from error
        except OSError as error:
            raise Failure(
                Reason.STORAGE_UNREACHABLE, f"{self.location}: {error.strerror or error}. {self.ON_NO_ANSWER}"
            ) from error
        return self

    @property
    def _bucket_title(self) -> str:
        return f"bucket {self.bucket}"

    def _probe(self, prefix: str) -> None:
        next(self._list(prefix, nested=True, page_size=1), None)

    def _kind(self) -> str | None:
        if "/" not in self.path:  # who may use a bucket's files often may not ask about the bucket
            return "directory" if self.path else None
        try:
            return self.fs.info(self.path)["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_folder(self) -> bool:
        return self._kind() == "directory"

    def is_link(self) -> bool:
        return False

    def stamp(self) -> list[int | str]:
        found = self.fs.info(self.path)
        return [found["size"], found[self.VERSION_KEY]]

    def _below(self, nested: bool) -> dict[str, int | None]:
        prefix = f"{self.path}/".partition("/")[2]
        return {key.removeprefix(prefix): size for key, size in self._list(prefix, nested)}

    # The clouds' consoles make an empty object for a folder. Its key ends in a slash, and it is listed inside itself.

    def _names(self) -> list[str]:
        return list({name.rstrip("/") for name in self._below(nested=False)} - {""})

    def sizes(self, depth: int | None = None) -> dict[str, int]:
        found = self._below(nested=depth != 1)
        return {name: size for name, size in found.items() if size is not None and name and not name.endswith("/")}

    def open(self) -> BufferedReader:
        return self.fs.open(self.path, "rb", block_size=8 << 20)

    def _local(self, purpose: str) -> Path:
        path = (scratch() / purpose / self.SCHEME / self.path).resolve()
        if not path.is_relative_to(scratch().resolve()):
            raise Failure(Reason.BAD_DATA, f"{self.location} has '..' in its key. Rename it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def make_folder(self) -> None:
        """There is nothing to make."""

    def write(self, content: bytes) -> None:
        self.fs.pipe_file(self.path, content)

    def create_exclusively(self, content: bytes) -> None:
        self.fs.pipe_file(self.path, content, mode="create")

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def _remove_if_empty(self) -> None:
        """A folder goes with its last file."""

    def move_to(self, target: StoragePath) -> None:
        self.fs.cp_file(self.path, target.path)
        self.remove()

    def staging(self) -> Path:
        (folder := self._local("outgoing")).mkdir(exist_ok=True)
        return folder

    def publish(self, pattern: str = "**", still_open: bool = False) -> None:
        folder = self.staging()
        for file in (Path(each.path) for each in self.staged().glob(pattern)):
            target = self / file.relative_to(folder).as_posix()
            if still_open:
                target.write(file.read_bytes())
            else:
                self.fs.put_file(str(file), target.path)
                file.unlink()

    def fetch(self, patterns: Sequence[str] | None = None) -> Path:
        local = self._local("incoming")
        if self.is_folder():
            local.mkdir(exist_ok=True)
            for child in self.children():
                if patterns is None or any(fnmatch.fnmatch(child.name, pattern) for pattern in patterns):
                    child.fetch()
            return local
        with FileLock(scratch() / "download.lock"):
            if not local.exists():
                self.fs.get_file(self.path, f"{local}.partial")
                Path(f"{local}.partial").rename(local)
        return local

    def forget_fetched(self) -> None:
        shutil.rmtree(self._local("incoming"), ignore_errors=True)
