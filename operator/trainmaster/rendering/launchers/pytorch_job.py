"""Kubeflow's PyTorchJob."""

from trainmaster.api.base import Json
from trainmaster.rendering.launchers.base import (
    ChildState,
    Launcher,
    PodSet,
    suspension,
    true_condition,
    with_rendezvous,
)
from trainmaster.rendering.names import LONGEST_CHILD_NAME, RENDEZVOUS_PORT

_INDEX = "training.kubeflow.org/replica-index"


class PyTorchJob(Launcher):
    name = "pytorchjob"
    api_version = "kubeflow.org/v1"
    kind = "PyTorchJob"
    kueue_framework = "kubeflow.org/pytorchjob"
    longest_name = LONGEST_CHILD_NAME  # it adds up to "-worker-4095"
    refusal_reasons = ("FailedCreatePod",)
    controller = "Kubeflow's training operator"

    def render(self, metadata: Json, pods: PodSet) -> Json:
        """Workers alone. With a Master they would give up on it after 200 s, and Kueue could give it another card."""
        template = with_rendezvous(pods.template, f"{metadata['name']}-worker-0", f"metadata.labels['{_INDEX}']")
        pod = template["spec"]
        pod["containers"][0]["ports"] = [  # Kubeflow finds the port by this name
            port | {"name": "pytorchjob-port"} if port.get("containerPort") == RENDEZVOUS_PORT else port
            for port in pod["containers"][0]["ports"]
        ]
        workers = {"replicas": pods.count, "restartPolicy": pod.pop("restartPolicy"), "template": template}
        spec = {
            "nprocPerNode": str(pods.gpus_per_pod or 1),
            "runPolicy": {"cleanPodPolicy": "Running"} | suspension(pods),
            "pytorchReplicaSpecs": {"Worker": workers},
        }
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, "spec": spec}

    def read(self, child: Json) -> ChildState:
        suspended = bool(child["spec"].get("runPolicy", {}).get("suspend"))
        return ChildState(suspended, true_condition(child, "Failed", "Succeeded"))

    def pod_index(self, metadata: Json) -> str | None:
        return metadata.get("labels", {}).get(_INDEX)
