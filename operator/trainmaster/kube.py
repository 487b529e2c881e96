"""The few Kubernetes calls that the operator and the client make, on plain JSON."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import kubernetes
import urllib3

from trainmaster.api.base import Json
from trainmaster.api.job import API_VERSION, KIND, PLURAL

NETWORK_ERRORS = (urllib3.exceptions.HTTPError, kubernetes.client.ApiException)
_TIMEOUT_SECONDS = 20
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str
    kind: str

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"

    def path(self, namespace: str | None, name: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{self.root}{scope}/{self.plural}/{name}".rstrip("/")


TRAINING_JOBS = Resource(API_VERSION, PLURAL, KIND)
JOBS = Resource("batch/v1", "jobs", "Job")
PODS = Resource("v1", "pods", "Pod")
SERVICES = Resource("v1", "services", "Service")
EVENTS = Resource("v1", "events", "Event")
CLAIMS = Resource("v1", "persistentvolumeclaims", "PersistentVolumeClaim")
NAMESPACES = Resource("v1", "namespaces", "Namespace")
LEASES = Resource("coordination.k8s.io/v1", "leases", "Lease")
REVISIONS = Resource("apps/v1", "controllerrevisions", "ControllerRevision")
LIMIT_RANGES = Resource("v1", "limitranges", "LimitRange")
QUOTAS = Resource("v1", "resourcequotas", "ResourceQuota")


def resource_of(api_version: str, kind: str) -> Resource:
    return Resource(api_version, kind.lower() + ("es" if kind.endswith("s") else "s"), kind)


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


class Kube:
    """Bypasses the client's typed models, which cost more than the requests themselves."""

    def __init__(self, connections: int = 1) -> None:
        configuration = kubernetes.client.Configuration()
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            kubernetes.config.load_incluster_config(configuration)
        else:
            kubernetes.config.load_kube_config(client_configuration=configuration)
        configuration.connection_pool_maxsize = connections
        self._client = kubernetes.client.ApiClient(configuration)

    def _open(self, method: str, path: str, body: Json | None, query: Json, headers: Json, timeout: int | None) -> Any:
        *request, _, form = self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": "application/json"} | headers,
            auth_settings=["BearerToken"],
        )
        response = self._client.call_api(*request, body, form, _request_timeout=timeout)
        if response.status < 400:
            return response
        content = response.read()
        is_status = content.startswith(b'{"kind":"Status"')
        raise ApiError(response.status, json.loads(content).get("message", "") if is_status else response.reason)

    def _call(
        self, method: str, path: str, body: Json | None = None, headers: Json | None = None, /, **query: str
    ) -> Any:
        return json.loads(self._open(method, path, body, query, headers or {}, _TIMEOUT_SECONDS).read())

    def _unless(
        self, tolerated: tuple[int, ...], method: str, path: str, body: Json | None = None, **query: str
    ) -> Any:
        try:
            return self._call(method, path, body, **query)
        except ApiError as error:
            if error.status not in tolerated:
                raise
            return None

    def get(self, resource: Resource, namespace: str | None, name: str) -> Json | None:
        return self._unless((404,), "GET", resource.path(namespace, name))

    def find(self, resource: Resource, namespace: str | None, **selectors: str) -> list[Json]:
        """Empty, too, for a kind that the cluster does not serve."""
        answer = self._unless((404,), "GET", resource.path(namespace), None, **selectors)
        return (
            [item | {"apiVersion": resource.api_version, "kind": resource.kind} for item in answer["items"]]
            if answer
            else []
        )

    def serves(self, resource: Resource) -> bool:
        group = self._unless((404,), "GET", resource.root)
        return bool(group) and any(served["name"] == resource.plural for served in group["resources"])

    def newest_version(self, resource: Resource, namespace: str | None, **selectors: str) -> int:
        answer = self._call("GET", resource.path(namespace), None, {"Accept": _METADATA_ONLY}, **selectors)
        return max((int(item["metadata"]["resourceVersion"]) for item in answer["items"] or ()), default=0)

    def log_lines(self, namespace: str, pod: str, container: str, follow: bool) -> Iterator[str]:
        query = {"container": container, "follow": follow}
        response = self._open("GET", f"{PODS.path(namespace, pod)}/log", None, query, {}, None)
        return (line.decode(errors="replace").rstrip("\n") for line in response.response)

    def apply(self, resource: Resource, body: Json) -> Json:
        """Server-side, so that a field which is left out the next time is removed."""
        path = resource.path(body["metadata"]["namespace"], body["metadata"]["name"])
        headers = {"Content-Type": "application/apply-patch+yaml"}
        return self._call("PATCH", path, body, headers, fieldManager="trainmaster", force="true")

    def replace(self, resource: Resource, body: Json) -> Json | None:
        """None if it has changed or gone since it was read."""
        return self._unless(
            (404, 409), "PUT", resource.path(body["metadata"]["namespace"], body["metadata"]["name"]), body
        )

    def annotate(self, resource: Resource, namespace: str, name: str, uid: str, annotations: dict[str, str]) -> None:
        """Does nothing if the object has gone, or been replaced."""
        patch = {"metadata": {"uid": uid, "annotations": annotations}}
        try:
            self._call("PATCH", resource.path(namespace, name), patch, {"Content-Type": "application/merge-patch+json"})
        except ApiError as error:
            if error.status not in (404, 409, 422):
                raise

    def create(self, resource: Resource, body: Json, dry_run: bool = False) -> Json | None:
        """None if it exists already. A misspelt field is refused, where the default is to drop it."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._unless((409,), "POST", resource.path(body["metadata"]["namespace"]), body, **query)

    def delete(self, resource: Resource, namespace: str, name: str, uid: str | None = None) -> None:
        options = {"propagationPolicy": "Background"} | ({"preconditions": {"uid": uid}} if uid else {})
        self._unless((404, 409), "DELETE", resource.path(namespace, name), options)

    def replace_status(self, resource: Resource, body: Json, status: Json) -> Json | None:
        """The stored object, or None if it has changed or gone since it was read."""
        path = resource.path(body["metadata"]["namespace"], body["metadata"]["name"]) + "/status"
        return self._unless((404, 409), "PUT", path, body | {"status": status})
