"""A stand-in for Kubeflow's PyTorchJob controller (v1.9), with the habits that matter to an operator above it.

It makes real pods and Services, and recreates a pod that vanishes. With a Master it judges the job by that alone,
and its workers wait for it only so long; without one it sets no address and no rank. A pod that is being deleted
counts as failed, unless the job is suspended.
"""

import contextlib
import copy
import re
import time
import traceback
from datetime import UTC, datetime

from tests.cluster.harness.kinds import PYTORCH_JOBS
from trainmaster import kube as api

LABEL = "training.kubeflow.org"


def replicas(job):
    for role, replica in job["spec"]["pytorchReplicaSpecs"].items():
        for index in range(replica["replicas"]):
            yield f"{job['metadata']['name']}-{role.lower()}-{index}", role.lower(), index, replica


def webhook_objection(job):
    specs = job["spec"]["pytorchReplicaSpecs"]
    if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", job["metadata"]["name"]):
        return "the name is not a DNS-1035 label"
    if set(specs) - {"Master", "Worker"} or not all(spec["replicas"] for spec in specs.values()):
        return "the types are Master and Worker, and none may have 0 replicas"
    if specs.get("Master", {"replicas": 1})["replicas"] != 1:
        return "there may be one Master only"
    if any("pytorch" not in [c["name"] for c in s["template"]["spec"]["containers"]] for s in specs.values()):
        return "there is no container named pytorch"
    return None


def pod_and_service(job, name, role, index, replica):
    owner = {key: job["metadata"][key] for key in ("name", "uid")}
    labels = {f"{LABEL}/job-name": owner["name"], f"{LABEL}/replica-type": role, f"{LABEL}/replica-index": str(index)}
    metadata = {
        "name": name,
        "namespace": job["metadata"]["namespace"],
        "ownerReferences": [owner | {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "controller": True}],
    }
    template = copy.deepcopy(replica["template"])
    container = next(entry for entry in template["spec"]["containers"] if entry["name"] == "pytorch")
    port = next(entry["containerPort"] for entry in container["ports"] if entry["name"] == "pytorchjob-port")
    nodes, per_node = len(list(replicas(job))), job["spec"]["nprocPerNode"]
    master, rank = f"{owner['name']}-master-0", index + (role == "worker")
    injected = {"MASTER_ADDR": master, "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": nodes * int(per_node)}
    injected |= {"PET_MASTER_ADDR": master, "PET_MASTER_PORT": port, "PET_NODE_RANK": rank}
    has_master = "Master" in job["spec"]["pytorchReplicaSpecs"]
    injected = (injected if has_master else {}) | {"PET_NNODES": nodes, "PET_NPROC_PER_NODE": per_node}
    container["env"] += [{"name": key, "value": str(value)} for key, value in injected.items()]
    template["spec"]["restartPolicy"] = replica.get("restartPolicy", "OnFailure")
    if role == "worker" and has_master:
        # Like upstream's, it has no securityContext of its own. It gives up after 20 s, where upstream's takes 200.
        wait = f"for try in $(seq 10); do nc -w 1 {master} 9464 -e true && exit; sleep 2; done; exit 1"
        template["spec"]["initContainers"] = [
            {"name": "init-pytorch", "image": "localhost/host:test", "command": ["sh", "-c", wait]}
        ]
    given = template.get("metadata", {})
    pod = {"metadata": given | metadata | {"labels": given.get("labels", {}) | labels}, "spec": template["spec"]}
    service = {"metadata": metadata, "spec": {"clusterIP": "None", "selector": labels, "ports": [{"port": port}]}}
    return pod, service


def update_status(kube, job, active, **truths):
    status = job.get("status", {})
    before = {condition["type"]: condition for condition in status.get("conditions", [])}
    after, now = dict(before), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    for kind, truth in truths.items():
        if before.get(kind, {"status": "False"})["status"] != str(truth):
            after[kind] = {"type": kind, "status": str(truth), "lastTransitionTime": now}
    wanted = {"conditions": list(after.values()), "replicaStatuses": {"Worker": {"active": active}}}
    if wanted != status:
        kube.replace_status(PYTORCH_JOBS, job, wanted)


def create_pod(kube, job, replica):
    """A refusal is told in an event only."""
    pod, service = pod_and_service(job, *replica)
    kube.create(api.SERVICES, service)
    try:
        kube.create(api.PODS, pod)
    except api.ApiError as error:
        about = {key: job["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {"metadata": {"name": replica[0], "namespace": about["namespace"]}, "involvedObject": about}
        kube.create(api.EVENTS, event | {"reason": "FailedCreatePod", "message": f"Error creating: {error.message}"})


def reconcile(kube, job):
    namespace, name = job["metadata"]["namespace"], job["metadata"]["name"]
    phases = {
        pod["metadata"]["name"]: "Failed" if "deletionTimestamp" in pod["metadata"] else pod["status"]["phase"]
        for pod in kube.find(api.PODS, namespace, labelSelector=f"{LABEL}/job-name={name}")
    }
    policy, active = job["spec"].get("runPolicy", {}), list(phases.values()).count("Running")
    names = [replica[0] for replica in replicas(job)]
    judges = [phases.get(pod) for pod in ([pod for pod in names if pod.endswith("-master-0")] or names)]
    if any(condition["type"] in ("Succeeded", "Failed") for condition in job.get("status", {}).get("conditions", [])):
        for pod in (pod for pod, phase in phases.items() if phase in ("Pending", "Running")):
            if policy.get("cleanPodPolicy") == "Running":
                kube.delete(api.PODS, namespace, pod)
    elif policy.get("suspend"):
        for pod in phases:
            kube.delete(api.PODS, namespace, pod)
            kube.delete(api.SERVICES, namespace, pod)
        update_status(kube, job, 0, Suspended=True, Running=False)  # at once, while the pods may still be saving
    elif webhook_objection(job) or ("Failed" in phases.values() and set(judges) != {"Succeeded"}):
        update_status(kube, job, active, Failed=True)
    else:
        for replica in replicas(job):
            if replica[0] not in phases:
                create_pod(kube, job, replica)
        update_status(
            kube, job, active, Suspended=False, Running="Running" in judges, Succeeded=set(judges) == {"Succeeded"}
        )


def main():
    kube = api.Kube(connections=1)
    while True:
        with contextlib.suppress(api.ApiError, *api.NETWORK_ERRORS):  # the API server may be away
            for job in kube.find(PYTORCH_JOBS, None):
                try:
                    reconcile(kube, job)
                except api.ApiError:
                    traceback.print_exc()
        time.sleep(0.5)


if __name__ == "__main__":
    main()
