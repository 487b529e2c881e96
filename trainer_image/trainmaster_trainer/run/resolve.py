"""Resolves a job: its inputs, its identity and its plan. Preparation and training make the same checks here."""

from dataclasses import dataclass, replace

from trainmaster.api.base import Json
from trainmaster.api.identity import differences
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.publishing import check_access
from trainmaster_trainer.output.record import RunRecord, check_same_run, different_run, find_run, has_results
from trainmaster_trainer.run.earlier_releases import as_this_release_sees_it, began_earlier, with_its_settings
from trainmaster_trainer.run.identity import Identity
from trainmaster_trainer.run.locating import find_identity
from trainmaster_trainer.run.planning import Planner, first_plan
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.digests import Digests, SampledDigests
from trainmaster_trainer.storage.paths import StoragePath


@dataclass(frozen=True)
class ResolvedJob:
    spec: Spec  # with the settings that an earlier release began it with
    identity: Identity
    earlier: RunRecord | None  # of the output, if that has results
    model: ModelDescription
    reference: ModelDescription | None  # a teacher, or a stated reference
    adapter: Adapter | None
    planner: Planner  # which keeps to the plan's engine
    plan: Plan
    fingerprint: Json

    @property
    def is_earlier_run(self) -> bool:
        return self.identity.is_earlier_run

    def record_in(self, root: StoragePath) -> RunRecord | None:
        return as_this_release_sees_it(find_run(root), self.fingerprint, self.identity.inputs)

    def check_output(self, root: StoragePath) -> None:
        check_same_run(root, record := self.record_in(root), self.fingerprint)
        # The fingerprint of an earlier release has only samples of large files.
        then, now = (record and self.is_earlier_run and record.digests) or {}, self.identity.whole_digests
        if changed := differences(*({key: each[key] for key in then.keys() & now} for each in (then, now))):
            raise different_run(root, f"the content of {changed}")

    def with_model(self, model: ModelDescription, world: World) -> "ResolvedJob":
        """Planned anew, if the rows have decided its length or its classes, or have images."""
        if (
            model.sequence_length == self.model.sequence_length
            and model.config is self.model.config
            and not model.images
        ):
            return replace(self, model=model)
        return _planned(self.spec, self.identity, self.earlier, model, world)


def _planned(
    spec: Spec, identity: Identity, earlier: RunRecord | None, model: ModelDescription, world: World
) -> ResolvedJob:
    reference, adapter = identity.describe_reference(spec, model), identity.adapter(spec, model)
    if reference:  # so that one which does not fit is refused now
        identity.adapter_of_reference(spec, reference)
    as_adapted = spec.model_copy(update={"lora": getattr(adapter, "settings", None)})  # lora.from has its own rank
    planner, plan = first_plan(as_adapted, model, reference, world, earlier.plan.get("engine") if earlier else None)
    fingerprint = identity.fingerprint(spec, plan.engine, model.sequence_length)
    return ResolvedJob(spec, identity, earlier, model, reference, adapter, planner, plan, fingerprint)


def resolve(
    spec: Spec,
    volumes: dict[str, str],
    root: StoragePath,
    world: World,
    reporter: Reporter,
    sweep: tuple[StoragePath, dict[str, str]] | None = None,
) -> ResolvedJob:
    """`sweep`: of a trial, the sweep's folder and the hub commits that all its trials keep to."""
    reporter.enter("Downloading")
    record, is_begun = world.on_leader(lambda: (find_run(root), has_results(root)))
    # A run keeps to its commits. An evaluation is of the model as it is now.
    earlier, (home, pins) = (
        record if is_begun else None,
        sweep or (root, record.pins if record and spec.kind.trains else {}),
    )
    spec, is_earlier_run = (with_its_settings(spec, earlier), True) if began_earlier(earlier) else (spec, False)

    def identify() -> Identity:
        digests = (SampledDigests if is_earlier_run else Digests).kept_in(home)
        identity = find_identity(spec, volumes, pins, digests, is_earlier_run)
        if not earlier:
            identity.check_adapters_base(spec)
        return identity

    identity = world.on_leader(identify)
    world.on_each_node(identity.fetch)
    model = identity.describe(spec)
    if earlier and not (spec.training.sequence_length or spec.kind.reads_documents):  # the same rows will give it again
        model = replace(model, sequence_length=min(earlier.fingerprint["training.sequenceLength"], model.length_limit))
    job = _planned(spec, identity, earlier, model, world)
    reporter.report.plan = job.plan
    world.on_leader(lambda: job.check_output(root))
    world.on_leader(lambda: check_access(spec.output))
    return job
