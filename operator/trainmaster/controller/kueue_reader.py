"""Asks Kueue what a queue offers, and why it holds a child."""

from urllib.parse import quote

from kubernetes.utils import parse_quantity

from trainmaster.api.base import Json
from trainmaster.controller.queue_probe import managed_launcher
from trainmaster.controller.recent import Recent
from trainmaster.reconcile.model import Child, Workload
from trainmaster.rendering.flavors import speaks_of_gpus
from trainmaster.rendering.launchers import BUILT_IN, LAUNCHERS
from trainmaster.rendering.namespace import Queue

_GROUP = "kueue.x-k8s.io"
_LONGEST_WORDS = 1000


def read_queue(recent: Recent, namespace: str, name: str) -> Queue:
    def read(kind: str, name: str, namespace: str | None = None) -> Json:
        return (recent.get(recent.served(_GROUP, kind), namespace, quote(name[:253], safe="")) or {}).get("spec", {})

    if not (cluster_queue := read("LocalQueue", name, namespace).get("clusterQueue")):
        return Queue()
    groups = read("ClusterQueue", cluster_queue).get("resourceGroups", [])
    names = {offer["name"] for group in groups for offer in group["flavors"]}
    return queue_of(groups, {name: read("ResourceFlavor", name) for name in names})


def queue_of(groups: list[Json], flavors: dict[str, Json]) -> Queue:
    """From a ClusterQueue's resourceGroups, and the spec of each flavor that they name."""
    gpu_flavors, cpu_flavors, topology_flavors = [], [], []
    for offer in (offer for group in groups if "cpu" in group["coveredResources"] for offer in group["flavors"]):
        flavor = flavors[offer["name"]]
        labels = flavor.get("nodeLabels", {})
        offered = [each["name"] for each in offer["resources"] if parse_quantity(each["nominalQuota"])]
        is_closed = flavor.get("nodeTaints") and not flavor.get("tolerations")
        if labels and speaks_of_gpus(str([offered, labels])):  # one without labels pins a pod nowhere
            gpu_flavors.append(labels)
        elif "cpu" in offered and not is_closed:
            cpu_flavors.append(labels)
        if flavor.get("topologyName"):
            topology_flavors.append(labels)
    resources = frozenset(name for group in groups for name in group["coveredResources"])
    return Queue(resources, tuple(gpu_flavors), tuple(cpu_flavors), tuple(topology_flavors))


def read_workload(recent: Recent, namespace: str, child: Child) -> Workload | None:
    """None on a cluster without Kueue, where something else has suspended the child."""
    if not (workloads := recent.served(_GROUP, "Workload")):
        return None
    for body in recent.kube.find(workloads, namespace, labelSelector=f"{_GROUP}/job-uid={child.uid}"):
        return workload_of(body)
    # Kueue tells of this in its log only.
    if (name := child.priority_class) and not recent.get(recent.served(_GROUP, "WorkloadPriorityClass"), None, name):
        return Workload(
            f"WorkloadPriorityClass {name} doesn't exist. Create it, or fix the label {_GROUP}/priority-class."
        )
    managed = managed_launcher(recent, namespace, child.queue) if child.queue else BUILT_IN.name
    other_way = ", or set runPolicy.launcher to auto" if child.launcher != managed else ""
    return Workload(
        f"Kueue has made no Workload for {child.name} yet. If that lasts, have Kueue manage this namespace, with "
        f"{LAUNCHERS[child.launcher].kueue_framework} in its integrations.frameworks{other_way}.",
        exists=False,
        launcher=managed,
    )


def workload_of(body: Json) -> Workload:
    status, name = body.get("status", {}), body["metadata"]["name"]
    conditions = {(each["type"], each["status"]): each.get("message", "") for each in status.get("conditions", ())}
    words = [conditions.get(key) for key in (("Evicted", "True"), ("QuotaReserved", "False"))]
    if ("QuotaReserved", "True") in conditions:
        checks = [each for each in status.get("admissionChecks", ()) if each["state"] != "Ready"]
        words += [f"AdmissionCheck {each['name']} is {each['state']} {each.get('message', '')}" for each in checks]
    said = "; ".join(dict.fromkeys(text.strip().rstrip(".") for text in words if text))[:_LONGEST_WORDS]
    if body["spec"].get("active") is False:
        return Workload(
            f"Kueue says: {said or 'stopped'}. It waits until Workload {name} has spec.active: true.", active=False
        )
    return Workload(f"Kueue says: {said}." if said else f"Its Workload is {name}.")
