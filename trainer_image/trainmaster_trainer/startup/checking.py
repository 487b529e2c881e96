"""The checks that cost little, which both a preparation and a launch make before anything slow."""

from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster.planning.plan import Planner
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.engines.choice import check_torch
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.record import check_same_run, find_run, has_results
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.startup.first_release import as_this_release_sees_it
from trainmaster_trainer.startup.fitting import real_planner
from trainmaster_trainer.startup.identity import Identity, find_identity
from trainmaster_trainer.storage.paths import StoragePath


@dataclass(frozen=True)
class Checked:
    identity: Identity
    model: ModelDescription
    second: ModelDescription | None
    adapter: Adapter | None
    planner: Planner  # which keeps to the plan's engine
    plan: Plan
    fingerprint: Json

    def check_output(self, root: StoragePath) -> None:
        check_same_run(
            root, as_this_release_sees_it(find_run(root), self.fingerprint, self.identity.inputs), self.fingerprint
        )


def check_job(spec: Spec, volumes: dict[str, str], root: StoragePath, world: World) -> Checked:
    earlier = world.on_leader(lambda: find_run(root))
    identity = world.on_leader(lambda: find_identity(spec, volumes, earlier.get("pins", {})))
    world.on_each_node(identity.fetch)
    model = identity.describe(spec)
    second = identity.describe_second(spec, model)
    adapter = identity.adapter(spec, model)
    as_adapted = spec.model_copy(update={"lora": getattr(adapter, "settings", None)})  # lora.from has its own rank
    planner = real_planner(as_adapted, model, second, world)
    if "plan" in earlier and world.on_leader(lambda: has_results(root)):
        planner = planner.keeping(earlier["plan"]["engine"])
    plan = admit(planner).plan
    check_torch(spec, plan)
    fingerprint = identity.fingerprint(spec, plan.engine, model.sequence_length)
    return Checked(identity, model, second, adapter, planner.keeping(plan.engine), plan, fingerprint)
