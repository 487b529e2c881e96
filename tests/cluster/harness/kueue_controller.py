"""A stand-in for Kueue (v0.19, with waitForPodsReady), with the habits that matter to an operator above it.

A Workload lives as long as its child, and holds the place, `spec.active` and the count of retries. Each pod set gets
a flavor of its own. A child is suspended to evict it, also while its pods are pending, and admitted again later.
With its annotations, a Job is admitted with as many pods as the quota has room for.
A kind whose integration is off is neither suspended nor admitted, whatever its labels.
"""

import contextlib
import time
import traceback
from collections import Counter

from kubernetes.utils import parse_quantity

from tests.cluster.harness.kinds import CHILDREN
from trainmaster import kube as api

GROUP = "kueue.x-k8s.io"
PODS_READY_SECONDS = 20
NAMESPACED = ("Workload", "LocalQueue")
KINDS = {
    kind: api.resource_of(f"{GROUP}/v1beta2", kind)
    for kind in (*NAMESPACED, "ClusterQueue", "ResourceFlavor", "WorkloadPriorityClass")
}
# Stands for a kind's integration: while it exists, the API server suspends what Kueue's webhook would.
BINDINGS = api.resource_of("admissionregistration.k8s.io/v1beta1", "MutatingAdmissionPolicyBinding")


def pod_sets(child):
    if child["kind"] == "Job":
        return [(child["spec"]["parallelism"], child["spec"]["template"])]
    if child["kind"] == "JobSet":
        jobs = [(each["replicas"], each["template"]["spec"]) for each in child["spec"]["replicatedJobs"]]
        return [(replicas * job["parallelism"], job["template"]) for replicas, job in jobs]
    return [(each["replicas"], each["template"]) for each in child["spec"]["pytorchReplicaSpecs"].values()]


def switch(child):
    """The map that holds `suspend`."""
    return child["spec"].get("runPolicy", child["spec"])


def holds(body, kind):
    return any(
        each["type"] == kind and each["status"] == "True" for each in body.get("status", {}).get("conditions", ())
    )


def is_active(child):
    status = child.get("status", {})
    parts = [status, *status.get("replicaStatuses", {}).values(), *status.get("replicatedJobsStatus", ())]
    return any(each.get("active") for each in parts)


def pods_are_ready(child):
    if child["kind"] == "PyTorchJob":
        return holds(child, "Running")  # which one running pod is enough for
    if child["kind"] == "JobSet":
        return any(each["ready"] for each in child.get("status", {}).get("replicatedJobsStatus", ()))
    return child["status"].get("ready", 0) + child["status"].get("succeeded", 0) >= child["spec"]["parallelism"]


def flavor_matches(labels, pod):
    """Keys that the flavor lacks are dropped, and a term that is emptied by that matches any flavor."""
    required = pod.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution", {})
    if any(labels.get(key, value) != value for key, value in pod.get("nodeSelector", {}).items()):
        return False

    def accepts(expression):
        listed = labels[expression["key"]] in expression.get("values", ())
        return {"In": listed, "NotIn": not listed, "Exists": True, "DoesNotExist": False}[expression["operator"]]

    terms = required.get("nodeSelectorTerms") or [{}]
    return any(
        all(accepts(each) for each in term.get("matchExpressions", ()) if each["key"] in labels) for term in terms
    )


class Entry:
    """A child with its Workload."""

    def __init__(self, child, workload):
        self.child, self.workload, self.name = child, workload, workload["metadata"]["name"]
        self.flavors, self.usage, self.admitted_at, self.was_ready = None, Counter(), 0.0, False
        self.eviction, self.waiting, self.retries, self.not_before = None, "", 0, 0.0
        self.asked, self.count = child["spec"].get("parallelism"), None
        self.selectors = [template["spec"].get("nodeSelector", {}) for _, template in pod_sets(child)]

    @property
    def rank(self):
        return -self.workload["spec"]["priority"], self.workload["metadata"]["creationTimestamp"]


