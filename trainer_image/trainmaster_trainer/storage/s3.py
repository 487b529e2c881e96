"""Files on S3."""

import contextlib
import fnmatch
import functools
import os
import random
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.runtime.channel import SCRATCH_VARIABLE
from trainmaster_trainer.storage.paths import StoragePath

_ABANDONED_SECONDS = 60.0  # a ticket that stays this long is that of a writer that was killed


@functools.cache
def _own_scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trainmaster-")


def scratch() -> Path:
    """A local folder that a node's ranks share, and that goes when they do."""
    return Path(os.environ.get(SCRATCH_VARIABLE) or _own_scratch().name)


@functools.cache
def _register_filesystem() -> None:
    """With fsspec, because torch's checkpoints open a filesystem of their own."""
    from trainmaster_trainer.storage.s3_stores import AnyStore  # takes a moment, which jobs on claims need not pay

    fsspec.register_implementation("s3", AnyStore, clobber=True)


class S3Path(StoragePath):
    """On S3, where there are no folders and no renames, and a write is all or nothing by itself."""

    @property
    def fs(self) -> Any:
        _register_filesystem()
        # Other ranks write too, so a remembered listing would be wrong.
        return fsspec.filesystem("s3", use_listings_cache=False, default_block_size=8 << 20)

    @property
    def url(self) -> str:
        _register_filesystem()
        return f"s3://{self.path}"

    def _kind(self) -> str | None:
        try:
            return self.fs.info(self.path)["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_folder(self) -> bool:
        return self._kind() == "directory"

    def stamp(self) -> list[int | str]:
        found = self.fs.info(self.path)
        return [found["size"], found["ETag"]]

    def _names(self) -> list[str]:
        # S3 browsers make an empty object for a folder, which is listed inside itself.
        paths = self.fs.ls(self.path, detail=False)
        return [path.rpartition("/")[2] for path in paths if path.rstrip("/") != self.path]

    def sizes(self, depth: int | None = None) -> dict[str, int]:
        bucket, _, prefix = f"{self.path}/".partition("/")
        found: dict[str, int] = {}
        page = {"Prefix": prefix} | ({"Delimiter": "/"} if depth == 1 else {})
        while True:
            answer = self.fs.call_s3("list_objects_v2", Bucket=bucket, **page)
            found |= {each["Key"].removeprefix(prefix): each["Size"] for each in answer.get("Contents", ())}
            if not answer.get("IsTruncated"):
                return {name: size for name, size in found.items() if name and not name.endswith("/")}
            page["ContinuationToken"] = answer["NextContinuationToken"]

    def reachable(self) -> "S3Path":
        """A missing bucket and wrong credentials are worth a message of their own."""
        from botocore.exceptions import BotoCoreError, NoCredentialsError, PartialCredentialsError

        bucket, _, prefix = self.path.partition("/")
        try:
            self.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=re.split(r"[*?\[]", prefix)[0], MaxKeys=1)
        except FileNotFoundError as error:
            raise Failure(
                Reason.DATA_NOT_FOUND, f"{self.location}: there is no bucket {bucket}. Create it, or fix the name."
            ) from error
        except (PermissionError, NoCredentialsError, PartialCredentialsError) as error:
            raise Failure(
                Reason.BAD_CREDENTIALS,
                f"{self.location}: S3 refused access ({error}). "
                f"Put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in a Secret, and name it in envFrom.",
            ) from error
        except (BotoCoreError, OSError) as error:
            raise Failure(
                Reason.STORAGE_UNREACHABLE, f"{self.location}: {error}. Check AWS_ENDPOINT_URL and the network."
            ) from error
        return self

    def _local(self, purpose: str) -> Path:
        path = (scratch() / purpose / self.path).resolve()
        if not path.is_relative_to(scratch().resolve()):
            raise Failure(Reason.BAD_DATA, f"{self.location} has '..' in its key. Rename it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def make_folder(self) -> None:
        """There is nothing to make."""

    def write(self, content: bytes) -> None:
        self.fs.pipe_file(self.path, content)

    def create_exclusively(self, content: bytes) -> None:
        # Google's endpoint ignores the condition on a write, so writers also take turns.
        with self._turn():
            try:
                if not self.exists():
                    self.fs.pipe_file(self.path, content, mode="create")
                    return
            except OSError:  # s3fs knows the refusal only in Amazon's own wording
                if not self.exists():
                    raise
        raise FileExistsError(self.location)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Each writer puts down a ticket, and then looks for others. Of two, at least one sees the other's."""
        prefix, first_seen = f".{self.name}.ticket-", dict[str, float]()
        while True:
            (ticket := self.parent / f"{prefix}{uuid.uuid4().hex}").write(b"")
            try:
                others = {name for name in self.parent.sizes(depth=1) if name.startswith(prefix)} - {ticket.name}
                now = time.monotonic()
                ages = [now - first_seen.setdefault(name, now) for name in others]
                if min(ages, default=_ABANDONED_SECONDS) >= _ABANDONED_SECONDS:
                    yield
                    return
            finally:
                ticket.remove()
            time.sleep(random.SystemRandom().uniform(0.05, 1))

    def remove(self) -> None:
        self.fs.rm_file(self.path)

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
