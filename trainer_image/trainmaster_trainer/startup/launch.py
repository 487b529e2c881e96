"""Checks a rank's assignment and locks the output. What is cheap to check comes before what is slow to fetch."""

import contextlib
import threading

import transformers

from trainmaster.api.report import Assignment, Outcome
from trainmaster.api.spec import Spec
from trainmaster_trainer.engines.choice import engine_for
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.output.publishing import check_access
from trainmaster_trainer.output.record import has_results
from trainmaster_trainer.output.writer_lock import WriterLock
from trainmaster_trainer.runtime import liveness, locked_memory
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.startup.checking import check_job
from trainmaster_trainer.startup.run import Run
from trainmaster_trainer.startup.tasks import TASKS
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.unpickling import restrict_unpickling


def launch(assignment: Assignment, options: LaunchOptions, reporter: Reporter) -> Outcome:
    transformers.logging.disable_progress_bar()
    restrict_unpickling()
    spec = Spec.model_validate(assignment.spec)
    if warning := locked_memory.shortage(spec.resources, locked_memory.raise_limit()):
        reporter.warn(warning)
    # At first the other pods may still be waiting for a node or an image. At a restart they are all there.
    with liveness.doing("slow" if options.restarts else "waiting"):
        world = World(spec.resources)
    root = locate(spec.output.location, assignment.volumes)

    reporter.enter("Downloading")
    job = check_job(spec, assignment.volumes, root, world)
    reporter.report.plan = job.plan
    parts = job.identity, job.model, job.second, job.planner, engine_for(job.plan, world)
    run = Run(
        assignment,
        options,
        spec,
        world,
        reporter,
        *parts,
        TASKS[spec.task].rows(spec, job.model),
        job.adapter,
        job.fingerprint,
    )
    world.on_leader(lambda: job.check_output(root))
    world.on_leader(lambda: check_access(spec.output))
    lock = world.on_leader_only(lambda: WriterLock(root, assignment.uid, assignment.attempt))
    try:
        world.on_leader(lambda: job.check_output(root))  # the last writer may have saved meanwhile
        # A checkpoint of the whole model needs no other weights.
        if (job.adapter or not world.on_leader(lambda: has_results(root))) and world.local_rank == 0:
            threading.Thread(target=_fetch_ahead, args=(job.identity.with_weights(spec),), daemon=True).start()
        profiler = Profiler(spec.profiling, root, world)
        with profiler.watching_memory():
            return run.go(OutputFolder(root, world.on_leader(lambda: lock.number if lock else 0)), lock, profiler)
    finally:
        if lock:
            lock.release()


def _fetch_ahead(models: list[ModelFiles]) -> None:
    """While the data is opened and the compiler's cache restored. Loading waits for it, and names what goes wrong."""
    with contextlib.suppress(Exception):
        for files in models:
            files.fetch_weights()
