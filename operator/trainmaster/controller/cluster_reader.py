"""What a pass reads besides the job's own objects. A burst of jobs asks the same, so answers are kept for a moment."""

import functools
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster.reconcile.model import Child, Cluster, Obstacle
from trainmaster.reconcile.policy import Policy

_FRESH_SECONDS = 2


class ClusterReader:
    def __init__(self, kube: api.Kube, policy: Policy) -> None:
        self._kube, self._policy = kube, policy
        self._moment, self._answers = 0.0, dict[tuple, Any]()
        self._one_list_at_a_time = threading.Lock()

    def _recent(self, read: Callable[..., Any], *arguments: object) -> Any:
        if time.monotonic() > self._moment + _FRESH_SECONDS:
            self._moment, self._answers = time.monotonic(), {}
        answers, key = self._answers, (read, *arguments)
        if key not in answers:
            answers[key] = read(*arguments)
        return answers[key]

    def cluster(self, namespace: str, specs: list[Spec]) -> Cluster:
        get = functools.partial(self._recent, self._kube.get)
        claims = {name: get(api.CLAIMS, namespace, name) for spec in specs for name in spec.claims()}
        may_use = any(spec.run_policy.launcher != "job" for spec in specs)
        serves = may_use and self._recent(self._kube.serves, api.PYTORCH_JOBS)
        space: Json = (serves and get(api.NAMESPACES, None, namespace)) or {"metadata": {}}
        return Cluster(
            serves_pytorchjob=serves,
            restricted=space["metadata"].get("labels", {}).get("pod-security.kubernetes.io/enforce") == "restricted",
            claims={name: tuple(claim["spec"].get("accessModes", ())) for name, claim in claims.items() if claim},
            policy=self._policy,
        )

    def pod_refusal(self, namespace: str, child: Child) -> Obstacle | None:
        """A quota's or Pod Security's refusal of a pod is told only in an event on the child."""
        with self._one_list_at_a_time:
            message = self._recent(self._refusals, namespace, child.launcher).get(child.uid)
        return Obstacle("PodsRefused", without_values(message)) if message else None

    def _refusals(self, namespace: str, launcher: str) -> dict[str, str]:
        selector = "reason=FailedCreate" if launcher == "job" else "reason=FailedCreatePod"
        events = self._kube.find(api.EVENTS, namespace, fieldSelector=selector)
        events.sort(key=lambda event: event["metadata"]["creationTimestamp"])
        return {event["involvedObject"].get("uid"): event.get("message", "") for event in events}


def without_values(message: str) -> str:
    """The API server may quote a whole container, with the values of its variables."""
    return re.sub(r'Invalid value: [^"\s]*[{\[].*[}\]]', "Invalid value", message, flags=re.DOTALL)[:1000]
