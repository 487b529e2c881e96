"""Refuses what cannot work before a pod exists, and chooses the launcher."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from trainmaster.api.job import TrainingJob
from trainmaster.api.locations import Location
from trainmaster.api.placement import Launcher
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import ASSIGNMENT_VARIABLE
from trainmaster.api.site import QUEUE_LABEL
from trainmaster.api.spec import Spec
from trainmaster.api.status import Attempt, Status
from trainmaster.planning.advice import admit
from trainmaster.planning.plan import Planner, Verdict
from trainmaster.reconcile.model import Cluster, Obstacle
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.devices import device_claims, find_devices
from trainmaster.rendering.kueue import queue_digest
from trainmaster.rendering.names import child_name
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import TrainerImage, pod_template
from trainmaster.rendering.volumes import volume_holding

_EPHEMERAL_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}
_MAX_VARIABLE_BYTES = 128_000  # Linux refuses to start a process with a longer one


def admit_job(job: TrainingJob, cluster: Cluster, status: Status) -> Verdict:
    """Raises a Failure if no attempt could succeed."""
    spec, most = spec_on_devices(job.spec, cluster.namespace), cluster.namespace.site.max_gpus
    if spec.resources.gpu and most is not None and spec.resources.ranks > most:
        raise Failure(
            Reason.NOT_ALLOWED,
            f"spec.resources: {spec.resources.ranks} GPUs are more than the {most} that a job may have here. "
            "Use fewer, or ask for the chart's jobs.maxGpus to be raised and then edit or recreate the job.",
        )
    planner, last = Planner.of(spec), status.last_attempt
    if status.plan and status.checkpoints and last and last.output == job.spec.output.location:
        planner = planner.keeping(status.plan.engine)
    verdict = admit(planner)
    _check_pod(job, next_status(job, cluster, status, verdict), cluster)
    return verdict


def spec_on_devices(spec: Spec, namespace: Namespace) -> Spec:
    with reading_the_pod_template():
        return find_devices(spec, namespace).spec


def next_status(job: TrainingJob, cluster: Cluster, status: Status, verdict: Verdict) -> Status:
    """Enough of it to render the next attempt."""
    return Status(plan=verdict.plan, attempts=[new_attempt(job, status, cluster, datetime.min)])


def new_attempt(job: TrainingJob, status: Status, cluster: Cluster, now: datetime) -> Attempt:
    last, resources = status.last_training, spec_on_devices(job.spec, cluster.namespace).resources
    number = last.number + 1 if last else 1
    last = status.last_attempt
    # Tries that let go of their nodes share one startTimeout.
    waiting_since = (
        last.admitted_at if last and last.reason == Reason.PARTIAL_START and status.phase != "Suspended" else None
    )
    return Attempt(
        number=number,
        name=child_name(job.metadata, number),
        launcher=_choose_launcher(job, cluster),
        nodes=resources.nodes,
        gpus=resources.ranks if resources.gpu else 0,
        spec_digest=job.spec.pod_digest(),
        output=job.spec.output.location,
        queue=_queue_of(job, cluster),
        queue_digest=queue_digest(job.metadata),
        created_at=now,
        admitted_at=waiting_since or now,
    )


def _queue_of(job: TrainingJob, cluster: Cluster) -> str | None:
    return job.metadata.labels.get(QUEUE_LABEL) or cluster.namespace.default_queue


def _is_queued(job: TrainingJob, cluster: Cluster) -> bool:
    return cluster.namespace.has_kueue and _queue_of(job, cluster) is not None


def _check_countable(spec: Spec, namespace: Namespace) -> None:
    """Depending on its version, Kueue lets such a claim's GPUs past the quota, or never admits the job."""
    for claim in device_claims(spec, namespace.site):
        kind, name = claim
        has_gpus = namespace.claimed_gpus.get(claim, "gpu" in name)
        if has_gpus and (kind == "ResourceClaim" or claim in namespace.open_ended_claims):
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.podTemplate.spec.resourceClaims: Kueue cannot count the GPUs of {kind} {name[:253]}. In a "
                "queue, name a ResourceClaimTemplate whose requests use exactly, with a count and no adminAccess.",
            )


