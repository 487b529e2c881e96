"""The objects around a server's pod. None of them can be reached from outside the cluster."""

import hashlib
import re

from trainmaster.api.base import Json
from trainmaster.api.job import GROUP, TrainingJob
from trainmaster.api.site import ClusterDefaults
from trainmaster.serving.pod import PORT, Options, server_pod

_MOST_NAME = 40  # KServe adds to it, and a DNS label holds 63 characters


def _dns_label(name: str) -> str:
    label = re.sub(r"^(?=\d)", "t", name.replace(".", "-"))
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return name if name == label and len(name) <= _MOST_NAME else f"{label[: _MOST_NAME - 7].rstrip('-')}-{digest}"


def _metadata(job: TrainingJob, name: str, labels: dict[str, str]) -> Json:
    return (
        {"name": name} | ({"namespace": job.metadata.namespace} if job.metadata.namespace else {}) | {"labels": labels}
    )


def _how_to_ask(job: TrainingJob, service: str) -> str:
    return f"Serves the result of TrainingJob {job.metadata.name}, as model {job.metadata.name}, at http://{service}."


def deployment(job: TrainingJob, site: ClusterDefaults, options: Options) -> tuple[list[Json], list[str]]:
    """With notes for its reader."""
    pod, name = server_pod(job, site, options, "vllm"), f"{_dns_label(job.metadata.name)}-vllm"
    metadata = _metadata(job, name, labels := {f"{GROUP}/server": name})
    settings = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # a second pod may find neither a GPU nor the volume free
        "progressDeadlineSeconds": 3600,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels | pod.labels}, "spec": pod.spec},
    }
    service = {"type": "ClusterIP", "selector": labels, "ports": [{"name": "http", "port": PORT, "targetPort": "http"}]}
    objects: list[Json] = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": settings},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]
    return objects, [_how_to_ask(job, f"{name}:{PORT}"), *pod.notes]


def inference_service(job: TrainingJob, site: ClusterDefaults, options: Options) -> tuple[list[Json], list[str]]:
    pod, name = server_pod(job, site, options, "kserve-container"), _dns_label(job.metadata.name)
    # KServe gives a service an ingress unless it is told not to, by one label for each of its modes.
    private = {f"networking.{owner}/visibility": "cluster-local" for owner in ("kserve.io", "knative.dev")}
    # Knative allows neither claims nor tolerations by default.
    annotations = {"serving.kserve.io/deploymentMode": "RawDeployment"}
    predictor = {"minReplicas": 1, "maxReplicas": 1, "deploymentStrategy": {"type": "Recreate"}} | pod.spec
    service = {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": _metadata(job, name, private | pod.labels) | {"annotations": annotations},
        "spec": {"predictor": predictor},
    }
    return [service], [_how_to_ask(job, f"{name}-predictor"), *pod.notes]
