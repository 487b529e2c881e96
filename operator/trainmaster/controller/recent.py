"""Reads from the API server. A burst of jobs asks the same, so answers are kept for a moment."""

import time
from collections.abc import Callable
from typing import Any

from trainmaster import kube as api
from trainmaster.api.base import Json

_FRESH_SECONDS = 2
_VERSIONS = {"kueue.x-k8s.io": ("v1beta2", "v1beta1"), "resource.k8s.io": ("v1", "v1beta2", "v1beta1")}


class Recent:
    def __init__(self, kube: api.Kube) -> None:
        self.kube = kube
        self._moment, self._answers = 0.0, dict[tuple, Any]()

    def __call__(self, read: Callable[..., Any], *arguments: object) -> Any:
        if time.monotonic() > self._moment + _FRESH_SECONDS:
            self._moment, self._answers = time.monotonic(), {}
        answers, key = self._answers, (read, *arguments)
        if key not in answers:
            answers[key] = read(*arguments)
        return answers[key]

    def get(self, resource: api.Resource | None, namespace: str | None, name: str) -> Json | None:
        return self(self.kube.get, resource, namespace, name) if resource else None

    def served(self, group: str, kind: str) -> api.Resource | None:
        """In the newest version that the cluster has."""
        resources = (api.resource_of(f"{group}/{version}", kind) for version in _VERSIONS[group])
        return next((resource for resource in resources if self(self.kube.serves, resource)), None)
