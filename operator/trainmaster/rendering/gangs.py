"""PodGroups, with which Volcano or the coscheduling plug-in starts all of a job's pods or none."""

from typing import NamedTuple

from trainmaster.api.base import Json
from trainmaster.api.site import GangScheduler


class Gang(NamedTuple):
    scheduler_name: str  # as its chart installs it
    api_version: str
    pod_field: str  # where a pod names its group
    pod_key: str


GANGS: dict[GangScheduler, Gang] = {
    "volcano": Gang("volcano", "scheduling.volcano.sh/v1beta1", "annotations", "scheduling.k8s.io/group-name"),
    "coscheduling": Gang(
        "scheduler-plugins-scheduler", "scheduling.x-k8s.io/v1alpha1", "labels", "scheduling.x-k8s.io/pod-group"
    ),
}


def group_name(child: str) -> str:
    """Not the child's own, which Kubeflow takes if it makes gangs itself."""
    return f"{child}-gang"


def join_gang(template: Json, child: str, chosen: GangScheduler | None) -> GangScheduler | None:
    """Puts the pods in a group, if the admin or their schedulerName has chosen one and they name none."""
    pod, metadata = template["spec"], template["metadata"]
    kind = next((kind for kind, gang in GANGS.items() if gang.scheduler_name == pod.get("schedulerName")), chosen)
    if kind is None or GANGS[kind].pod_key in metadata.get(GANGS[kind].pod_field, {}):
        return None
    gang = GANGS[kind]
    pod.setdefault("schedulerName", gang.scheduler_name)
    metadata.setdefault(gang.pod_field, {})[gang.pod_key] = group_name(child)
    return kind


def pod_group(kind: GangScheduler, metadata: Json, template: Json, nodes: int) -> Json:
    spec: Json = {"minMember": nodes}
    if kind == "volcano":  # it takes these from the group, not from the pods
        queue = template["metadata"]["annotations"].get("scheduling.volcano.sh/queue-name")
        stated = {"queue": queue, "priorityClassName": template["spec"].get("priorityClassName")}
        spec |= {key: value for key, value in stated.items() if value}
    named = metadata | {"name": group_name(metadata["name"])}
    return {"apiVersion": GANGS[kind].api_version, "kind": "PodGroup", "metadata": named, "spec": spec}