@contextmanager
def reading_the_pod_template() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, StopIteration) as error:
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.podTemplate.spec: not shaped like a pod's spec ({type(error).__name__}: {str(error)[:200]}). "
            "Containers, volumes and variables each need a name, and mounts a name and a mountPath.",
        ) from error


def _check_pod(job: TrainingJob, status: Status, cluster: Cluster) -> None:
    spec, output = job.spec, Location.parse(job.spec.output.location)
    with reading_the_pod_template():
        cluster.policy.check(spec)
        if _is_queued(job, cluster):
            _check_countable(spec, cluster.namespace)
        render_attempt(job, status, TrainerImage(), cluster.namespace)
        pod = pod_template(job, status, TrainerImage(), cluster.namespace)["spec"]
        container = pod["containers"][0]
        holder = volume_holding(output, container["volumeMounts"])
        volumes = {volume["name"]: set(volume) for volume in pod["volumes"]}
        orders = next(variable["value"] for variable in container["env"] if variable["name"] == ASSIGNMENT_VARIABLE)
        size = len(orders)
    if size > _MAX_VARIABLE_BYTES:
        raise Failure(Reason.INVALID_SPEC, f"spec: larger than {_MAX_VARIABLE_BYTES:,} bytes as JSON; shorten it.")

    if (
        output.scheme == ""
        and cluster.ephemeral_pods
        and (holder not in volumes or volumes[holder] & _EPHEMERAL_VOLUMES)
    ):
        raise Failure(
            Reason.OUTPUT_NOT_DURABLE,
            f"spec.output.location: {output.path} would vanish with the pod. "
            "Use pvc://claim/path or s3://bucket/path, or mount a lasting volume there in podTemplate.",
        )
    modes = cluster.claims.get(output.root) if output.scheme == "pvc" else None
    if modes and spec.resources.nodes > 1 and "ReadWriteMany" not in modes:
        raise Failure(
            Reason.OUTPUT_NOT_SHARED,
            f"spec.output.location: claim {output.root} is {', '.join(modes)}, but all {spec.resources.nodes} nodes "
            "write to it. Use a ReadWriteMany claim, or one node.",
        )


def missing_prerequisite(job: TrainingJob, cluster: Cluster) -> Obstacle | None:
    """What may yet appear: GitOps tools apply objects in any order."""
    spec, namespace = job.spec, cluster.namespace
    if namespace.site.require_queue and not _queue_of(job, cluster):
        return Obstacle("QueueRequired", f"Jobs in this namespace must be queued. Add the label {QUEUE_LABEL}.")
    if namespace.site.require_queue and not namespace.has_kueue:
        return Obstacle(
            "QueueRequired",
            "Jobs in this namespace must be queued, but Kueue is not installed. Ask for it to be installed, or for the "
            "chart's jobs.requireQueue to be turned off.",
        )
    for kind, name in device_claims(spec, namespace.site):
        if namespace.claimed_gpus.get((kind, name), 0) is None:
            return Obstacle(
                "ClaimNotFound", f"There is no {kind} {name[:253]} in this namespace. Create it, or fix the name."
            )
    for claim in spec.claims():
        if claim not in cluster.claims:
            return Obstacle(
                "ClaimNotFound",
                f"There is no PersistentVolumeClaim {claim} in this namespace. Create it, or fix the name.",
            )
    if spec.run_policy.launcher == "pytorchjob" and not cluster.serves_pytorchjob:
        return Obstacle(
            "LauncherUnavailable",
            "This cluster does not serve PyTorchJob. Install Kubeflow's training operator, "
            "or set runPolicy.launcher to job.",
        )
    return None


def _choose_launcher(job: TrainingJob, cluster: Cluster) -> Launcher:
    if job.spec.run_policy.launcher != "auto":
        return job.spec.run_policy.launcher
    # Kueue manages Jobs by default. From 0.19 on it manages PyTorchJobs only if it is told to.
    return "pytorchjob" if cluster.serves_pytorchjob and not _is_queued(job, cluster) else "job"
