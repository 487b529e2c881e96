"""The one pod template that every launcher wraps."""

from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.report import MODEL_CACHE_VARIABLE, REPORT_PORT
from trainmaster.api.site import GPU_RESOURCE
from trainmaster.api.status import Preparation, Status
from trainmaster.api.units import seconds
from trainmaster.rendering import affinity, requests
from trainmaster.rendering.containers import NO_PROXY_ANNOTATIONS, NO_PROXY_LABELS, USER_ID, restricted
from trainmaster.rendering.devices import find_devices, stated_template
from trainmaster.rendering.kueue import is_held
from trainmaster.rendering.merge import merge
from trainmaster.rendering.names import CONTAINER, RENDEZVOUS_PORT, attempt_labels, chosen_labels
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.preparation_pod import preparation_template
from trainmaster.rendering.scratch import node_disk_bytes
from trainmaster.rendering.topology import stated_topology, with_topology
from trainmaster.rendering.variables import trainer_variables
from trainmaster.rendering.vllm import add_vllm, without_vllm
from trainmaster.rendering.volumes import MODEL_CACHE, model_cache, volumes_of

DEFAULT_IMAGE = "trainmaster-trainer:0.1.0"


@dataclass(frozen=True)
class TrainerImage:
    """For jobs that name none."""

    name: str = DEFAULT_IMAGE
    pull_secrets: tuple[str, ...] = ()


def pod_template(
    job: TrainingJob, status: Status, default_image: TrainerImage, namespace: Namespace | None = None
) -> Json:
    attempt = status.last_attempt
    assert status.plan and attempt
    namespace = namespace or Namespace()
    site, devices = namespace.site, find_devices(job.spec, namespace)
    job = job.model_copy(update={"spec": (spec := devices.spec)})
    (volumes, mounts), variables = volumes_of(spec), trainer_variables(job, status, status.plan)
    if namespace.model_cache:
        volume, mount = model_cache(
            namespace.model_cache, job.metadata.namespace or "default", not isinstance(attempt, Preparation)
        )
        volumes, mounts = [*volumes, volume], [*mounts, mount]
        variables.append({"name": MODEL_CACHE_VARIABLE, "value": MODEL_CACHE})
    container = {
        "name": CONTAINER,
        "image": spec.image or default_image.name,
        "command": ["trainmaster-trainer"],
        "env": merge(variables, [variable.stated() for variable in spec.env], "env"),
        "envFrom": [source.stated() for source in spec.env_from],
        "ports": [
            {"name": "rendezvous", "containerPort": RENDEZVOUS_PORT},
            {"name": "report", "containerPort": REPORT_PORT},
        ],
        "resources": requests.stated_resources(spec.resources, devices.resource),
        "volumeMounts": mounts,
        "securityContext": restricted(),
    }
    pod: Json = {
        "containers": [container],
        "volumes": volumes,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            **({} if namespace.assigns_uids else dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), USER_ID)),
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

    metadata = {
        "labels": NO_PROXY_LABELS | chosen_labels(job.metadata.labels, site.labels),
        "annotations": NO_PROXY_ANNOTATIONS,
    }
    template = merge({"metadata": metadata, "spec": pod}, stated_template(spec, site))
    template["metadata"]["labels"] |= attempt_labels(job.metadata, attempt.key)
    template["metadata"]["annotations"] = with_topology(template["metadata"]["annotations"], stated_topology(job, site))
    template["spec"] |= {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": seconds(spec.run_policy.grace_period),
    }
    is_queued, uses_vllm = is_held(attempt, namespace), spec.grpo and spec.grpo.uses_vllm
    server = without_vllm(template["spec"]) if uses_vllm else None
    if isinstance(attempt, Preparation):
        return preparation_template(template, spec, devices, namespace, is_queued)
    pod = template["spec"]
    affinity.require_card(pod, devices, site.gpu_label, is_queued)
    may_ask_for_disk = not is_queued or requests.DISK in namespace.queue.resources
    disk = node_disk_bytes(spec, status.plan, pod, bool(namespace.model_cache)) if may_ask_for_disk else 0
    requests.fill_in(pod["containers"][0]["resources"], spec.resources, status.plan, disk, namespace.bounds)
    if uses_vllm:
        add_vllm(pod, server, spec, devices.resource, namespace)
    return template
