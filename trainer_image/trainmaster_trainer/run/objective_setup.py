"""Gives an objective a reference model or a teacher, and keeps what it computes with one."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.examples import SampleRef
from trainmaster_trainer.objectives.base import FrozenModel
from trainmaster_trainer.output.cache import cached, find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath

_ROWS_PER_PART = 8192  # what a preemption can lose
_LEAST_ROWS_PER_CALL = 64


@dataclass
class ObjectiveSetup:
    load: Callable[[], FrozenModel]
    corpus: Corpus
    fingerprint: Json
    output: OutputFolder
    world: World

    @functools.cached_property
    def _model(self) -> FrozenModel:
        return self.load()

    def reference_model(self) -> FrozenModel:
        return self._model

    def training_rows(self, most: int) -> Iterator[SampleRef]:
        return map(self.corpus.train.draw, range(min(most, self.corpus.train.epoch_size)))

    def once_for_all_rows(self, compute: Callable[[Iterator[list[SampleRef]]], bytes]) -> bytes:
        parts = []
        for role, count, draw in self.corpus.streams():
            for start in range(0, count, _ROWS_PER_PART):
                rows = range(start, min(count, start + _ROWS_PER_PART))
                # A held-out sample is another when its size is; training rows keep their places in a longer run.
                name = [role, start, rows.stop, None if role == "train" else count, self.fingerprint, self.corpus.keys]
                key = hashlib.sha256(json.dumps(name, sort_keys=True).encode()).hexdigest()[:16]
                parts.append(self._part(key, partial(compute, self._batches(rows, draw))))
        return b"".join(parts)

    def _batches(self, rows: range, draw: Callable[[int], SampleRef]) -> Iterator[list[SampleRef]]:
        size = max(_LEAST_ROWS_PER_CALL, self.corpus.batch_size)
        return (list(map(draw, rows[start : start + size])) for start in range(0, len(rows), size))

    def _part(self, key: str, compute: Callable[[], bytes]) -> bytes:
        def read(folder: StoragePath) -> bytes:
            return (folder / "scores").fetch().read_bytes()

        def write(folder: Path) -> Json:
            (folder / "scores").write_bytes(content)
            return {}

        if found := self.world.on_leader(lambda: find_cached(self.output, key)):
            return self.world.on_leader(lambda: read(found[0]))
        content = b"".join(self.world.gather(compute()))
        self.world.on_leader(lambda: cached(self.output, key, write))
        return content
