"""A short-lived pod that prints the logs in a job's output, for a user who cannot mount its claim."""

import json
import time
import uuid

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.job import API_VERSION, GROUP, KIND, TrainingJob
from trainmaster.api.kept_logs import KeptLog
from trainmaster.api.locations import Location
from trainmaster.api.site import GPU_RESOURCE
from trainmaster.api.status import PodIdentity
from trainmaster.rendering.containers import (
    NO_PROXY_ANNOTATIONS,
    NO_PROXY_LABELS,
    as_env,
    literal,
    restricted,
    trainer_in,
)
from trainmaster.rendering.merge import merge
from trainmaster.rendering.names import UID_LABEL
from trainmaster.rendering.volumes import SCRATCH, mount_path

_MOST_SECONDS = 300  # a node may first have to pull the image
_UNPLACED_SECONDS = 30
_OWN_FIELDS = ("volumes", "tolerations", "dnsPolicy", "dnsConfig", "hostAliases")


class Unreadable(Exception):
    pass


def reader_pod(job: TrainingJob, identity: PodIdentity, output: str, node: int, first_attempt: int) -> Json:
    spec, place, stated = job.spec, Location.parse(output), job.spec.pod_template.spec
    trainer = trainer_in(stated)
    volumes: list[Json] = [{"name": "scratch", "emptyDir": {}}]
    mounts: list[Json] = [{"name": "scratch", "mountPath": SCRATCH}]
    if place.scheme == "pvc":
        volumes.append({"name": "claim-0", "persistentVolumeClaim": {"claimName": place.root, "readOnly": True}})
        mounts.append({"name": "claim-0", "mountPath": mount_path(place.root), "readOnly": True})
    request = [output, {place.root: mount_path(place.root)}, node, job.metadata.uid, first_attempt]
    variables = {"HOME": SCRATCH, "TMPDIR": SCRATCH, "NVIDIA_VISIBLE_DEVICES": "void"}
    container = {
        "name": "reader",
        "image": identity.image,
        "command": literal(["python3", "-m", "trainmaster_trainer.tools.logs", json.dumps(request)]),
        "env": merge(as_env(variables), [each.stated() for each in spec.env], "env"),
        "envFrom": [each.stated() for each in spec.env_from],
        "volumeMounts": mounts,
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": 1, "memory": "1Gi"}},
        "securityContext": restricted(),
    }
    # A ReadWriteOnce claim can be read only on the node that has it.
    beside = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {UID_LABEL: job.metadata.uid}}}
    wishes = [{"weight": 100, "podAffinityTerm": beside}]
    pod = identity.spec | {
        "containers": [
            merge(container, {key: trainer[key] for key in ("env", "envFrom", "volumeMounts") if key in trainer})
        ],
        "volumes": volumes,
        "affinity": {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wishes}},
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _MOST_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.metadata.name, "uid": job.metadata.uid}
    metadata = {
        "name": f"trainmaster-logs-{uuid.uuid4().hex[:8]}",
        "namespace": job.metadata.namespace,
        "labels": identity.labels | NO_PROXY_LABELS | {f"{GROUP}/reads-logs": job.metadata.uid},
        "annotations": NO_PROXY_ANNOTATIONS,
        "ownerReferences": [owner],
    }
    pod = merge(pod, {key: stated[key] for key in _OWN_FIELDS if key in stated})
    if spec.resources.gpu:
        pod["tolerations"] = [*pod.get("tolerations", ()), {"key": GPU_RESOURCE, "operator": "Exists"}]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}


def _wait_for_end(kube: api.Kube, namespace: str, name: str) -> Json:
    began = time.monotonic()
    while pod := kube.get(api.PODS, namespace, name):
        status, waited = pod["status"], time.monotonic() - began
        if status["phase"] in ("Succeeded", "Failed"):
            return status
        waiting = [each["state"].get("waiting", {}) for each in status.get("containerStatuses", ())]
        causes = [each["message"] for each in (*waiting, *status.get("conditions", ())) if each.get("message")]
        is_stuck = not pod["spec"].get("nodeName") or any(each.get("message") for each in waiting)
        if waited > (_UNPLACED_SECONDS if is_stuck else _MOST_SECONDS):
            raise Unreadable(f"its pod did not start ({next(iter(causes), 'no reason was given')})")
        time.sleep(0.5)
    raise Unreadable("its pod was deleted")


def read_through(kube: api.Kube, pod: Json) -> list[KeptLog]:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    try:
        kube.create(api.PODS, pod)
    except api.ApiError as error:
        raise Unreadable(error.message) from error
    try:
        status = _wait_for_end(kube, namespace, name)
        lines = list(kube.log_lines(namespace, name, "reader", follow=False))
    except api.ApiError as error:
        raise Unreadable(error.message) from error
    finally:
        kube.delete(api.PODS, namespace, name)
    if status["phase"] == "Failed":
        raise Unreadable(" ".join(lines[-1:]) or status.get("message", "its pod failed"))
    return [KeptLog.model_validate_json(line) for line in lines if line.startswith('{"origin"')]
