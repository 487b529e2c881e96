"""Checks a rank's assignment and locks the output. What is cheap to check comes before what is slow to fetch."""

import transformers

from trainmaster.api.report import Assignment, Outcome
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster_trainer.engines.choice import engine_for
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.output.publishing import check_access
from trainmaster_trainer.output.record import check_same_run, find_run, has_results
from trainmaster_trainer.output.writer_lock import WriterLock
from trainmaster_trainer.runtime import liveness, locked_memory
from trainmaster_trainer.runtime.channel import LaunchOptions, Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.startup.fitting import real_planner
from trainmaster_trainer.startup.identity import find_identity
from trainmaster_trainer.startup.run import Run
from trainmaster_trainer.startup.tasks import TASKS
from trainmaster_trainer.storage.locations import locate


def launch(assignment: Assignment, options: LaunchOptions, reporter: Reporter) -> Outcome:
    transformers.logging.disable_progress_bar()
    spec = Spec.model_validate(assignment.spec)
    if warning := locked_memory.shortage(spec.resources, locked_memory.raise_limit()):
        reporter.warn(warning)
    # At first the other pods may still be waiting for a node or an image. At a restart they are all there.
    with liveness.doing("slow" if options.restarts else "waiting"):
        world = World(spec.resources)
    root = locate(spec.output.location, assignment.volumes)

    reporter.enter("Downloading")
    earlier = world.on_leader(lambda: find_run(root))
    identity = world.on_leader(lambda: find_identity(spec, assignment.volumes, earlier.get("pins", {})))
    world.on_each_node(identity.fetch)
    model = identity.describe(spec)
    second = identity.describe_second(spec, model)
    adapter = identity.adapter(spec, model)
    as_adapted = spec.model_copy(update={"lora": getattr(adapter, "settings", None)})  # lora.from has its own rank
    planner = real_planner(as_adapted, model, second, world)
    if "plan" in earlier and world.on_leader(lambda: has_results(root)):
        planner = planner.keeping(earlier["plan"]["engine"])
    plan = reporter.report.plan = admit(planner).plan
    run = Run(
        assignment,
        options,
        spec,
        world,
        reporter,
        identity,
        model,
        second,
        planner.keeping(plan.engine),
        engine_for(plan, world),
        TASKS[spec.task].rows(spec, model),
        adapter,
        identity.fingerprint(spec, plan.engine, model.sequence_length),
    )
    world.on_leader(lambda: check_same_run(root, run.earlier_run(root), run.fingerprint))
    world.on_leader(lambda: check_access(spec.output))
    lock = world.on_leader_only(lambda: WriterLock(root, assignment.uid, assignment.attempt))
    try:
        world.on_leader(
            lambda: check_same_run(root, run.earlier_run(root), run.fingerprint)
        )  # the last writer may have saved meanwhile
        profiler = Profiler(spec.profiling, root, world)
        with profiler.watching_memory():
            return run.go(OutputFolder(root, world.on_leader(lambda: lock.number if lock else 0)), lock, profiler)
    finally:
        if lock:
            lock.release()
