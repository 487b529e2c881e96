"""The one pod template that both launchers wrap."""

import json
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.locations import Location
from trainmaster.api.report import ASSIGNMENT_VARIABLE, REPORT_PORT, Assignment, Plan
from trainmaster.api.site import GPU_RESOURCE
from trainmaster.api.spec import Spec
from trainmaster.api.status import Status
from trainmaster.api.units import seconds
from trainmaster.planning.environment import tuning_variables
from trainmaster.rendering import affinity, requests
from trainmaster.rendering.devices import find_devices, stated_template
from trainmaster.rendering.kueue import topology_annotations
from trainmaster.rendering.merge import merge
from trainmaster.rendering.names import CONTAINER, attempt_labels, chosen_labels
from trainmaster.rendering.namespace import Namespace

DEFAULT_IMAGE = "trainmaster-trainer:0.1.0"
RENDEZVOUS_PORT = 23456
_SCRATCH = "/scratch"
_USER_ID = 1000


@dataclass(frozen=True)
class TrainerImage:
    """For jobs that name none."""

    name: str = DEFAULT_IMAGE
    pull_secrets: tuple[str, ...] = ()


def pod_template(
    job: TrainingJob, status: Status, default_image: TrainerImage, namespace: Namespace | None = None
) -> Json:
    assert status.plan
    namespace = namespace or Namespace()
    site, devices = namespace.site, find_devices(job.spec, namespace)
    job = job.model_copy(update={"spec": (spec := devices.spec)})
    attempt = status.attempts[-1]
    volumes, mounts = _volumes(spec)
    container = {
        "name": CONTAINER,
        "image": spec.image or default_image.name,
        "command": ["trainmaster-trainer"],
        "env": merge(_environment(job, status, status.plan), [variable.stated() for variable in spec.env], "env"),
        "envFrom": [source.stated() for source in spec.env_from],
        "ports": [
            {"name": "pytorchjob-port", "containerPort": RENDEZVOUS_PORT},
            {"name": "report", "containerPort": REPORT_PORT},
        ],
        "resources": requests.stated_resources(spec.resources, devices.resource),
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod: Json = {
        "containers": [container],
        "volumes": volumes,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            **({} if namespace.assigns_uids else dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER_ID)),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    if default_image.pull_secrets:
        pod["imagePullSecrets"] = [{"name": name} for name in default_image.pull_secrets]
    if spec.resources.gpu:
        pod["tolerations"] = [{"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}, *site.tolerations]
    if status.avoided_nodes:
        pod["affinity"] = affinity.avoid(status.avoided_nodes)
    elif spec.resources.nodes > 1 and not spec.resources.gpu:
        pod["affinity"] = affinity.spread(job.metadata.uid)

    # A sidecar proxy would sit between the ranks, and keep the pod alive after them.
    metadata = {"labels": {"sidecar.istio.io/inject": "false"} | chosen_labels(job.metadata.labels, site.labels)}
    if annotations := topology_annotations(job.metadata):
        metadata["annotations"] = annotations
    template = merge({"metadata": metadata, "spec": pod}, stated_template(spec, site))
    template["metadata"]["labels"] |= attempt_labels(job.metadata, attempt.number)
    template["spec"] |= {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": seconds(spec.run_policy.grace_period),
    }
    affinity.require_card(template["spec"], devices, site.gpu_label, queued=attempt.queue is not None)
    requests.fill_in(template["spec"]["containers"][0]["resources"], spec.resources, status.plan, namespace.bounds)
    return template


def _mount_path(claim: str) -> str:
    return f"/volumes/{claim}"


def _volumes(spec: Spec) -> tuple[list[Json], list[Json]]:
    volumes: list[Json] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}, {"name": "scratch", "emptyDir": {}}]
    mounts: list[Json] = [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "scratch", "mountPath": _SCRATCH}]
    output = Location.parse(spec.output.location)
    for index, claim in enumerate(spec.claims()):
        read_only = (output.scheme, output.root) != ("pvc", claim)
        volumes.append({"name": f"claim-{index}", "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}})
        mounts.append({"name": f"claim-{index}", "mountPath": _mount_path(claim), "readOnly": read_only})
    return volumes, mounts


def assignment_of(job: TrainingJob, status: Status, volumes: dict[str, str]) -> Assignment:
    return Assignment(
        uid=job.metadata.uid,
        attempt=status.attempts[-1].number,
        spec=job.spec.for_trainer(),
        volumes=volumes,
        last_step=status.progress.step if status.progress else 0,
    )


def _environment(job: TrainingJob, status: Status, plan: Plan) -> list[Json]:
    volumes = {claim: _mount_path(claim) for claim in job.spec.claims()}
    assignment = assignment_of(job, status, volumes)
    variables = {
        # The kubelet expands $(NAME) in values, which could copy a secret into the spec.
        ASSIGNMENT_VARIABLE: json.dumps(assignment.to_json()).replace("$", r"\u0024"),
        "HOME": _SCRATCH,
        "TMPDIR": _SCRATCH,
        "USER": "trainer",  # torch looks the user up, and the UID may have no passwd entry
    } | tuning_variables(job.spec, plan)
    if not job.spec.resources.gpu:
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"  # NVIDIA's images ask for every GPU of the node
    return [{"name": name, "value": value} for name, value in variables.items()]
