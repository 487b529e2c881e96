"""Keeps what the compiler made beside the output, so that a restart on another node does not compile again.

Loading it runs it, so it is signed with a key that the output's other writers lack. Without a key it is not kept.
"""

import hmac
import os

import torch
from torch._dynamo.utils import counters
from torch.compiler._cache import CacheArtifactManager

from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath

KEY_VARIABLE = "TRAINMASTER_COMPILE_CACHE_KEY"
_SIGNATURE_BYTES = 32


def _everything_compiled() -> tuple[bytes, list[str]]:
    """torch appends each save to the last, and then loads only what came last. So each is made its first."""
    entries = dict(CacheArtifactManager._new_cache_artifacts)
    content, info = torch.compiler.save_cache_artifacts() or (b"", None)
    CacheArtifactManager._serializer.clear()
    CacheArtifactManager._new_cache_artifacts.update(entries)
    return content, sorted(set(info.inductor_artifacts)) if info else []


class CompileCache:
    """torch keys each entry by its graph, its own version, the card and the card's number in its node.

    So each GPU of a node has a file, a stale entry is only a miss, and ranks with the same entries share a file.
    """

    def __init__(self, output: OutputFolder, world: World) -> None:
        self._output, self._world = output, world
        self._graphs_kept, self._key = 0, os.environ.get(KEY_VARIABLE, "").strip().encode()

    def _file(self, rank: int) -> StoragePath:
        return self._output.home / (f"compiled-{rank}.bin" if rank else "compiled.bin")

    def _signature(self, content: bytes) -> bytes:
        return hmac.digest(self._key, content, "sha256")

    def restore(self) -> None:
        def unpack() -> None:
            if file := next(
                filter(StoragePath.exists, map(self._file, (self._world.rank, self._world.local_rank))), None
            ):
                with file.open() as stored:
                    signature, content = stored.read(_SIGNATURE_BYTES), stored.read()
                if hmac.compare_digest(signature, self._signature(content)):  # otherwise it is compiled again
                    torch.compiler.load_cache_artifacts(content)

        if self._key:
            self._world.on_every_rank(unpack)

    @property
    def has_news(self) -> bool:
        """On this rank. Validation, or a micro-batch of a new shape, compiles long after the first step."""
        return bool(self._key) and counters["stats"]["unique_graphs"] > self._graphs_kept

    def keep(self) -> None:
        self._graphs_kept = counters["stats"]["unique_graphs"]
        content, keys = _everything_compiled()
        is_first = self._world.gather(keys).index(keys) == self._world.rank

        def write() -> None:
            if content and is_first:
                self._output.check_lock()
                self._file(self._world.rank).write(self._signature(content) + content)

        self._world.on_every_rank(write)
