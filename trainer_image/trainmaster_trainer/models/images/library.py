"""A job's images, copied beside its tokenized rows, and found by their content.

In an example, each token that stands for an image's features is that image's key, which is negative. So whatever
compares tokens, such as a prefix tree or the search for repeated rows, also compares images.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from trainmaster.planning.images import ImageLoad
from trainmaster_trainer.models.images.decoding import decode, thumbnail_url
from trainmaster_trainer.models.images.processor import ImageLayout, ImageProcessor

_CONTENTS, _INDEX = "images", "image_index"
_ENTRY = np.dtype([(name, "<i8") for name in ("key", "start", "bytes", "tokens", "columns", "patches")])


def key_of(content: bytes) -> int:
    return -2 - (xxhash.xxh3_64_intdigest(content) >> 2)


class ImageWriter:
    """Each distinct image once, as its file has it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._end, self._seen = folder, 0, set[int]()

    def add(self, key: int, content: bytes, layout: ImageLayout) -> None:
        self._append(key, content, layout[1:])

    def _append(self, key: int, content: bytes, sizes: Sequence[Any]) -> None:
        if key in self._seen:
            return
        self._seen.add(key)
        with (self._folder / _CONTENTS).open("ab") as contents, (self._folder / _INDEX).open("ab") as index:
            index.write(np.array([(key, self._end, len(content), *sizes)], _ENTRY).tobytes())
            self._end += contents.write(content)

    def add_all(self, files: dict[str, bytes]) -> None:
        """What another writer has left in its folder."""
        for key, start, size, *sizes in np.frombuffer(files.get(_INDEX, b""), _ENTRY).tolist():
            self._append(key, files[_CONTENTS][start : start + size], sizes)


def has_images(folder: Path) -> bool:
    return (folder / _INDEX).exists()


def runs_of(tokens: np.ndarray) -> Iterator[tuple[int, int]]:
    """Where each stretch of one image's tokens starts and ends."""
    edges = [0, *(np.flatnonzero(np.diff(np.minimum(tokens, 0))) + 1).tolist(), len(tokens)]
    return ((start, end) for start, end in itertools.pairwise(edges) if start < end and tokens[start] < 0)


class ImageLibrary:
    def __init__(self, processor: ImageProcessor, folders: Iterable[Path], vision: Any, rows: int) -> None:
        """`vision`: the tower's config. `rows`: how many share these images."""
        self.processor, self._folders = processor, list(folders)
        indexes = [np.fromfile(folder / _INDEX, _ENTRY) for folder in self._folders]
        entries, owners = np.concatenate(indexes), np.repeat(np.arange(len(indexes)), list(map(len, indexes)))
        self._keys, first = np.unique(entries["key"], return_index=True)
        self._entries, self._owners = entries[first], owners[first]
        width, patches = getattr(vision, "embed_dim", None) or vision.hidden_size, self._entries["patches"]
        ffn, layers = (
            getattr(vision, "intermediate_size", 4 * width),
            getattr(vision, "depth", 0) or vision.num_hidden_layers,
        )
        self.load = ImageLoad(len(first), int(patches.max()), int(patches.sum()) / rows, width, ffn, layers)

    def entry(self, key: int) -> Any:
        return self._entries[self._place(key)]

    def _place(self, key: int) -> int:
        place = int(np.searchsorted(self._keys, key))
        assert self._keys[place] == key
        return place

    def open(self, key: int) -> Image.Image:
        entry = self.entry(key)
        with (self._folders[self._owners[self._place(key)]] / _CONTENTS).open("rb") as contents:
            contents.seek(entry["start"])
            return decode(contents.read(entry["bytes"]))

    def keys_in(self, tokens: Any) -> list[int]:
        """Of an example's images, in their order."""
        found, place = [], 0
        of_images = [token for token in np.asarray(tokens).tolist() if token < 0]
        while place < len(of_images):
            found.append(int(of_images[place]))
            place += int(self.entry(found[-1])["tokens"])
        return found

    def thumbnails(self, tokens: Any) -> list[str]:
        return [thumbnail_url(self.open(key)) for key in self.keys_in(tokens)]
