"""Joins the other ranks, and takes the output's lock."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from trainmaster.api.report import Assignment
from trainmaster.api.spec import Spec
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.writer_lock import WriterLock
from trainmaster_trainer.run.resolve import ResolvedJob
from trainmaster_trainer.runtime import liveness, locked_memory
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.runtime.stopping import StopRequest
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath


def connect(assignment: Assignment, options: LaunchOptions, reporter: Reporter) -> tuple[Spec, World]:
    spec = Spec.model_validate(assignment.spec)
    if warning := locked_memory.shortage(spec.resources, locked_memory.raise_limit()):
        reporter.warn(warning)
    # At first the other pods may still be waiting for a node or an image. At a restart they are all there.
    with liveness.doing("slow" if options.restarts else "waiting"):
        return spec, World(spec.resources)


@contextlib.contextmanager
def locked_output(
    check: Callable[[StoragePath], None], root: StoragePath, assignment: Assignment, world: World
) -> Iterator[tuple[OutputFolder, StopRequest]]:
    lock = world.on_leader_only(lambda: WriterLock(root, assignment.uid, assignment.attempt))
    try:
        world.on_leader(lambda: check(root))  # the last writer may have saved meanwhile
        output = OutputFolder(root, world.on_leader(lambda: lock.number if lock else 0))
        yield output, StopRequest(lock.note_stopping if lock else lambda: None)
    finally:
        if lock:
            lock.release()


def fetch_weights_ahead(job: ResolvedJob, world: World) -> None:
    """While the data is opened and the compiler's cache restored. Loading waits for it, and names what goes wrong."""

    def fetch() -> None:
        with contextlib.suppress(Exception):
            for files in job.identity.with_weights(job.spec):
                files.fetch_weights()

    if (job.adapter or not job.earlier) and world.local_rank == 0:  # a checkpoint of the whole model needs no others
        threading.Thread(target=fetch, daemon=True).start()
