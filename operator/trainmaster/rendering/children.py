"""The two launchers."""

from trainmaster.api.base import Json
from trainmaster.api.job import API_VERSION, KIND, TrainingJob
from trainmaster.api.site import QUEUE_LABEL, ClusterDefaults
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.rendering.gangs import join_gang, pod_group
from trainmaster.rendering.kueue import is_held, place_labels, provisioning_annotations, queue_labels
from trainmaster.rendering.merge import merge
from trainmaster.rendering.names import (
    COMPLETION_INDEX,
    CONTAINER,
    GANG_LABEL,
    REPLICA_INDEX,
    attempt_labels,
    child_name,
    chosen_labels,
)
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.partial_admission import fewest_in_a_row, partial_admission, with_nodes_file
from trainmaster.rendering.pod import RENDEZVOUS_PORT, TrainerImage, pod_template

_SPARE_SECONDS = 3600  # so that they hold no GPUs for long while no operator runs


def render_attempt(
    job: TrainingJob, status: Status, default_image: TrainerImage, namespace: Namespace | None = None
) -> list[Json]:
    """The newest attempt's objects, in the order of their creation. The child comes last and vouches for the rest."""
    namespace = namespace or Namespace()
    attempt, template = status.last_attempt, pod_template(job, status, default_image, namespace)
    assert attempt
    metadata, others = _metadata(job, attempt, namespace.site), []
    # Kueue suspends only the kinds and namespaces that it manages. Any other child would run outside all quota.
    held = {"suspend": True} if is_held(attempt, namespace) else {}
    queue = {QUEUE_LABEL: attempt.queue} if attempt.queue else {}
    if isinstance(attempt, Preparation):
        labels = metadata["labels"] | (place_labels(job.metadata) | queue if queue else {})
        return [_indexed_job(metadata | {"labels": labels}, attempt, template, held)]
    own = metadata | {"labels": metadata["labels"] | queue_labels(job.metadata) | queue}
    if annotations := provisioning_annotations(job.metadata):
        own["annotations"] = annotations
    if attempt.nodes > 1 and (gang := join_gang(template, attempt.name, namespace.site.gang_scheduler)):
        others.append(pod_group(gang, metadata, template, attempt.nodes))
        own["labels"][GANG_LABEL] = gang
    if attempt.launcher == "pytorchjob":
        return [*others, _pytorch_job(own, attempt, template, held)]
    if held and (fewest := fewest_in_a_row(attempt)) < attempt.nodes:
        own["annotations"] = own.get("annotations", {}) | partial_admission(fewest)
        template = with_nodes_file(template)
    service = _headless_service(metadata, attempt_labels(job.metadata, attempt.key))
    return [*others, service, _indexed_job(own, attempt, template, held)]


def render_spares(job: TrainingJob, status: Status, default_image: TrainerImage, namespace: Namespace | None) -> Json:
    """Pods like the attempt's own, one for each node that it lacks. They only wait."""
    attempt, namespace = status.last_attempt, namespace or Namespace()
    assert attempt and attempt.node_counts
    name, missing = child_name(job.metadata, attempt.spare_key), attempt.node_counts[-1] - attempt.nodes
    spares = attempt.model_copy(update={"number": attempt.spare_key, "name": name, "nodes": missing})
    metadata, template = _metadata(job, spares, namespace.site), pod_template(job, status, default_image, namespace)
    template["metadata"]["labels"] |= attempt_labels(job.metadata, spares.key)
    template["spec"]["terminationGracePeriodSeconds"] = 1
    template["spec"]["containers"][0] |= {"command": ["sleep", str(_SPARE_SECONDS)], "args": []}
    if attempt.queue:
        metadata["labels"] |= place_labels(job.metadata) | {QUEUE_LABEL: attempt.queue}
    if (is_queued := is_held(attempt, namespace)) and missing > 1:
        metadata["annotations"] = partial_admission(1)
    return _indexed_job(metadata, spares, template, {"suspend": True} if is_queued else {})


def _metadata(job: TrainingJob, attempt: Attempt, site: ClusterDefaults) -> Json:
    owner = job.metadata
    labels = chosen_labels(owner.labels, site.labels) | attempt_labels(owner, attempt.key)
    metadata: Json = {"name": attempt.name, "labels": labels}
    if owner.namespace:
        metadata["namespace"] = owner.namespace
    if owner.uid:
        reference = {"apiVersion": API_VERSION, "kind": KIND, "name": owner.name, "uid": owner.uid, "controller": True}
        metadata["ownerReferences"] = [reference]
    return metadata


def _with_rendezvous(template: Json, first_pod: str, index_field: str) -> Json:
    variables = [
        {"name": "MASTER_ADDR", "value": first_pod},
        {"name": "MASTER_PORT", "value": str(RENDEZVOUS_PORT)},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": index_field}}},
    ]
    return merge(template, {"spec": {"containers": [{"name": CONTAINER, "env": variables}]}})


def _pytorch_job(metadata: Json, attempt: Attempt, template: Json, held: Json) -> Json:
    """Workers alone. With a Master they would give up on it after 200 s, and Kueue could give it another card."""
    template = _with_rendezvous(template, f"{attempt.name}-worker-0", f"metadata.labels['{REPLICA_INDEX}']")
    workers = {"replicas": attempt.nodes, "restartPolicy": template["spec"].pop("restartPolicy"), "template": template}
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": metadata,
        "spec": {
            "nprocPerNode": str(attempt.gpus // attempt.nodes or 1),
            "runPolicy": {"cleanPodPolicy": "Running"} | held,
            "pytorchReplicaSpecs": {"Worker": workers},
        },
    }


def _headless_service(metadata: Json, selector: dict[str, str]) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata,
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector},
    }


def _indexed_job(metadata: Json, attempt: Attempt, template: Json, held: Json) -> Json:
    name = attempt.name
    template = _with_rendezvous(template, f"{name}-0.{name}", f"metadata.annotations['{COMPLETION_INDEX}']")
    template["spec"]["subdomain"] = name
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            **held,
            "completionMode": "Indexed",
            "completions": attempt.nodes,
            "parallelism": attempt.nodes,
            "backoffLimit": 0,
            # Leaves a record of the disruption on the Job, which outlives the pod.
            "podFailurePolicy": {
                "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
            },
            "template": template,
        },
    }
