"""Holds a job to what its `job://` sources had committed when they were pinned."""

from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Assignment
from trainmaster.api.spec import Spec
from trainmaster_trainer.output.replacing import commit_digest, read_export
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.locations import locate


def check_commits(spec: Spec, assignment: Assignment, world: World) -> None:
    used = {folder: pinned for folder, pinned in assignment.commits.items() if Location.parse(folder) in spec.inputs()}

    def check() -> None:
        for folder, pinned in used.items():
            if commit_digest(read_export(locate(folder, assignment.volumes)) or {}) != pinned:
                raise Failure(
                    Reason.SOURCE_CHANGED,
                    f"{folder} is no longer what its job had committed when this one began: it was trained again, "
                    "edited or deleted. To start from that job's present result, give output.location a new folder.",
                )

    if used:
        world.on_leader(check)
