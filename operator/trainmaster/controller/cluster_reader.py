"""What a reconcile reads besides the job's own objects."""

import re
import threading
from dataclasses import replace

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.placement import Launcher
from trainmaster.api.site import Sites
from trainmaster.api.spec import Spec
from trainmaster.controller.kubelet_errors import obstacle_in
from trainmaster.controller.kueue_reader import read_workload
from trainmaster.controller.namespace_reader import read_namespace
from trainmaster.controller.queue_probe import is_ignored, is_served
from trainmaster.controller.recent import Recent
from trainmaster.reconcile.model import Child, Cluster, Obstacle, Pod, Workload
from trainmaster.reconcile.policy import Policy
from trainmaster.rendering.launchers import LAUNCHERS


class ClusterReader:
    def __init__(self, kube: api.Kube, policy: Policy, sites: Sites) -> None:
        self._kube, self._policy, self._sites = kube, policy, sites
        self._recent = Recent(kube)
        self._one_list_at_a_time = threading.Lock()

    def cluster(self, namespace: str, specs: list[Spec], queue: str | None) -> Cluster:
        claims = {name: self._recent.get(api.CLAIMS, namespace, name) for spec in specs for name in spec.claims()}
        place = read_namespace(self._recent, namespace, self._sites.of(namespace), specs, queue)
        return Cluster(
            launchers=frozenset(name for name in LAUNCHERS if is_served(self._recent, name)),
            claims={name: tuple(claim["spec"].get("accessModes", ())) for name, claim in claims.items() if claim},
            policy=self._policy,
            namespace=place,
            unmanaged=self._unmanaged(namespace, specs, place.default_queue),
        )

    def _unmanaged(self, namespace: str, specs: list[Spec], default_queue: str | None) -> frozenset[Launcher]:
        """A default queue takes in the Job of a child that Kueue ignores, and would resume it as often as the child's
        controller suspends it."""
        stated = {spec.run_policy.launcher for spec in specs}
        return frozenset(
            name
            for name, launcher in LAUNCHERS.items()
            if default_queue and name in stated and launcher.makes_a_job
            if is_ignored(self._recent, namespace, default_queue, name)
        )

    def workload(self, namespace: str, child: Child) -> Workload | None:
        try:
            return read_workload(self._recent, namespace, child)
        except api.ApiError as error:  # Kueue's own conversion webhook may be down; the job is followed all the same
            return Workload(f"Its Workload cannot be read: {error.message[:500]}")

    def pod_refusal(self, namespace: str, child: Child) -> Obstacle | None:
        """A quota's or Pod Security's refusal of a pod is told only in an event on what was to make it."""
        launcher = LAUNCHERS[child.launcher]
        with self._one_list_at_a_time:
            newest = [self._recent(self._newest_events, namespace, reason) for reason in launcher.refusal_reasons]
        events = [
            each[name] for each in newest for name in (child.name, launcher.pod_owner(child.name)) if name in each
        ]
        message = max(events, key=_created).get("message") if events else None
        return Obstacle("PodsRefused", without_values(message)) if message else None

    def with_kubelets_words(self, namespace: str, pod: Pod) -> Pod:
        events = self._recent(self._events_of, namespace, pod.uid)
        return replace(pod, obstacle=obstacle_in(events, pod.obstacle))

    def _events_of(self, namespace: str, uid: str) -> list[Json]:
        return self._kube.find(api.EVENTS, namespace, fieldSelector=f"involvedObject.uid={uid}")

    def _newest_events(self, namespace: str, reason: str) -> dict[str, Json]:
        """By the name of their object."""
        events = self._kube.find(api.EVENTS, namespace, fieldSelector=f"reason={reason}")
        return {event["involvedObject"].get("name"): event for event in sorted(events, key=_created)}


def _created(event: Json) -> str:
    return event["metadata"]["creationTimestamp"]


def without_values(message: str) -> str:
    """The API server may quote a whole container, with the values of its variables."""
    return re.sub(r'Invalid value: [^"\s]*[{\[].*[}\]]', "Invalid value", message, flags=re.DOTALL)[:1000]
