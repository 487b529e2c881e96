"""An attempt's child, and the objects that go with it."""

from dataclasses import replace

from trainmaster.api.base import Json
from trainmaster.api.job import API_VERSION, KIND, TrainingJob
from trainmaster.api.site import QUEUE_LABEL, ClusterDefaults
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.rendering.gangs import join_gang, pod_group
from trainmaster.rendering.kueue import is_held, place_labels, provisioning_annotations, queue_labels
from trainmaster.rendering.launchers import BUILT_IN, LAUNCHERS
from trainmaster.rendering.launchers.base import PodSet
from trainmaster.rendering.names import GANG_LABEL, attempt_labels, child_name, chosen_labels
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.partial_admission import fewest_in_a_row, with_nodes_file
from trainmaster.rendering.pod import TrainerImage, pod_template
from trainmaster.rendering.topology import without_slices

_SPARE_SECONDS = 3600  # so that they hold no GPUs for long while no operator runs


def render_attempt(
    job: TrainingJob, status: Status, default_image: TrainerImage, namespace: Namespace | None = None
) -> list[Json]:
    """The newest attempt's objects, in the order of their creation. The child comes last and vouches for the rest."""
    namespace = namespace or Namespace()
    attempt, template = status.last_attempt, pod_template(job, status, default_image, namespace)
    assert attempt
    launcher, metadata, others = LAUNCHERS[attempt.launcher], _metadata(job, attempt, namespace.site), []
    # Kueue suspends only the kinds and namespaces that it manages. Any other child would run outside all quota.
    pods = PodSet(template, attempt.nodes, attempt.gpus // attempt.nodes, suspended=is_held(attempt, namespace))
    queue = {QUEUE_LABEL: attempt.queue} if attempt.queue else {}
    if isinstance(attempt, Preparation):
        labels = metadata["labels"] | (place_labels(job.metadata) | queue if queue else {})
        return [launcher.render(metadata | {"labels": labels}, pods)]
    own = metadata | {"labels": metadata["labels"] | queue_labels(job.metadata) | queue}
    if annotations := provisioning_annotations(job.metadata):
        own["annotations"] = annotations
    if attempt.nodes > 1 and (gang := join_gang(template, attempt.name, namespace.site.gang_scheduler)):
        others.append(pod_group(gang, metadata, template, attempt.nodes))
        own["labels"][GANG_LABEL] = gang
    if pods.suspended and launcher.admits_in_part and (fewest := fewest_in_a_row(attempt)) < attempt.nodes:
        pods = replace(pods, template=with_nodes_file(template), fewest=fewest)
    if launcher.needs_service:
        others.append(_headless_service(metadata, attempt_labels(job.metadata, attempt.key)))
    return [*others, launcher.render(own, pods)]


def render_spares(job: TrainingJob, status: Status, default_image: TrainerImage, namespace: Namespace | None) -> Json:
    """Pods like the attempt's own, one for each node that it lacks. They only wait."""
    attempt, namespace = status.last_attempt, namespace or Namespace()
    assert attempt and attempt.node_counts
    is_queued, missing = is_held(attempt, namespace), attempt.node_counts[-1] - attempt.nodes
    launcher = LAUNCHERS[namespace.queue.launcher] if is_queued else BUILT_IN
    name = child_name(job.metadata, attempt.spare_key, launcher.longest_name)
    spares = attempt.model_copy(update={"number": attempt.spare_key, "name": name, "nodes": missing})
    metadata, template = _metadata(job, spares, namespace.site), pod_template(job, status, default_image, namespace)
    template["metadata"]["labels"] |= attempt_labels(job.metadata, spares.key)
    template["metadata"]["annotations"] = without_slices(template["metadata"]["annotations"])
    template["spec"]["terminationGracePeriodSeconds"] = 1
    template["spec"]["containers"][0] |= {"command": ["sleep", str(_SPARE_SECONDS)], "args": []}
    if attempt.queue:
        metadata["labels"] |= place_labels(job.metadata) | {QUEUE_LABEL: attempt.queue}
    fewest = 1 if is_queued and missing > 1 else None
    return launcher.render(metadata, PodSet(template, missing, suspended=is_queued, fewest=fewest))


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


def _headless_service(metadata: Json, selector: dict[str, str]) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata,
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector},
    }
