"""Refuses what cannot work before a pod exists."""

from trainmaster.api.job import TrainingJob
from trainmaster.api.locations import BUCKET_FORMS, Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import ASSIGNMENT_VARIABLE
from trainmaster.api.spec import Spec
from trainmaster.api.status import Status
from trainmaster.planning.advice import admit
from trainmaster.planning.plan import Planner
from trainmaster.planning.sweeps import plan_trials
from trainmaster.planning.verdict import Verdict
from trainmaster.reconcile.attempts import is_queued, next_status, reading_the_pod_template, spec_on_devices
from trainmaster.reconcile.model import Cluster
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.devices import device_claims
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import TrainerImage, pod_template
from trainmaster.rendering.volumes import volume_holding

_EPHEMERAL_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}
_MAX_VARIABLE_BYTES = 128_000  # Linux refuses to start a process with a longer one


def admit_job(job: TrainingJob, cluster: Cluster, status: Status) -> Verdict:
    """Raises a Failure if no attempt could succeed."""
    spec, most = spec_on_devices(job.spec, cluster.namespace), cluster.namespace.site.max_gpus
    if most is not None and spec.resources.gpus > most:
        raise Failure(
            Reason.NOT_ALLOWED,
            f"spec.resources: {spec.resources.gpus} GPUs are more than the {most} that a job may have here. "
            "Use fewer, or ask for the chart's jobs.maxGpus to be raised and then edit or recreate the job.",
        )
    last = status.last_attempt
    has_saved = status.checkpoints and last and last.output == job.spec.output.location and not spec.sweep

    def plan(each: Spec) -> Verdict:
        return admit(Planner.of(each).keeping(status.plan.engine) if status.plan and has_saved else Planner.of(each))

    verdict = plan_trials(spec, plan)
    _check_pod(job, next_status(job, cluster, status, verdict), cluster)
    return verdict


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


def _check_pod(job: TrainingJob, status: Status, cluster: Cluster) -> None:
    spec, output = job.spec, Location.parse(job.spec.output.location)
    with reading_the_pod_template():
        cluster.policy.check(spec)
        if is_queued(job, cluster):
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
            f"Use pvc://claim/path, {BUCKET_FORMS}, or mount a lasting volume there in podTemplate.",
        )
    modes = cluster.claims.get(output.root) if output.scheme == "pvc" else None
    if modes and spec.resources.nodes > 1 and "ReadWriteMany" not in modes:
        raise Failure(
            Reason.OUTPUT_NOT_SHARED,
            f"spec.output.location: claim {output.root} is {', '.join(modes)}, but all {spec.resources.nodes} nodes "
            "write to it. Use a ReadWriteMany claim, or one node.",
        )
