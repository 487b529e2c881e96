"""Reduces Kubernetes objects to what the reconciler needs to know."""

from datetime import datetime

from trainmaster.api.base import Json
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster.api.site import QUEUE_LABEL
from trainmaster.reconcile.model import Child, Exit, Obstacle, Pod
from trainmaster.rendering.launchers import launcher_of, node_rank
from trainmaster.rendering.names import ATTEMPT_LABEL, CONTAINER, GANG_LABEL, NODES_ANNOTATION, attempt_key

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_IMAGE_WAITS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _condition(body: Json, *types: str, status: str = "True") -> Json | None:
    conditions = body.get("status", {}).get("conditions") or ()
    return next((entry for entry in conditions if entry["type"] in types and entry["status"] == status), None)


def _attempt(body: Json) -> int:
    return attempt_key(body["metadata"]["labels"].get(ATTEMPT_LABEL, ""))


def read_child(body: Json) -> Child:
    metadata, launcher = body["metadata"], launcher_of(body)
    assert launcher
    state = launcher.read(body)
    return Child(
        name=metadata["name"],
        uid=metadata["uid"],
        attempt=_attempt(body),
        launcher=launcher.name,
        suspended=state.suspended,
        deleting="deletionTimestamp" in metadata,
        finished_at=_time(state.end.get("lastTransitionTime")),
        disrupted=state.disrupted,
        note=state.end.get("message", ""),
        generation=metadata.get("generation", 1),
        queue=metadata["labels"].get(QUEUE_LABEL),
        priority_class=metadata["labels"].get("kueue.x-k8s.io/priority-class"),
        gang_scheduler=metadata["labels"].get(GANG_LABEL),
        pods=state.pods,
    )


def read_pod(body: Json, gone: bool = False) -> Pod:
    metadata, status = body["metadata"], body.get("status", {})
    trainer: Json = next((entry for entry in status.get("containerStatuses", ()) if entry["name"] == CONTAINER), {})
    state = trainer.get("state", {})
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        attempt=_attempt(body),
        node_rank=node_rank(metadata),
        started="running" in state or "terminated" in state,
        exit=_exit(status, state.get("terminated")),
        obstacle=_obstacle(body),
        disruption=_disruption(body),
        delete_by=_time(metadata.get("deletionTimestamp")),
        gone=gone,
        address=status.get("podIP"),
        node=body["spec"].get("nodeName"),
        unreachable_since=_unreachable_since(body),
        created_at=_time(metadata.get("creationTimestamp")),
        awaits_size=metadata.get("annotations", {}).get(NODES_ANNOTATION) == "",
    )


def _unreachable_since(body: Json) -> datetime | None:
    """Only the node controller calls a pod not ready whose containers are, readiness gates aside."""
    unready = _condition(body, "Ready", status="False")
    if unready and _condition(body, "ContainersReady") and unready.get("reason") != "ReadinessGatesNotReady":
        return _time(unready.get("lastTransitionTime"))
    return None


def _exit(status: Json, terminated: Json | None) -> Exit | None:
    if terminated:
        message = terminated.get("message", "")
        return Exit(
            code=terminated["exitCode"],
            at=_time(terminated.get("finishedAt")),
            outcome=Outcome.parse(message),
            out_of_memory=terminated.get("reason") == "OOMKilled",
            # Otherwise the message is whatever the container wrote.
            note=message if terminated.get("reason") in ("StartError", "ContainerCannotRun") else "",
        )
    if status.get("phase") != "Failed":
        return None
    for helper in status.get("initContainerStatuses", ()):
        if code := helper.get("state", {}).get("terminated", {}).get("exitCode"):
            return Exit(code=code, note=f"Its init container {helper['name']} failed.")
    return Exit(code=1, note=status.get("message", ""))


def _obstacle(body: Json) -> Obstacle | None:
    if unscheduled := _condition(body, "PodScheduled", status="False"):
        return Obstacle("Unschedulable", f"No node can take the pod: {unscheduled.get('message', '')}")
    status = body.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _IMAGE_WAITS:
            return Obstacle(
                "ImagePullFailed",
                f"Image {container['image']} cannot be pulled. Check its name and the pull secrets. "
                f"{waiting.get('message', '')}",
            )
        if waiting.get("reason") not in (None, *_ORDINARY_WAITS):
            return Obstacle(
                "ContainerNotCreated", f"Container {container['name']}: {waiting.get('message', waiting['reason'])}"
            )
    return None


def _disruption(body: Json) -> Outcome | None:
    name, status = body["metadata"]["name"], body.get("status", {})
    # The kubelet evicts a pod for its own appetite, so an unlimited retry might never end.
    if status.get("reason") == "Evicted":
        return Outcome.of(Reason.EVICTED, f"The kubelet evicted pod {name}: {status.get('message', '')}")
    if disruption := _condition(body, "DisruptionTarget"):
        return Outcome.of(
            Reason.PREEMPTED, f"The cluster took pod {name} away ({disruption.get('reason', 'disruption')})."
        )
    return None
