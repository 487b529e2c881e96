"""Files and folders, wherever a location puts them."""

import contextlib
import difflib
import hashlib
import json
import os
import re
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import fsspec
from fsspec.utils import glob_translate

from trainmaster.api.base import Json


@dataclass(frozen=True)
class StoragePath:
    """A file or folder. Messages and status use `location`, the name by which the user knows it."""

    path: str
    location: str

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
        return True

    @property
    def parent(self) -> "StoragePath":
        return type(self)(self.path.rpartition("/")[0], self.location.rpartition("/")[0] or ".")

    def __truediv__(self, name: str) -> "StoragePath":
        return type(self)(f"{self.path}/{name}", f"{self.location}/{name}")

    # fsspec's own exists, isdir, find and glob take any error for absence. A run must not do that with its checkpoints.

    def exists(self) -> bool:
        return Path(self.path).exists()

    def is_folder(self) -> bool:
        return Path(self.path).is_dir()

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def size(self) -> int:
        return self.fs.size(self.path)

    def _names(self) -> list[str]:
        return os.listdir(self.path or "/")

    def children(self) -> list["StoragePath"]:
        return [self / name for name in sorted(self._names())] if self.is_folder() else []

    def sizes(self, depth: int | None = None) -> dict[str, int]:
        """Of every file below this folder, by its path from here."""
        found = {}
        for child in self.children():
            with contextlib.suppress(FileNotFoundError):  # a broken link, or it has just been removed
                if not child.is_folder():
                    found[child.name] = os.stat(child.path).st_size
                elif depth != 1 and not child.is_link():
                    found |= {f"{child.name}/{name}": size for name, size in child.sizes(depth and depth - 1).items()}
        return found

    def _files_through_links(self, depth: int | None, seen: set[str]) -> list[str]:
        """For reading. A folder that several links lead to counts once."""
        if not self.is_local:
            return list(self.sizes(depth))
        seen.add(os.path.realpath(self.path))
        children = self.children()
        names = [child.name for child in children if child.exists() and not child.is_folder()]
        for child in sorted(filter(StoragePath.is_folder, children), key=StoragePath.is_link):
            if depth != 1 and os.path.realpath(child.path) not in seen:
                names += (f"{child.name}/{name}" for name in child._files_through_links(depth and depth - 1, seen))
        return names

    def glob(self, pattern: str) -> list["StoragePath"]:
        """The files below this folder whose paths from here match."""
        matches = re.compile(glob_translate(pattern)).match
        names = self._files_through_links(None if "**" in pattern else pattern.count("/") + 1, set())
        return [self / name for name in sorted(names) if matches(name)]

    def before_wildcards(self) -> "StoragePath":
        """The folder in which the location's wildcards begin, or this place if it has none."""
        wild = re.search(r"/?[^/]*[*?\[].*", self.location)
        if wild is None:
            return self
        tail = "/" + wild[0].lstrip("/")
        return type(self)(self.path.removesuffix(tail), self.location.removesuffix(wild[0]) or ".")

    def matches(self) -> list["StoragePath"]:
        """The files that this place names, if its location has wildcards."""
        folder = self.before_wildcards()
        return [] if folder == self else folder.glob(self.path.removeprefix(f"{folder.path}/"))

    def stamp(self) -> list[int | str]:
        """Changes when the file is written, and costs no reading."""
        found = os.stat(self.path)
        return [found.st_size, found.st_mtime_ns, found.st_ino]

    def sampled_digest(self, most_bytes: int) -> str:
        """Of the size and the content. Of a file larger than `most_bytes`, of evenly spread samples."""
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
        for folder in sorted(folders, reverse=True):
            (self / str(folder) if folder.parts else self)._remove_if_empty()

    def _remove_if_empty(self) -> None:
        if (path := Path(self.path)).is_dir() and not os.listdir(path):
            path.rmdir()

    def move_to(self, target: "StoragePath") -> None:
        """A file, within its storage. The target is always either what it was or this file."""
        target.parent.make_folder()
        os.replace(self.path, target.path)
        _sync(Path(target.path).parent)

    def staging(self) -> Path:
        """A local folder to write this folder's files in; `publish` makes them last."""
        self.make_folder()
        return Path(self.path)

    def staged(self) -> "StoragePath":
        return StoragePath(str(self.staging()), self.location)

    def publish(self, pattern: str = "**", still_open: bool = False) -> None:
        for file in self.glob(pattern):
            _sync(Path(file.path))

    def fetch(self, patterns: Sequence[str] | None = None) -> Path:
        """This file or folder on the local disk; of a folder, at least the files that match."""
        return Path(self.path)

    def forget_fetched(self) -> None:
        """Of a folder that will change, or is no longer needed on this node."""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def describe_missing(place: StoragePath) -> str:
    """Says what is there instead, which usually shows the typing mistake."""
    parent = place.parent
    names = [child.name for child in parent.children() if not child.name.startswith(".")]
    close = difflib.get_close_matches(place.name, names, n=5, cutoff=0)
    return f"{place.location} does not exist." + (f" {parent.location} holds: {', '.join(close)}." if close else "")
