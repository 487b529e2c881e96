"""Decides whether a pod without GPUs runs first, and how much it can do."""

import hashlib
import json
from datetime import datetime, timedelta

from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.locations import Location
from trainmaster.api.reasons import Reason
from trainmaster.api.report import MountedInputs, Outcome, Plan
from trainmaster.api.site import QUEUE_LABEL
from trainmaster.api.spec import Spec
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.planning.cost import for_edited_length
from trainmaster.reconcile.model import Child, Cluster, Obstacle
from trainmaster.rendering.flavors import has_only_gpu_flavors
from trainmaster.rendering.kueue import is_held
from trainmaster.rendering.launchers import BUILT_IN, LAUNCHERS
from trainmaster.rendering.names import child_name
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import TrainerImage, pod_template
from trainmaster.rendering.vllm import VLLM_CONTAINER
from trainmaster.rendering.volumes import tied_to_a_node, volume_holding

_WAIT_OUTSIDE_THE_QUEUE = timedelta(minutes=10)  # an autoscaler's time to add a node
_INPUTS: Json = dict.fromkeys(
    ("task", "model", "lora", "prompt_learning", "distillation", "grpo", "data", "parallelism", "sweep", "image"), True
)
_INPUTS |= {
    "preference": {"loss", "reference"},
    "resources": {"nodes", "min_nodes", "gpu"},
    "optimizer": {"name", "offload"},
    "training": {
        "sequence_length",
        "global_batch_size",
        "micro_batch_size",
        "precision",
        "activation_checkpointing",
        "compile",
        "share_prefixes",
        "vision",
        "seed",
    },
    "evaluation": {"generate", "task"},
    "checkpoints": {"enabled", "background"},
    "output": {"location", "publish"},
}


def inputs_digest(spec: Spec) -> str:
    inputs = spec.model_dump(mode="json", include=_INPUTS, exclude_defaults=True)
    return _digest({name: value for name, value in inputs.items() if value != {}})


def _digest(stated: Json) -> str:
    return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()[:16]


def is_done(spec: Spec, status: Status) -> bool:
    done = status.preparation
    return bool(done and done.reason == Reason.PREPARED and done.inputs_digest == inputs_digest(spec))


def prepared_plan(spec: Spec, status: Status) -> Plan | None:
    """Unless it chose another engine than the one whose checkpoints exist, which it may not have seen."""
    plan = status.preparation.plan if status.preparation and is_done(spec, status) else None
    if plan is None or (status.checkpoints and status.plan and status.plan.engine != plan.engine):
        return None
    return for_edited_length(plan, spec)


def due(job: TrainingJob, status: Status, trial: Status, cluster: Cluster, now: datetime) -> Preparation | None:
    """`trial` is enough to render the attempt that would train. Notes in status what is left out."""
    mode, attempt, last = job.spec.run_policy.prepare, trial.attempts[-1], status.last_training
    # An edit of a finished job may leave nothing to train, which only its output can show.
    is_reopened = last and last.reason == Reason.COMPLETED and status.last_attempt is last
    if is_done(job.spec, status) and not is_reopened:
        return None
    if last and last.started_at and last.spec_digest == attempt.spec_digest:
        return None  # this very spec has been through a trainer's own checks
    status.not_prepared = None
    if mode == "never" or (mode == "auto" and not (attempt.gpus and cluster.ephemeral_pods)):
        return None
    reach: MountedInputs | None = MountedInputs()
    if mode == "auto":
        pod = pod_template(job, trial, TrainerImage(), cluster.namespace)["spec"]
        reach, status.not_prepared = _safe_reach(job.spec, pod, cluster.namespace.access_modes)
    if reach is None:
        return None
    number = status.preparation.number + 1 if status.preparation else 1
    own = {
        "number": number,
        "name": child_name(job.metadata, -number),
        "launcher": BUILT_IN.name,
        "nodes": 1,
        "gpus": 0,
    }
    preparation = Preparation(
        **attempt.model_dump() | own | {"admitted_at": now, "created_at": now},
        after_attempt=last.number if last else 0,
        inputs_digest=inputs_digest(job.spec),
        settings_digest=_settings_digest(job.spec),
        reach=reach,
    )
    if _goes_around_the_queue(job, status, trial, preparation, cluster.namespace):
        preparation.queue = None
    elif is_held(preparation, cluster.namespace):
        launcher = LAUNCHERS[cluster.namespace.queue.launcher]
        preparation.launcher, preparation.name = launcher.name, child_name(job.metadata, -number, launcher.longest_name)
    return preparation


