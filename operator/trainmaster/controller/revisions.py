"""Keeps the env and podTemplate of a job's last good spec in a ControllerRevision, since status must not hold them."""

import contextlib

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.job import API_VERSION, KIND, TrainingJob
from trainmaster.api.status import Status
from trainmaster.reconcile.edits import NOT_IN_STATUS


def _name(body: Json, digest: str) -> str:
    return f"trainmaster-{body['metadata']['uid']}-{digest}"


def keep(kube: api.Kube, body: Json, job: TrainingJob) -> None:
    if not (data := {key: value for key, value in job.spec.stated().items() if key in NOT_IN_STATUS and value}):
        return
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.metadata.name, "uid": job.metadata.uid}
    metadata = {"name": _name(body, job.spec.pod_digest()), "namespace": job.metadata.namespace}
    with contextlib.suppress(api.ApiError):  # a quota on objects must not keep a job from training
        kube.create(api.REVISIONS, {"metadata": metadata | {"ownerReferences": [owner]}, "revision": 1, "data": data})


def read(kube: api.Kube, body: Json, status: Status) -> Json | None:
    """Only after an edit."""
    if status.accepted_digest and (status.refused_edit or status.observed_generation != body["metadata"]["generation"]):
        with contextlib.suppress(api.ApiError):
            found = kube.get(api.REVISIONS, body["metadata"]["namespace"], _name(body, status.accepted_digest))
            return found and found["data"]
    return None


def discard(kube: api.Kube, body: Json, digest: str) -> None:
    with contextlib.suppress(api.ApiError):  # it goes with the job at the latest
        kube.delete(api.REVISIONS, body["metadata"]["namespace"], _name(body, digest))
