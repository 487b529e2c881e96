"""Has a source's rows tokenized by all cores of all nodes, unless the output already holds the result."""

import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from trainmaster.api.base import Json
from trainmaster.api.inputs import DataSource
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.output.cache import cached, find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.blocks import Part, is_used_whole, join_parts, prepare_blocks

_PARTS_IN_A_ROUND = 8  # of each node, which rank 0 holds at once


def tokenized(
    task: Task,
    entry: DataSource,
    source: Source,
    key: str,
    output: OutputFolder,
    world: World,
    note_rows: Callable[[int], None],
) -> tuple[StoragePath, Json]:
    """The folder, and the tally of its rows."""
    if is_used_whole(task, source):
        return world.on_leader(
            lambda: cached(output, key, lambda folder: task.prepare(entry, source, folder).to_json())
        )
    if found := world.on_leader(lambda: find_cached(output, key)):
        return found

    def counted(parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            note_rows(part.tally.kept + part.tally.counts.dropped)
            yield part

    def build(folder: Path) -> Json:
        return join_parts(task, counted(own) if world.nodes == 1 else _read(spool), folder).to_json()

    own = prepare_blocks(task, entry, source, world.node_cores, world.node, world.nodes)
    with tempfile.TemporaryFile() as spool:
        while world.nodes > 1 and _collect_round(own, world, lambda parts: _write(counted(parts), spool)):
            pass
        return world.on_leader(lambda: cached(output, key, build))


def _collect_round(own: Iterator[Part], world: World, keep: Callable[[list[Part]], None]) -> bool:
    """Returns whether another is needed."""
    batch: list[Part] = []
    world.on_each_node(lambda: batch.extend(itertools.islice(own, _PARTS_IN_A_ROUND)))
    in_order = [part for turn in itertools.zip_longest(*world.gather_on_leader(batch)) for part in turn if part]
    world.on_leader(lambda: keep(in_order))
    has_more, has_failed = world.any(len(batch) == _PARTS_IN_A_ROUND, any(part.failure for part in batch))
    return has_more and not has_failed


def _write(parts: Iterable[Part], spool: IO[bytes]) -> None:
    for part in parts:
        pickle.dump(part, spool)


def _read(spool: IO[bytes]) -> Iterator[Part]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)