def _settings_digest(spec: Spec) -> str | None:
    stated = spec.preparation.model_dump(exclude_defaults=True)
    return _digest(stated) if stated else None


def _goes_around_the_queue(
    job: TrainingJob, status: Status, trial: Status, preparation: Preparation, namespace: Namespace
) -> bool:
    """A queue that has only GPU flavors would start a GPU node for it."""
    unqueued = preparation.model_copy(update={"queue": None})
    as_if = status.model_copy(update={"plan": trial.plan, "preparation": unqueued})
    pod = pod_template(job, as_if, TrainerImage(), namespace)["spec"]
    has_tried = status.preparation and status.preparation.reason == Reason.REQUEUED
    must_queue = namespace.site.require_queue or namespace.default_queue or has_tried
    return has_only_gpu_flavors(namespace.queue, pod) and not must_queue


def reason_to_replace(
    job: TrainingJob, preparation: Preparation, child: Child | None, obstacle: Obstacle, now: datetime
) -> Outcome | None:
    if job.spec.run_policy.prepare == "never":
        return Outcome.of(Reason.SPEC_CHANGED, "The job is no longer to be prepared.")
    if preparation.settings_digest != _settings_digest(job.spec):
        return Outcome.of(Reason.SPEC_CHANGED, "spec.preparation changed; the job is prepared again.")
    if preparation.queue or preparation.started_at or not job.metadata.labels.get(QUEUE_LABEL):
        return None
    if child and child.suspended:  # Kueue's manageJobsWithoutQueueName
        return Outcome.of(Reason.REQUEUED, "Kueue lets no pod run outside a queue, so preparation enters the job's.")
    if obstacle.reason == "Unschedulable" and now >= preparation.created_at + _WAIT_OUTSIDE_THE_QUEUE:
        return Outcome.of(Reason.REQUEUED, "Preparation found no node outside the job's queue, so it enters that.")
    return None


def _safe_reach(spec: Spec, pod: Json, modes: dict[str, tuple[str, ...]]) -> tuple[MountedInputs | None, str | None]:
    trainer, *others = pod["containers"] + pod.get("initContainers", [])
    tied = tied_to_a_node(pod, modes)
    skipped = "Nothing is checked before the GPUs are taken"
    if "trainmaster" not in str([trainer["command"], trainer.get("args")]):
        return None, f"{skipped}: podTemplate gives the trainer another command."
    for other in (each for each in others if each["name"] != VLLM_CONTAINER):  # which preparation leaves out
        resources = other.get("resources", {})
        asks_for_devices = resources.get("claims") or any("/" in name for name in resources.get("limits", {}))
        if asks_for_devices or any(mount["name"] in tied for mount in other.get("volumeMounts", ())):
            return None, f"{skipped}: container {other['name']} needs a device or a volume of the GPUs' node."

    def obstacle(locations: list[Location]) -> str | None:
        holders = (volume_holding(location, trainer["volumeMounts"]) for location in locations)
        return next((f"{tied[name]}, which only one node can have" for name in holders if name in tied), None)

    data = list(map(Location.parse, spec.data.locations))
    if why := obstacle([location for location in spec.inputs() if location not in data]):
        return None, f"{skipped}: the model's files are on {why}."
    if why := obstacle(data):
        return MountedInputs(
            data=False, output=False
        ), f"Only the model and its fit are checked before the GPUs are taken: the data is on {why}."
    if why := obstacle([Location.parse(spec.output.location)]):
        return MountedInputs(
            output=False
        ), f"The output is not checked, and rows are tokenized again on the GPUs' nodes: it is on {why}."
    return MountedInputs(), None


def follow_edit(spec: Spec, status: Status, attempt: Attempt) -> None:
    """A preparation that is at work goes on through an edit that leaves its inputs alone."""
    is_wanted = spec.run_policy.prepare != "never"
    if (
        isinstance(attempt, Preparation)
        and attempt.started_at
        and is_wanted
        and attempt.inputs_digest == inputs_digest(spec)
    ):
        attempt.spec_digest = status.accepted_digest or attempt.spec_digest


def judged(preparation: Preparation, outcome: Outcome) -> Outcome:
    """Its outcome as the job's. Only training can complete a job."""
    if outcome.cause is Reason.HOST_OUT_OF_MEMORY:  # the usual advice is for training pods
        return Outcome.of(outcome.cause, "The preparation pod ran out of memory. Raise preparation.memory.")
    if outcome.cause.is_success:
        preparation.plan = outcome.report.plan if outcome.report else None
        return Outcome.of(Reason.PREPARED, outcome.message)
    return outcome