class Kueue:
    def __init__(self):
        self.kube, self.entries = api.Kube(), {}

    def named(self, kind, name, namespace=None):
        return self.kube.get(KINDS[kind], namespace, name)

    def adopt(self, child):
        metadata, priority = child["metadata"], {"value": 0}
        if (name := metadata["labels"].get(f"{GROUP}/priority-class")) and not (
            priority := self.named("WorkloadPriorityClass", name)
        ):
            return None  # with no Workload, and no event
        owner = {
            "apiVersion": child["apiVersion"],
            "kind": child["kind"],
            "name": metadata["name"],
            "uid": metadata["uid"],
        }
        own = {"name": f"{child['kind'].lower()}-{metadata['name']}", "namespace": metadata["namespace"]}
        own |= {"labels": {f"{GROUP}/job-uid": metadata["uid"]}, "ownerReferences": [owner]}
        spec = {"queueName": metadata["labels"][f"{GROUP}/queue-name"], "priority": priority["value"], "active": True}
        spec["podSets"] = [{"count": count} for count, _ in pod_sets(child)]
        if most := metadata["labels"].get(f"{GROUP}/max-exec-time-seconds"):
            spec["maximumExecutionTimeSeconds"] = int(most)
        body = {"apiVersion": f"{GROUP}/v1beta2", "kind": "Workload", "metadata": own, "spec": spec}
        return Entry(child, self.kube.create(KINDS["Workload"], body))

    def observe(self):
        found = {}
        for resource in (each for each in CHILDREN.values() if self.kube.get(BINDINGS, None, each.plural)):
            for child in self.kube.find(resource, None, labelSelector=f"{GROUP}/queue-name"):
                if any(holds(child, kind) for kind in ("Complete", "Completed", "Succeeded", "Failed")):
                    continue
                with contextlib.suppress(api.ApiError):  # its namespace may be going
                    if entry := self.entries.get(child["metadata"]["uid"]) or self.adopt(child):
                        entry.child = child
                        entry.workload = (
                            self.named("Workload", entry.name, child["metadata"]["namespace"]) or entry.workload
                        )
                        found[child["metadata"]["uid"]] = entry
        self.entries = found

    def watch_over(self, entry):
        spec, age = entry.workload["spec"], time.monotonic() - entry.admitted_at
        entry.was_ready |= bool(entry.flavors and pods_are_ready(entry.child))
        if not entry.flavors or entry.eviction:
            return
        if not spec["active"]:
            entry.eviction = "The workload is deactivated"
        elif age > spec.get("maximumExecutionTimeSeconds", age):
            if self.kube.replace(KINDS["Workload"], entry.workload | {"spec": spec | {"active": False}}):
                spec["active"] = False
                entry.eviction = "The workload is deactivated due to exceeding the maximum execution time"
        elif age > PODS_READY_SECONDS and not entry.was_ready:
            entry.eviction, entry.retries = f"Exceeded the PodsReady timeout {entry.name}", entry.retries + 1
            entry.not_before = time.monotonic() + 5

    def assign(self, entry, queue, others):
        """The flavors and what they would use, or why there are none."""
        used, flavors, usage = sum((other.usage for other in others), Counter()), [], Counter()
        for count, template in pod_sets(entry.child):
            requests, reasons = template["spec"]["containers"][0]["resources"].get("requests", {}), []
            (group,) = queue["spec"]["resourceGroups"]
            for name in requests.keys() - set(group["coveredResources"]):
                return f"couldn't assign flavors to pod set: resource {name} unavailable in ClusterQueue"
            for offer in group["flavors"]:
                labels = self.named("ResourceFlavor", offer["name"])["spec"].get("nodeLabels", {})
                quotas = {
                    (queue["metadata"]["name"], offer["name"], each["name"]): parse_quantity(each["nominalQuota"])
                    for each in offer["resources"]
                }
                needs = Counter(
                    {key: (entry.count or count) * parse_quantity(requests.get(key[2], 0)) for key in quotas}
                )
                short = [key for key in quotas if used[key] + usage[key] + needs[key] > quotas[key]]
                if not flavor_matches(labels, template["spec"]):
                    reasons.append(f"flavor {offer['name']} doesn't match node affinity")
                elif short:
                    unused = "" if needs[short[0]] > quotas[short[0]] else "unused "
                    reasons.append(f"insufficient {unused}quota for {short[0][2]} in flavor {offer['name']}")
                else:
                    flavors.append(labels)
                    usage += needs
                    break
            else:
                return f"couldn't assign flavors to pod set: {', '.join(reasons)}"
        return flavors, usage

    def schedule(self, entry):
        name, namespace = entry.workload["spec"]["queueName"], entry.workload["metadata"]["namespace"]
        if not (local := self.named("LocalQueue", name, namespace)):
            entry.waiting = f"LocalQueue {name} doesn't exist"
            return
        queue = self.named("ClusterQueue", local["spec"]["clusterQueue"])
        admitted = [
            other
            for other in self.entries.values()
            if other.flavors and other.workload["metadata"]["namespace"] == namespace
        ]
        fewest = entry.child["metadata"].get("annotations", {}).get(f"{GROUP}/job-min-parallelism")
        for count in range(entry.asked, int(fewest) - 1, -1) if fewest else [None]:
            entry.count = count
            if not isinstance(answer := self.assign(entry, queue, admitted), str):
                (entry.flavors, entry.usage), entry.eviction = answer, None
                entry.admitted_at, entry.was_ready = time.monotonic(), False
                return
        entry.waiting, lower = answer, [other for other in admitted if other.rank[0] > entry.rank[0]]
        if not isinstance(self.assign(entry, queue, [other for other in admitted if other not in lower]), str):
            for other in lower:
                other.eviction = "Preempted to accommodate a workload due to prioritization in the ClusterQueue"

    def act(self, entry):
        child, runs = entry.child, bool(entry.flavors and not entry.eviction)
        if switch(child)["suspend"] == runs:
            if runs and child["kind"] == "Job" and child["status"].get("startTime"):  # or its selector is immutable
                self.kube.replace_status(api.JOBS, child, child["status"] | {"startTime": None})
                return
            switch(child)["suspend"] = not runs
            if entry.count:
                child["spec"]["parallelism"] = entry.count if runs else entry.asked
                if child["metadata"]["annotations"].get(f"{GROUP}/job-completions-equal-parallelism") == "true":
                    child["spec"]["completions"] = child["spec"]["parallelism"]
            for (_, template), own, flavor in (
                zip(pod_sets(child), entry.selectors, entry.flavors, strict=True) if runs else ()
            ):
                template["spec"]["nodeSelector"] = own | flavor
            self.kube.replace(api.resource_of(child["apiVersion"], child["kind"]), child)
        elif entry.flavors and entry.eviction and not is_active(child):
            entry.flavors, entry.usage, entry.waiting = None, Counter(), entry.eviction
        conditions = [{"type": "QuotaReserved", "status": str(bool(entry.flavors)), "message": entry.waiting}]
        conditions += [{"type": "Evicted", "status": "True", "message": entry.eviction}] if entry.eviction else []
        status = {"conditions": conditions, "requeueState": {"count": entry.retries}}
        if status != entry.workload.get("status"):
            self.kube.replace_status(KINDS["Workload"], entry.workload, status)

    def cycle(self):
        self.observe()
        for entry in sorted(self.entries.values(), key=lambda entry: entry.rank):
            self.watch_over(entry)
            if not entry.flavors and entry.workload["spec"]["active"] and time.monotonic() > entry.not_before:
                self.schedule(entry)
            self.act(entry)


def main():
    kueue = Kueue()
    while True:
        try:
            kueue.cycle()
        except (api.ApiError, *api.NETWORK_ERRORS):  # the API server may be away
            traceback.print_exc(limit=1)
        time.sleep(0.5)


if __name__ == "__main__":
    main()
