"""Notices when a watch has stopped delivering events, which nothing else would show."""

import asyncio
import logging
from collections import Counter

from trainmaster import kube as api
from trainmaster.api.base import Json

log = logging.getLogger(__name__)
_CHECK_SECONDS = 30


class WatchHealth:
    """By each check, a watch must have brought what a list showed at the check before."""

    def __init__(self, kube: api.Kube, watched: dict[api.Resource, str], namespaces: tuple[str, ...]) -> None:
        """`watched` holds the label selector of each watch."""
        self._kube, self._watched, self._namespaces = kube, watched, namespaces
        self._last_seen: Counter[tuple[api.Resource, str | None]] = Counter()
        self._listed: dict[tuple[api.Resource, str | None], int] = {}
        self.problem: str | None = None

    def note(self, resource: api.Resource, body: Json) -> None:
        key = resource, body["metadata"]["namespace"] if self._namespaces else None
        self._last_seen[key] = max(self._last_seen[key], int(body["metadata"]["resourceVersion"]))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if problem := await asyncio.to_thread(self.check):
                log.error("Unhealthy: %s", problem)

    def check(self) -> str | None:
        earlier, self._listed, problem = self._listed, {}, None
        for resource, selector in self._watched.items():
            for namespace in self._namespaces or (None,):
                key = resource, namespace
                try:
                    self._listed[key] = self._kube.newest_version(resource, namespace, labelSelector=selector)
                except api.ApiError as error:
                    if error.status in (401, 403):
                        problem = f"{resource.plural} may not be listed: {error.message}"
                except api.NETWORK_ERRORS:
                    pass  # a restart would not bring the API server back
                else:
                    if self._last_seen[key] < min(earlier.get(key, 0), self._listed[key]):
                        problem = f"the watch of {resource.plural} has missed changes"
        self.problem = problem
        return problem
