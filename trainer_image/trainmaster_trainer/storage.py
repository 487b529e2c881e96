"""Files and folders, wherever a location puts them."""

import contextlib
import difflib
import fnmatch
import functools
import hashlib
import json
import os
import re
import tempfile
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock
from fsspec.utils import glob_translate

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.channel import SCRATCH_VARIABLE


@dataclass(frozen=True)
class Place:
    """A file or folder. Messages and status use `location`, the name by which the user knows it."""

    path: str
    location: str

    @classmethod
    def of(cls, location: str, volumes: dict[str, str]) -> "Place":
        parsed = Location.parse(location)
        if parsed.scheme == "s3":
            return _Objects(f"{parsed.root}/{parsed.path}".rstrip("/"), location.rstrip("/")).reachable()
        if parsed.scheme == "pvc" and parsed.root not in volumes:
            raise Failure(Reason.INVALID_SPEC, f"{location} is on a claim. Say where with --volume {parsed.root}=DIR.")
        path = Path(volumes[parsed.root], parsed.path) if parsed.scheme == "pvc" else Path(parsed.path).expanduser()
        return cls(str(path.absolute()), location.rstrip("/") or "/")

    @property
    def fs(self) -> Any:
        return fsspec.filesystem("file")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def url(self) -> str:
        """For libraries that read and write through fsspec themselves."""
        return self.path

    @property
    def is_local(self) -> bool:
        return self.url == self.path

    @property
    def parent(self) -> "Place":
        return type(self)(self.path.rpartition("/")[0], self.location.rpartition("/")[0] or ".")

    def __truediv__(self, name: str) -> "Place":
        return type(self)(f"{self.path}/{name}", f"{self.location}/{name}")

    # fsspec's own exists, isdir, find and glob take any error for absence. A run must not do that with its checkpoints.

    def exists(self) -> bool:
        return Path(self.path).exists()

    def is_folder(self) -> bool:
        return Path(self.path).is_dir()

    def size(self) -> int:
        return self.fs.size(self.path)

    def _names(self) -> list[str]:
        return os.listdir(self.path or "/")

    def children(self) -> list["Place"]:
        return [self / name for name in sorted(self._names())] if self.is_folder() else []

    def sizes(self, depth: int | None = None) -> dict[str, int]:
        """Of every file below this folder, by its path from here."""
        found = {}
        for child in self.children():
            with contextlib.suppress(FileNotFoundError):  # a broken link, or it has just been removed
                if not child.is_folder():
                    found[child.name] = os.stat(child.path).st_size
                elif depth != 1 and not os.path.islink(child.path):
                    found |= {f"{child.name}/{name}": size for name, size in child.sizes(depth and depth - 1).items()}
        return found

    def glob(self, pattern: str) -> list["Place"]:
        """The files below this folder whose paths from here match."""
        matches = re.compile(glob_translate(pattern)).match
        names = self.sizes(None if "**" in pattern else pattern.count("/") + 1)
        return [self / name for name in sorted(names) if matches(name)]

    def before_wildcards(self) -> "Place":
        """The folder in which the location's wildcards begin, or this place if it has none."""
        wild = re.search(r"/?[^/]*[*?\[].*", self.location)
        if wild is None:
            return self
        tail = "/" + wild[0].lstrip("/")
        return type(self)(self.path.removesuffix(tail), self.location.removesuffix(wild[0]) or ".")

    def matches(self) -> list["Place"]:
        """The files that this place names, if its location has wildcards."""
        folder = self.before_wildcards()
        return [] if folder == self else folder.glob(self.path.removeprefix(f"{folder.path}/"))

    def digest(self, most_bytes: int = 256 << 20) -> str:
        """Of the size and the content. Of a file too large to read at every start, of evenly spread samples."""
        size, sample = self.size(), 1 << 20
        count = min(most_bytes // sample, -(-size // sample))
        digest = hashlib.sha256(str(size).encode())
        with self.open() as content:
            for number in range(count):
                content.seek(number * max(0, size - sample) // max(1, count - 1))
                digest.update(content.read(sample))
        return digest.hexdigest()[:16]

    def checksum(self) -> int:
        """Of the whole content."""
        total = 0
        with self.open() as content:
            while block := content.read(8 << 20):
                total = zlib.crc32(block, total)
        return total

    def open(self) -> BufferedReader:
        return self.fs.open(self.path, "rb")

    def read_json(self) -> Json | None:
        """None if the file is missing or damaged."""
        try:
            content = json.loads(self.fs.cat_file(self.path))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
            return None
        return content if isinstance(content, dict) else None

    def make_folder(self) -> None:
        self.fs.makedirs(self.path, exist_ok=True)

    def write(self, content: bytes) -> None:
        """All or nothing, and on disk when it returns."""
        partial = Path(f"{self.path}.{uuid.uuid4().hex[:8]}.partial")
        try:
            partial.write_bytes(content)
            _sync(partial)
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        _sync(partial.parent)

    def write_json(self, content: Json) -> None:
        self.write(json.dumps(content, indent=2).encode() + b"\n")

    def create_exclusively(self, content: bytes) -> None:
        """Raises FileExistsError if someone else was first."""
        with self.fs.open(self.path, "xb") as file:
            file.write(content)

    def remove(self) -> None:
        """A file."""
        Path(self.path).unlink(missing_ok=True)

    def remove_files(self, pattern: str) -> None:
        """Those below this folder whose paths match a regular expression, and then the folders left empty."""
        names = [name for name in self.sizes() if re.fullmatch(pattern, name)]
        for name in names:
            (self / name).remove()
        folders = {folder for name in names for folder in Path(name).parents} | {Path()}
        for folder in sorted(folders, reverse=True) if self.is_local else ():
            if (path := Path(self.path, folder)).is_dir() and not os.listdir(path):
                path.rmdir()

    def move_to(self, target: "Place") -> None:
        """A file, within its storage. The target is always either what it was or this file."""
        target.parent.make_folder()
        os.replace(self.path, target.path)
        _sync(Path(target.path).parent)

    def staging(self) -> Path:
        """A local folder to write this folder's files in; `publish` makes them last."""
        self.make_folder()
        return Path(self.path)

    def staged(self) -> "Place":
        return Place(str(self.staging()), self.location)

    def publish(self, pattern: str = "**", still_open: bool = False) -> None:
        for file in self.glob(pattern):
            _sync(Path(file.path))

    def fetch(self, patterns: Sequence[str] | None = None) -> Path:
        """This file or folder on the local disk; of a folder, at least the files that match."""
        return Path(self.path)


@functools.cache
def _own_scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trainmaster-")


def scratch() -> Path:
    """A local folder that a node's ranks share, and that goes when they do."""
    return Path(os.environ.get(SCRATCH_VARIABLE) or _own_scratch().name)


class _Objects(Place):
    """On S3, where there are no folders and no renames, and a write is all or nothing by itself."""

    @property
    def fs(self) -> Any:
        # Other ranks write too, so a remembered listing would be wrong.
        return fsspec.filesystem("s3", use_listings_cache=False, default_block_size=8 << 20)

    @property
    def url(self) -> str:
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

    def reachable(self) -> "_Objects":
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
        try:
            self.fs.pipe_file(self.path, content, mode="create")
        except OSError as error:  # s3fs knows the refusal only in Amazon's own wording
            if self.exists():
                raise FileExistsError(self.location) from error
            raise

    def remove(self) -> None:
        self.fs.rm_file(self.path)

    def move_to(self, target: Place) -> None:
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def describe_missing(place: Place) -> str:
    """Says what is there instead, which usually shows the typing mistake."""
    parent = place.parent
    names = [child.name for child in parent.children() if not child.name.startswith(".")]
    close = difflib.get_close_matches(place.name, names, n=5, cutoff=0)
    return f"{place.location} does not exist." + (f" {parent.location} holds: {', '.join(close)}." if close else "")
