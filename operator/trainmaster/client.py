"""Builds, submits and follows TrainingJobs from Python."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

import kubernetes

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.job import API_VERSION, KIND, TrainingJob
from trainmaster.api.manifest import load_job, load_jobs, validate_job
from trainmaster.api.spec import Spec
from trainmaster.api.status import Status
from trainmaster.kube import ApiError
from trainmaster.logs.following import JobLog, ReadHere, has_ended

__all__ = ["ApiError", "Client", "InvalidManifest", "JobFailed", "build_job", "load_job", "load_jobs"]
_POLL_SECONDS = 1.0
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class JobFailed(Exception):
    def __init__(self, status: Status) -> None:
        cause = status.refused_edit or status
        super().__init__(f"{cause.reason}: {cause.message}")
        self.status = status


def build_job(name: str, spec: Spec | Json, labels: dict[str, str] | None = None) -> TrainingJob:
    """Takes the typed sections, or a dict that is written as the YAML would be."""
    metadata = {"name": name, "labels": labels}
    stated = spec.stated() if isinstance(spec, Spec) else spec
    return validate_job({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": stated})


def _current_namespace() -> str:
    with contextlib.suppress(kubernetes.config.ConfigException):
        return kubernetes.config.list_kube_config_contexts()[1]["context"].get("namespace", "default")
    return _POD_NAMESPACE.read_text() if _POD_NAMESPACE.exists() else "default"


class Client:
    """Works in one namespace of the kubeconfig's current cluster, or of the cluster that it runs in."""

    def __init__(self, namespace: str | None = None) -> None:
        self._kube = api.Kube()
        self.namespace = namespace or _current_namespace()

    def submit(self, job: TrainingJob) -> str:
        """Creates the job or edits it, as `kubectl apply` would. Returns its name."""
        if job.metadata.namespace not in (None, self.namespace):
            raise ValueError(
                f"The job is for namespace {job.metadata.namespace}, and this client for {self.namespace}."
            )
        metadata = job.metadata.model_dump(include={"name", "labels", "annotations"}) | {"namespace": self.namespace}
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": job.spec.stated()}
        return self._kube.apply(api.TRAINING_JOBS, body)["metadata"]["name"]

    def delete(self, name: str) -> None:
        """Its pods save and stop. Its output stays."""
        self._kube.delete(api.TRAINING_JOBS, self.namespace, name)

    def _read(self, name: str) -> Json:
        if (body := self._kube.get(api.TRAINING_JOBS, self.namespace, name)) is None:
            raise ApiError(404, f"There is no TrainingJob {name} in namespace {self.namespace}.")
        return body

    def status(self, name: str) -> Status:
        return Status.model_validate(self._read(name).get("status", {}))

    def follow(self, name: str, timeout: float | None = None) -> Iterator[Status]:
        """The status at each change, up to the one in which the present spec has succeeded, failed or been refused."""
        deadline, last = time.monotonic() + (math.inf if timeout is None else timeout), None
        while True:
            body = self._read(name)
            status = Status.model_validate(body.get("status", {}))
            if status != last:
                yield (last := status)
            if has_ended(body, status) or _is_refused(body, status):
                return
            if time.monotonic() >= deadline:
                raise TimeoutError(f"TrainingJob {name} is still {status.phase}: {status.message}")
            time.sleep(_POLL_SECONDS)

    def wait(self, name: str, timeout: float | None = None) -> Status:
        """Returns once the job has succeeded. Raises JobFailed, or TimeoutError."""
        for status in self.follow(name, timeout):
            last = status
        if last.phase == "Failed" or last.refused_edit:
            raise JobFailed(last)
        return last

    def events(self, name: str) -> list[Json]:
        """Oldest first."""
        selector = f"involvedObject.uid={self._read(name)['metadata']['uid']}"
        events = self._kube.find(api.EVENTS, self.namespace, fieldSelector=selector)
        return sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))

    def logs(
        self, name: str, node: int = 0, follow: bool = False, read_here: ReadHere = lambda *_: None
    ) -> Iterator[str]:
        """One node's log in each attempt. That of pods which are gone is read by a pod, unless `read_here` has it."""
        return JobLog(self._kube, lambda: self._read(name), node, read_here).lines(follow)


def _is_refused(body: Json, status: Status) -> bool:
    return status.refused_edit is not None and status.refused_edit.generation == body["metadata"]["generation"]
