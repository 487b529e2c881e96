"""Asks Kueue why it holds a child."""

from trainmaster.api.base import Json
from trainmaster.controller.recent import Recent
from trainmaster.reconcile.model import Child, Workload

_GROUP = "kueue.x-k8s.io"
_LONGEST_WORDS = 1000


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
    return Workload(f"Kueue has made no Workload for {child.name} yet. If that lasts, Kueue's log says why.")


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
