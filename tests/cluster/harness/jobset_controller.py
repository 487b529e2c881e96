"""A stand-in for JobSet's controller (v0.12), with the habits that matter to an operator above it.

It makes a real Service and real Jobs, also while suspended, and makes again a Job that vanishes. It fails only once a
Job has, which is after that Job's last pod has stopped. A Job or Service that is refused shows in an event alone. On
resuming, it adds the template's node selector to the Job's, and takes nothing out.
"""

import contextlib
import copy
import time
import traceback
from datetime import UTC, datetime

from tests.cluster.harness.kinds import JOBSETS
from trainmaster import kube as api

LABEL = "jobset.sigs.k8s.io"


def owned(jobset, name, labels):
    owner = {key: jobset["metadata"][key] for key in ("name", "uid")}
    owner |= {"apiVersion": JOBSETS.api_version, "kind": "JobSet", "controller": True}
    return {"name": name, "namespace": jobset["metadata"]["namespace"], "labels": labels, "ownerReferences": [owner]}


def subdomain(jobset):
    return jobset["spec"].get("network", {}).get("subdomain") or jobset["metadata"]["name"]


def service_of(jobset):
    selector = {f"{LABEL}/jobset-name": jobset["metadata"]["name"]}
    spec = {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": True}
    return {"metadata": owned(jobset, subdomain(jobset), {}), "spec": spec}


def job_of(jobset):
    (replicated,) = copy.deepcopy(jobset["spec"]["replicatedJobs"])
    name, template = jobset["metadata"]["name"], replicated["template"]
    labels = {
        f"{LABEL}/jobset-name": name,
        f"{LABEL}/replicatedjob-name": replicated["name"],
        f"{LABEL}/job-index": "0",
    }
    pod = template["spec"]["template"]
    pod["metadata"]["labels"] |= labels
    pod["spec"] = {"restartPolicy": "OnFailure"} | pod["spec"] | {"subdomain": subdomain(jobset)}
    labels |= template.get("metadata", {}).get("labels", {})
    spec = template["spec"] | {"suspend": bool(jobset["spec"].get("suspend"))}
    return {"metadata": owned(jobset, f"{name}-{replicated['name']}-0", labels), "spec": spec}


def condition_of(body, *kinds):
    conditions = body.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] in kinds and each["status"] == "True"), None)


def ending(jobset, job):
    """Its condition and the reason, or None."""
    if len(f"{job['metadata']['name']}-{job['spec']['completions'] - 1}-abcde") > 63:  # which the webhook refuses
        return "Failed", "NameTooLong"
    if not (failure := condition_of(job, "Failed")):
        return ("Completed", "AllJobsCompleted") if condition_of(job, "Complete") else None
    if not (policy := jobset["spec"].get("failurePolicy")):
        return "Failed", "FailedJobs"
    by_rule = any(failure["reason"] in rule["onJobFailureReasons"] for rule in policy.get("rules", ()))
    return "Failed", "FailJobSetFailurePolicyAction" if by_rule else "ReachedMaxRestarts"


def create(kube, jobset, resource, body, reason):
    try:
        kube.create(resource, body)
    except api.ApiError as error:
        about = {key: jobset["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {"metadata": {"name": about["name"], "namespace": about["namespace"]}, "involvedObject": about}
        with contextlib.suppress(api.ApiError):  # its namespace may be going
            kube.create(api.EVENTS, event | {"reason": reason, "message": error.message})
        return False
    return True


def follow_suspension(kube, job, wanted):
    if not wanted["spec"]["suspend"]:
        if job["status"].get("startTime"):  # or its selector is immutable
            kube.replace_status(api.JOBS, job, job["status"] | {"startTime": None})
            return
        pod, selector = job["spec"]["template"]["spec"], wanted["spec"]["template"]["spec"].get("nodeSelector", {})
        pod["nodeSelector"] = pod.get("nodeSelector", {}) | selector
    job["spec"]["suspend"] = wanted["spec"]["suspend"]
    kube.replace(api.JOBS, job)


def reconcile(kube, jobset):
    wanted = job_of(jobset)
    if not (job := kube.get(api.JOBS, jobset["metadata"]["namespace"], wanted["metadata"]["name"])):
        if create(kube, jobset, api.SERVICES, service_of(jobset), "HeadlessServiceCreationFailed"):
            create(kube, jobset, api.JOBS, wanted, "JobCreationFailed")
        return
    counts = {key: job["status"].get(key, 0) for key in ("active", "ready", "succeeded")}
    is_ready = counts["ready"] + counts["succeeded"] >= job["spec"]["parallelism"]
    status = {"replicatedJobsStatus": [{"active": int(counts["active"] > 0), "ready": int(is_ready)}]}
    if end := ending(jobset, job):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        status["conditions"] = [{"type": end[0], "reason": end[1], "status": "True", "lastTransitionTime": now}]
    elif job["spec"]["suspend"] != wanted["spec"]["suspend"]:
        follow_suspension(kube, job, wanted)
    if status != jobset.get("status"):
        kube.replace_status(JOBSETS, jobset, status)


def main():
    kube = api.Kube(connections=1)
    while True:
        with contextlib.suppress(api.ApiError, *api.NETWORK_ERRORS):  # the API server may be away
            for jobset in kube.find(JOBSETS, None):
                try:
                    if not condition_of(jobset, "Completed", "Failed"):
                        reconcile(kube, jobset)
                except api.ApiError:
                    traceback.print_exc()
        time.sleep(0.5)


if __name__ == "__main__":
    main()
