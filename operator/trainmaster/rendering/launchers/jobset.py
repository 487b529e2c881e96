"""A JobSet around one Indexed Job. Its controller makes that Job, and the Service that names the pods."""

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.rendering.kueue import PREFIX
from trainmaster.rendering.launchers.base import ChildState, Launcher, PodSet, suspension, true_condition
from trainmaster.rendering.launchers.indexed_job import DISRUPTED, IndexedJob, job_spec
from trainmaster.rendering.names import UID_LABEL

_REPLICATED_JOB = "node"
_FAILED_BY_RULE = "FailJobSetFailurePolicyAction"


class JobSet(Launcher):
    name = "jobset"
    api_version = "jobset.x-k8s.io/v1alpha2"
    kind = "JobSet"
    kueue_framework = "jobset.x-k8s.io/jobset"
    longest_name = 63 - len(f"-{_REPLICATED_JOB}-0-4095-abcde")  # its webhook counts a pod's random suffix too
    refusal_reasons = ("HeadlessServiceCreationFailed", "JobCreationFailed", *IndexedJob.refusal_reasons)
    controller = "JobSet's controller"
    makes_a_job = True

    def render(self, metadata: Json, pods: PodSet) -> Json:
        name = metadata["name"]
        # With these labels, the operator would take the Job for a child, and Kueue for a workload of its own.
        labels = {key: text for key, text in metadata["labels"].items() if not key.startswith((UID_LABEL, PREFIX))}
        job = {"metadata": {"labels": labels}, "spec": job_spec(self.pod_owner(name), name, pods)}
        spec = suspension(pods) | {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True, "subdomain": name},
            # Any failure of the Job ends the JobSet. The rule gives a disruption a reason of its own.
            "failurePolicy": {
                "maxRestarts": 0,
                "rules": [{"name": "disrupted", "action": "FailJobSet", "onJobFailureReasons": [DISRUPTED]}],
            },
            "replicatedJobs": [{"name": _REPLICATED_JOB, "replicas": 1, "template": job}],
        }
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, "spec": spec}

    def read(self, child: Json) -> ChildState:
        end = true_condition(child, "Failed", "Completed")
        return ChildState(bool(child["spec"].get("suspend")), end, end.get("reason") == _FAILED_BY_RULE)

    def pod_index(self, metadata: Json) -> str | None:
        return IndexedJob().pod_index(metadata)

    def pod_owner(self, child_name: str) -> str:
        return f"{child_name}-{_REPLICATED_JOB}-0"

    def job_within(self, child: Json) -> Json:
        spec = child["spec"]["replicatedJobs"][0]["template"]["spec"]
        return child | {"apiVersion": IndexedJob.api_version, "kind": IndexedJob.kind, "spec": spec}

    def check_queued(self, spec: Spec) -> None:
        if (spec.resources.min_nodes or spec.resources.nodes) < spec.resources.nodes:
            raise Failure(
                Reason.INVALID_SPEC,
                "spec.resources.minNodes: Kueue admits a JobSet whole or not at all, so the job could not start on "
                "fewer nodes. Set runPolicy.launcher to job, or leave out minNodes.",
            )
