"""The variables that tell a pod's trainer what to do."""

import json

from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.report import ASSIGNMENT_VARIABLE, Assignment, Plan
from trainmaster.api.status import Preparation, Status
from trainmaster.planning.cost import for_edited_length
from trainmaster.planning.environment import tuning_variables
from trainmaster.rendering.containers import as_env
from trainmaster.rendering.volumes import SCRATCH, mount_path


def assignment_of(job: TrainingJob, status: Status, volumes: dict[str, str]) -> Assignment:
    last = status.last_attempt
    assert last
    preparation = last if isinstance(last, Preparation) else None
    return Assignment(
        uid=job.metadata.uid,
        attempt=preparation.after_attempt + 1 if preparation else last.number,
        preparation=preparation.reach if preparation else None,
        spec=(job.spec if preparation else job.spec.on_nodes(last.nodes)).for_trainer(),
        volumes=volumes,
        commits=status.pinned_commits,
        last_step=status.progress.step if status.progress else 0,
    )


def trainer_variables(job: TrainingJob, status: Status, plan: Plan) -> list[Json]:
    volumes = {claim: mount_path(claim) for claim in job.spec.claims()}
    assignment = assignment_of(job, status, volumes)
    variables = {
        # The kubelet expands $(NAME) in values, which could copy a secret into the spec.
        ASSIGNMENT_VARIABLE: json.dumps(assignment.to_json()).replace("$", r"\u0024"),
        "HOME": SCRATCH,
        "TMPDIR": SCRATCH,
        "USER": "trainer",  # torch looks the user up, and the UID may have no passwd entry
    } | tuning_variables(job.spec, plan)
    gpu = job.spec.resources.gpu
    if (
        gpu
        and gpu.type
        and status.preparation
        and status.preparation.plan
        and for_edited_length(status.preparation.plan, job.spec) == plan
    ):
        variables |= plan.variables or {}  # the trainer will know nothing that this plan did not
    if not job.spec.resources.gpu:
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"  # NVIDIA's images ask for every GPU of the node
    return as_env(variables)
