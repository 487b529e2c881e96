"""Prepares a source's rows in blocks, on several processes. The blocks are the same however many take them."""

import gc
import itertools
import multiprocessing
import os
import signal
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure
from trainmaster_trainer.data.images.paths import ImagePaths
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.data.sources import Source, TokenSource
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.data.tokenizing import in_chunks
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.processes import signal_when_parent_dies
from trainmaster_trainer.storage.digests import Digests
from trainmaster_trainer.tasks.base import Task

_MOST_WORKERS = 16  # about as many as one reader keeps busy
_BLOCKS_ALONE = 4  # so few are done before workers would have started


@dataclass
class Block:
    """Some rows, in a form that is quick to send, and a source of them."""

    entry: DataSource
    plain_rows: list[tuple[dict[str, Any], str, bool, bool, ImagePaths | None]]

    def contents(self, digests: Digests) -> dict[str, str]:
        return {}

    def rows(self, shapes: list[tuple[str, ...]], whole_texts: bool = False) -> Iterator[Row]:
        columns = Columns(self.entry.columns)
        return (Row(values, origin, columns, cut, rest, paths) for values, origin, cut, rest, paths in self.plain_rows)


@dataclass
class Part:
    """What became of a block."""

    files: dict[str, bytes] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    failure: Failure | None = None  # kept until its turn, so that the first broken row is the one that is named


def _size(value: Any, depth: int = 4) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if not (depth and isinstance(value, dict | list)):
        return 1
    if isinstance(value, list) and value and isinstance(value[0], int):
        return len(value)
    items = value.values() if isinstance(value, dict) else value
    return sum([len(each) if type(each) is str else _size(each, depth - 1) for each in items])


def _blocks(task: Task, entry: DataSource, source: Source) -> Iterator[Block | Failure]:
    try:
        for number, rows in enumerate(
            in_chunks(task.rows(entry, source), lambda row: _size(row.values) + task.hidden_size(row))
        ):
            entry = entry if number else task.settled(entry, rows[0])
            liveness.tick()
            yield Block(
                entry, [(row.values, row.origin, row.continued, row.continues, row.image_paths) for row in rows]
            )
    except Failure as failure:
        yield failure


def _prepared(task: Task, block: Block | Failure) -> Part:
    if isinstance(block, Failure):
        return Part(failure=block)
    with tempfile.TemporaryDirectory() as folder:
        try:
            tally = task.prepare(block.entry, block, Path(folder))
        except Failure as failure:
            return Part(failure=failure)
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    return Part(files, tally)


_workers_task: Task


def _become_worker(task: Task) -> None:
    global _workers_task
    _workers_task = task
    signal_when_parent_dies(signal.SIGKILL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _in_worker(block: Block | Failure) -> Part:
    return _prepared(_workers_task, block)


def prepare_blocks(
    task: Task, entry: DataSource, source: Source, cores: int, node: int = 0, nodes: int = 1
) -> Iterator[Part]:
    """This node's share of them, in order. Every node reads all the rows, which costs little beside tokenizing."""
    gc.freeze()  # or the collector would go through all that torch has imported, again and again
    blocks = itertools.islice(_blocks(task, entry, source), node, None, nodes)
    workers = min(cores, _MOST_WORKERS)
    for block in itertools.islice(blocks, _BLOCKS_ALONE if workers > 1 else None):
        yield _prepared(task, block)
    # Forked, since a new process would take longer to import and load the tokenizer than most data takes.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _become_worker, (task,))
    waiting: deque[tuple[Block | Failure, Future[Part]]] = deque()

    def oldest() -> Part:
        block, future = waiting.popleft()
        # A row can be nested too deeply to be sent.
        return _prepared(task, block) if isinstance(future.exception(), RecursionError) else future.result()

    try:
        for block in blocks:
            waiting.append((block, pool.submit(_in_worker, block)))
            if len(waiting) > 2 * workers:
                yield oldest()
        while waiting:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def join_parts(task: Task, parts: Iterable[Part], folder: Path) -> Tally:
    tally = Tally()

    def files() -> Iterator[dict[str, bytes]]:
        for part in parts:
            if part.failure:
                raise part.failure
            tally.add(part.tally)
            yield part.files

    task.join(files(), folder)
    return tally


def is_used_whole(task: Task, source: Source) -> bool:
    """Token files have no rows to share out."""
    return isinstance(source, TokenSource) and task.reads_token_files


def prepare_here(task: Task, entry: DataSource, source: Source, folder: Path) -> Tally:
    if is_used_whole(task, source):
        return task.prepare(entry, source, folder)
    return join_parts(task, prepare_blocks(task, entry, source, cores=1), folder)
