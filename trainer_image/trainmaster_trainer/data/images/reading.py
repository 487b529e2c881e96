"""Reads and checks the images that rows name."""

import base64
import binascii
import re
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from http.client import HTTPException

import xxhash

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.chats import marks
from trainmaster_trainer.data.images.marking import with_marks
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.models.images.decoding import MOST_BYTES, BadImage, decode
from trainmaster_trainer.models.images.library import ImageWriter, key_of
from trainmaster_trainer.models.images.processor import ImageLayout, ImageProcessor
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.storage.digests import Digests
from trainmaster_trainer.storage.paths import StoragePath

_URL, _DATA_URL = re.compile(r"https?://", re.IGNORECASE), re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_DOWNLOAD_SECONDS = 30


def _file_of(row: Row, reference: str | bytes) -> StoragePath | None:
    if isinstance(reference, bytes) or _URL.match(reference) or _DATA_URL.match(reference) or not row.image_paths:
        return None
    return row.image_paths.find(reference) if len(reference) < 4096 else None


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_SECONDS) as answer:
            return answer.read(MOST_BYTES + 1)
    except (OSError, HTTPException, ValueError) as error:
        raise BadImage(
            f"could not be downloaded ({getattr(error, 'code', None) or type(error).__name__}). Check it"
        ) from error


def _content(row: Row, reference: str | bytes, fetches_urls: bool) -> bytes:
    if isinstance(reference, bytes):
        return reference
    if header := _DATA_URL.match(reference):
        try:
            return base64.b64decode(reference[header.end() :] + "==")
        except (binascii.Error, ValueError) as error:
            raise BadImage("is not whole base64. Encode it again") from error
    if _URL.match(reference):
        if not fetches_urls:
            raise BadImage("is a URL, and none is fetched unasked. Copy it beside the rows, or set data.fetchImageUrls")
        return _download(reference)
    if not (file := _file_of(row, reference)):
        raise BadImage("lies outside this source's folder. Name the folder that holds the images in imageFolder")
    try:
        with file.open() as stored:
            return stored.read(MOST_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise BadImage(f"is not at {file.location}. Fix the path, or set imageFolder") from error
    except PermissionError as error:
        raise BadImage("may not be read. Check its permissions") from error


def _name(reference: str | bytes) -> str:
    """A URL's query and user may hold a secret."""
    if isinstance(reference, bytes) or reference.startswith("data:"):
        return "in it"
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", reference)[:200]


@dataclass(frozen=True)
class ImageReader:
    processor: ImageProcessor
    fetches_urls: bool

    def marked(self, rows: Iterable[Row], writer: ImageWriter) -> Iterator[Row]:
        known: dict[int, ImageLayout] = {}
        for row in rows:
            own: dict[int, ImageLayout] = {}

            def mark(reference: str | bytes, row: Row = row, own: dict[int, ImageLayout] = own) -> str:
                try:
                    key = key_of(content := _content(row, reference, self.fetches_urls))
                    own[key] = known[key] = known.get(key) or self._layout(content)
                except BadImage as problem:
                    raise row.error(f"the image {_name(reference)} {problem}.") from problem
                writer.add(key, content, own[key])
                liveness.tick()
                return marks.image_mark(key)

            yield replace(with_marks(row, mark), images=own)

    def _layout(self, content: bytes) -> ImageLayout:
        if len(content) > MOST_BYTES:
            raise BadImage(f"is larger than {MOST_BYTES >> 20} MiB. Scale it down")
        size = decode(content).size
        try:
            return self.processor.layout(*size)
        except (ValueError, ArithmeticError, LookupError, TypeError) as error:
            raise BadImage(
                f"has {size[0]} x {size[1]} pixels, which the model's processor refuses ({str(error)[:200]}). "
                "Resize it, or check model.imageProcessor"
            ) from error


def references_in(row: Row) -> list[str | bytes]:
    """Of a broken row those before the fault, which is named when the row is read."""
    found: list[str | bytes] = []
    try:
        with_marks(row, lambda reference: found.append(reference) or "?")  # type: ignore[func-returns-value]
    except Failure as failure:
        assert failure.reason is Reason.BAD_DATA
    return found


def digest_of_images(rows: Iterable[Row], digests: Digests) -> str | None:
    """Of those that are files. The others are part of the rows."""
    named = (_file_of(row, reference) for row in rows for reference in references_in(row))
    files = [file for file in dict.fromkeys(filter(None, named)) if file.exists() and not file.is_folder()]
    return xxhash.xxh3_64_hexdigest(" ".join(digests.of(files)).encode()) if files else None
