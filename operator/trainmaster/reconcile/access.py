"""The volumes and credentials that follow a job's result to the jobs that use it."""

import contextlib
from collections.abc import Collection

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.api.spec import Spec
from trainmaster.rendering.names import CONTAINER
from trainmaster.rendering.volumes import volume_holding

_PREFIXES = {"s3": "AWS_", "hf": "HF_"}
# Other values that are written out in `env` may be secrets, and what follows is kept in status.
_NO_SECRETS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "HF_ENDPOINT")
_MISSHAPEN = (LookupError, TypeError, AttributeError, StopIteration)  # admission names such a podTemplate


def _trainer(pod: Json) -> Json:
    return next((each for each in pod.get("containers", ()) if each["name"] == CONTAINER), {})


def access_of(spec: Spec) -> Json:
    pod, of_storage = spec.pod_template.spec, tuple(_PREFIXES.values())
    found: Json = {
        "envFrom": [each.stated() for each in spec.env_from],
        "env": [
            each.stated()
            for each in spec.env
            if each.name in _NO_SECRETS or (each.value_from and each.name.startswith(of_storage))
        ],
        "serviceAccountName": pod.get("serviceAccountName"),
    }
    with contextlib.suppress(*_MISSHAPEN):
        mounts = _trainer(pod).get("volumeMounts", [])
        used = {volume_holding(each, mounts) for each in (Location.parse(spec.output.location), *spec.inputs())}
        found["volumeMounts"] = [each for each in mounts if each["name"] in used]
        found["volumes"] = [each for each in pod.get("volumes", ()) if each["name"] in used]
    return {key: value for key, value in found.items() if value}


def take_over_access(stated: Json, source: Json, inputs: Collection[Location]) -> None:
    """Only what the `inputs` that came from the source need. The job's own settings win."""
    schemes = {each.scheme for each in inputs}
    if prefixes := tuple(prefix for scheme, prefix in _PREFIXES.items() if scheme in schemes):
        own = {each["name"] for each in stated.get("env", ())}
        variables = [
            each for each in source.get("env", ()) if each["name"].startswith(prefixes) and each["name"] not in own
        ]
        groups = [each for each in source.get("envFrom", ()) if each not in stated.get("envFrom", ())]
        for key, more in (("env", variables), ("envFrom", groups)):
            stated |= {key: [*more, *stated.get(key, ())]} if more else {}
    with contextlib.suppress(*_MISSHAPEN):
        if "s3" in schemes and "serviceAccountName" in source:  # which may stand for a role in the cloud
            _pod(stated).setdefault("serviceAccountName", source["serviceAccountName"])
        for location in sorted(inputs, key=str):
            _take_over_volume(stated, source, location)


def _pod(stated: Json) -> Json:
    return stated.setdefault("podTemplate", {}).setdefault("spec", {})


def _take_over_volume(stated: Json, source: Json, location: Location) -> None:
    if not (name := volume_holding(location, source.get("volumeMounts", []))):
        return
    pod, own_name = _pod(stated), f"from-{name}"[:63].rstrip("-")
    if not _trainer(pod):
        pod.setdefault("containers", []).append({"name": CONTAINER})
    if volume_holding(location, mounts := _trainer(pod).setdefault("volumeMounts", [])):
        return
    volume = next(each for each in source["volumes"] if each["name"] == name) | {"name": own_name}
    pod["volumes"] = [*(each for each in pod.get("volumes", ()) if each["name"] != own_name), volume]
    mounts += (each | {"name": own_name} for each in source["volumeMounts"] if each["name"] == name)
