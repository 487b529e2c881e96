"""An Indexed Job, which every cluster can run."""

from trainmaster.api.base import Json
from trainmaster.rendering.launchers.base import (
    ChildState,
    Launcher,
    PodSet,
    suspension,
    true_condition,
    with_rendezvous,
)
from trainmaster.rendering.names import LONGEST_CHILD_NAME
from trainmaster.rendering.partial_admission import partial_admission

_INDEX = "batch.kubernetes.io/job-completion-index"
DISRUPTED = "PodFailurePolicy"  # the reason with which such a Job fails if the cluster takes a pod away


class IndexedJob(Launcher):
    name = "job"
    api_version = "batch/v1"
    kind = "Job"
    kueue_framework = "batch/job"
    longest_name = LONGEST_CHILD_NAME
    refusal_reasons = ("FailedCreate",)
    needs_service = True
    admits_in_part = True

    def render(self, metadata: Json, pods: PodSet) -> Json:
        if pods.fewest:
            metadata = metadata | {"annotations": metadata.get("annotations", {}) | partial_admission(pods.fewest)}
        spec = suspension(pods) | job_spec(metadata["name"], metadata["name"], pods)
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, "spec": spec}

    def read(self, child: Json) -> ChildState:
        spec, end = child["spec"], true_condition(child, "Failed", "FailureTarget", "Complete")
        return ChildState(bool(spec.get("suspend")), end, end.get("reason") == DISRUPTED, spec.get("parallelism"))

    def pod_index(self, metadata: Json) -> str | None:
        return metadata.get("annotations", {}).get(_INDEX)


def job_spec(name: str, subdomain: str, pods: PodSet) -> Json:
    template = with_rendezvous(pods.template, f"{name}-0.{subdomain}", f"metadata.annotations['{_INDEX}']")
    template["spec"]["subdomain"] = subdomain
    return {
        "completionMode": "Indexed",
        "completions": pods.count,
        "parallelism": pods.count,
        "backoffLimit": 0,
        # Leaves a record of the disruption on the Job, which outlives the pod.
        "podFailurePolicy": {
            "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
        },
        "template": template,
    }
