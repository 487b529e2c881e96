"""Hub models on a volume that outlasts the pods. Preparation fills it, and training has it read-only."""

import hashlib
import os
from dataclasses import dataclass

from huggingface_hub import snapshot_download

from trainmaster.api.report import MODEL_CACHE_VARIABLE
from trainmaster_trainer.storage.paths import StoragePath


@dataclass(frozen=True)
class CachedFiles:
    """Those of one commit that match some patterns."""

    root: StoragePath
    repository: str
    commit: str
    patterns: list[str]

    @property
    def folder(self) -> StoragePath:
        return self.root / self.repository / self.commit

    @property
    def _marker(self) -> StoragePath:
        digest = hashlib.sha256(repr(self.patterns).encode()).hexdigest()[:16]
        return self.folder.parent / f"{self.commit}.{digest}.json"

    def _sizes(self) -> dict[str, int]:
        return {file.name: file.size() for pattern in self.patterns for file in self.folder.glob(pattern)}

    def is_whole(self) -> bool:
        return self._marker.read_json() == self._sizes()

    def fill(self) -> None:
        """The marker is written last, so that a download which was cut short never counts."""
        for name, size in (self._marker.read_json() or {}).items():
            if (file := self.folder / name).exists() and file.size() != size:
                file.remove()  # the hub's client would trust it
        snapshot_download(
            self.repository,
            revision=self.commit,
            local_dir=self.folder.path,
            allow_patterns=self.patterns,
            ignore_patterns="*/*",
        )
        self.folder.publish("*")
        self._marker.write_json(dict(self._sizes()))


def cache_root() -> StoragePath | None:
    return StoragePath(path, path) if (path := os.environ.get(MODEL_CACHE_VARIABLE)) else None
