"""Keeps what the compiler made beside the output, so that a restart on another node does not compile again."""

import zlib

import torch
from torch._dynamo.utils import counters
from torch.compiler._cache import CacheArtifactManager

from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath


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
        self._graphs_kept = 0

    def _file(self, rank: int) -> StoragePath:
        return self._output.root / (f"compiled-{rank}.bin" if rank else "compiled.bin")

    def restore(self) -> None:
        def unpack() -> None:
            if file := next(
                filter(StoragePath.exists, map(self._file, (self._world.rank, self._world.local_rank))), None
            ):
                with file.open() as stored:
                    checksum, content = stored.read(4), stored.read()
                if checksum == zlib.crc32(content).to_bytes(4):  # otherwise it is compiled again
                    torch.compiler.load_cache_artifacts(content)

        self._world.on_every_rank(unpack)

    @property
    def has_news(self) -> bool:
        """On this rank. Validation, or a pass of a new shape, compiles long after the first step."""
        return counters["stats"]["unique_graphs"] > self._graphs_kept

    def keep(self) -> None:
        self._graphs_kept = counters["stats"]["unique_graphs"]
        content, keys = _everything_compiled()
        is_first = self._world.gather(keys).index(keys) == self._world.rank

        def write() -> None:
            if content and is_first:
                self._output.check_lock()
                self._file(self._world.rank).write(zlib.crc32(content).to_bytes(4) + content)

        self._world.on_every_rank(write)
