"""Checks a rank's assignment and claims the output. What is cheap to check comes before what is slow to fetch."""

import transformers

from trainmaster.api.report import Assignment, Outcome
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster_trainer import liveness
from trainmaster_trainer.adapters.choice import adapter_for
from trainmaster_trainer.channel import Orders, Reporter
from trainmaster_trainer.engines.choice import engine_for
from trainmaster_trainer.fitting import real_planner
from trainmaster_trainer.identity import find_identity
from trainmaster_trainer.output.claims import Claim
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.output.record import check_same_run, find_run, has_results
from trainmaster_trainer.run import Run
from trainmaster_trainer.storage import Place
from trainmaster_trainer.tasks.choice import TASKS
from trainmaster_trainer.world import World


def launch(assignment: Assignment, orders: Orders, reporter: Reporter) -> Outcome:
    transformers.logging.disable_progress_bar()
    spec = Spec.model_validate(assignment.spec)
    # At first the other pods may still be waiting for a node or an image. At a restart they are all there.
    with liveness.doing("slow" if orders.restarts else "waiting"):
        world = World(spec.resources)
    root = Place.of(spec.output.location, assignment.volumes)

    reporter.enter("Downloading")
    earlier = world.on_leader(lambda: find_run(root))
    identity = world.on_leader(lambda: find_identity(spec, assignment.volumes, earlier.get("pins", {})))
    world.on_each_node(identity.fetch)
    model = identity.describe(spec)
    planner = real_planner(spec, model, world)
    if "plan" in earlier and world.on_leader(lambda: has_results(root)):
        planner = planner.keeping(earlier["plan"]["engine"])
    plan = reporter.report.plan = admit(planner).plan
    run = Run(
        assignment,
        orders,
        spec,
        world,
        reporter,
        identity,
        model,
        planner.keeping(plan.engine),
        engine_for(plan, world),
        TASKS[spec.task](spec, model),
        adapter_for(spec, model, identity),
        identity.fingerprint(spec, plan.engine, model.sequence_length),
    )
    world.on_leader(lambda: check_same_run(root, run.fingerprint))
    claim = world.on_leader_only(lambda: Claim(root, assignment.uid, assignment.attempt))
    try:
        world.on_leader(lambda: check_same_run(root, run.fingerprint))  # the last writer may have saved meanwhile
        profiler = Profiler(spec.profiling, root, world)
        with profiler.watching_memory():
            return run.go(OutputFolder(root, world.on_leader(lambda: claim.number if claim else 0)), claim, profiler)
    finally:
        if claim:
            claim.release()
