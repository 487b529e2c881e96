"""What a reconcile reads besides the job's own objects."""

import re
import threading
from dataclasses import replace

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.site import Sites
from trainmaster.api.spec import Spec
from trainmaster.controller.kubelet_errors import obstacle_in
from trainmaster.controller.kueue_reader import read_workload
from trainmaster.controller.namespace_reader import read_namespace
from trainmaster.controller.recent import Recent
from trainmaster.reconcile.model import Child, Cluster, Obstacle, Pod, Workload
from trainmaster.reconcile.policy import Policy


class ClusterReader:
    def __init__(self, kube: api.Kube, policy: Policy, sites: Sites) -> None:
        self._kube, self._policy, self._sites = kube, policy, sites
        self._recent = Recent(kube)
        self._one_list_at_a_time = threading.Lock()

    def cluster(self, namespace: str, specs: list[Spec], queue: str | None) -> Cluster:
        claims = {name: self._recent.get(api.CLAIMS, namespace, name) for spec in specs for name in spec.claims()}
        may_use = any(spec.run_policy.launcher != "job" for spec in specs)
        return Cluster(
            serves_pytorchjob=may_use and self._recent(self._kube.serves, api.PYTORCH_JOBS),
            claims={name: tuple(claim["spec"].get("accessModes", ())) for name, claim in claims.items() if claim},
            policy=self._policy,
            namespace=read_namespace(self._recent, namespace, self._sites.of(namespace), specs, queue),
        )

    def workload(self, namespace: str, child: Child) -> Workload | None:
        try:
            return read_workload(self._recent, namespace, child)
        except api.ApiError as error:  # Kueue's own conversion webhook may be down; the job is followed all the same
            return Workload(f"Its Workload cannot be read: {error.message[:500]}")

    def pod_refusal(self, namespace: str, child: Child) -> Obstacle | None:
        """A quota's or Pod Security's refusal of a pod is told only in an event on the child."""
        with self._one_list_at_a_time:
            message = self._recent(self._refusals, namespace, child.launcher).get(child.uid)
        return Obstacle("PodsRefused", without_values(message)) if message else None

    def with_kubelets_words(self, namespace: str, pod: Pod) -> Pod:
        events = self._recent(self._events_of, namespace, pod.uid)
        return replace(pod, obstacle=obstacle_in(events, pod.obstacle))

    def _events_of(self, namespace: str, uid: str) -> list[Json]:
        return self._kube.find(api.EVENTS, namespace, fieldSelector=f"involvedObject.uid={uid}")

    def _refusals(self, namespace: str, launcher: str) -> dict[str, str]:
        selector = "reason=FailedCreate" if launcher == "job" else "reason=FailedCreatePod"
        events = self._kube.find(api.EVENTS, namespace, fieldSelector=selector)
        events.sort(key=lambda event: event["metadata"]["creationTimestamp"])
        return {event["involvedObject"].get("uid"): event.get("message", "") for event in events}


def without_values(message: str) -> str:
    """The API server may quote a whole container, with the values of its variables."""
    return re.sub(r'Invalid value: [^"\s]*[{\[].*[}\]]', "Invalid value", message, flags=re.DOTALL)[:1000]
