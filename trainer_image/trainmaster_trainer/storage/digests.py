"""Digests of all of a file's bytes. A file is read again only when its stamp has changed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import xxhash

from trainmaster.api.base import Json
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.storage.markers import read_versioned, write_versioned
from trainmaster_trainer.storage.paths import StoragePath

_READERS = 8
_FILE = "cache/digests.json"


def digest_of(file: StoragePath) -> str:
    digest = xxhash.xxh3_64()
    with file.open() as content:
        while block := content.read(8 << 20):
            digest.update(block)
            liveness.tick()
    return digest.hexdigest()


@dataclass
class Digests:
    known: Json = field(default_factory=dict)  # by location: the stamp, and the digest that the file had then
    found: Json = field(default_factory=dict)  # the same, of the files that have been asked for

    @classmethod
    def kept_in(cls, root: StoragePath) -> "Digests":
        return cls((read_versioned(root / _FILE) or {}).get("digests", {}))

    def keep_in(self, root: StoragePath) -> None:
        if self.found != self.known:
            (root / _FILE).parent.make_folder()
            write_versioned(root / _FILE, {"digests": self.found})

    def of(self, files: Sequence[StoragePath], are_weights: bool = False) -> list[str]:
        with ThreadPoolExecutor(_READERS) as readers:
            return list(readers.map(self._of, files))

    def _of(self, file: StoragePath) -> str:
        stamp = file.stamp()  # before reading, so that an edit meanwhile is seen at the next start
        entry = self.found.get(file.location) or self.known.get(file.location, {})
        if entry.get("stamp") != stamp:
            entry = {"stamp": stamp, "digest": digest_of(file)}
        self.found[file.location] = entry
        return entry["digest"]


class SampledDigests(Digests):
    """As the fingerprints of format versions 1 and 2 have them. `found` still gets the whole digests."""

    def of(self, files: Sequence[StoragePath], are_weights: bool = False) -> list[str]:
        super().of(files)
        return [file.sampled_digest((4 if are_weights else 256) << 20) for file in files]


class Stamps(Digests):
    """For a command that stores nothing, and so need not read a model's weights to know them."""

    def of(self, files: Sequence[StoragePath], are_weights: bool = False) -> list[str]:
        return [str(file.stamp()) for file in files]
