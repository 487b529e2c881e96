"""What comes before a job is resolved: its sources are checked, and what its spec leaves open is filled in."""

from trainmaster.api.fields import set_field
from trainmaster.api.report import Assignment
from trainmaster.api.spec import Spec
from trainmaster_trainer.output.checkpoint_files import is_checkpoint
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.run.commits import check_commits
from trainmaster_trainer.run.exporting import export_checkpoint
from trainmaster_trainer.run.telling import with_its_task
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.markers import read_commit, read_marker
from trainmaster_trainer.storage.paths import StoragePath


def _exported(location: str, kind: str, root: StoragePath, volumes: dict[str, str]) -> StoragePath:
    """Into this job's output, where it stays when the other run prunes the checkpoint."""
    folder, prefix = locate(location, volumes), f"from-checkpoint-{digest(location.rstrip('/'), kind)[:8]}-"
    marker = read_marker(folder)
    name = prefix + digest(marker.get("checksums"), marker.get("savedAt"))[:8] if marker else prefix
    if found := [each for each in root.children() if each.name.startswith(name) and read_commit(each)]:
        return found[0]
    (target := root / name).remove_files(".*")  # of a launch that was killed
    export_checkpoint(folder, target, volumes, kind)
    return target


def without_checkpoints(spec: Spec, root: StoragePath, volumes: dict[str, str]) -> Spec:
    """With an export in the place of each checkpoint that it starts from."""
    named = {"model.source": (spec.model.source, "model"), "lora.from": (spec.lora and spec.lora.start, "adapter")}
    if spec.reference_model:
        path, other = spec.reference_model
        named |= {f"{path}.source": (other.source, "model"), f"{path}.adapter": (other.adapter, "adapter")}
    stated = spec.stated()
    for path, (location, kind) in named.items():
        if location and is_checkpoint(location):
            set_field(stated, path, _exported(location, kind, root, volumes).location)
    return spec if stated == spec.stated() else Spec.model_validate(stated)


def settled(spec: Spec, assignment: Assignment, root: StoragePath, world: World, reporter: Reporter) -> Spec:
    def settle() -> Spec:
        own = without_checkpoints(spec, root, assignment.volumes)
        reads_rows = not assignment.preparation or assignment.preparation.data
        return own if own.kind.trains else with_its_task(own, assignment.volumes, reads_rows)

    reporter.enter("Downloading")
    check_commits(spec, assignment, world)
    return world.on_leader(settle)
