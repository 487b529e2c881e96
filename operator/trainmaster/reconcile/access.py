"""The volumes and credentials that follow a job's result to the jobs that use it."""

import contextlib
from collections.abc import Collection

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.api.spec import Spec
from trainmaster.rendering.containers import trainer_in
from trainmaster.rendering.identity import identity_labels
from trainmaster.rendering.names import CONTAINER
from trainmaster.rendering.volumes import volume_holding

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "hf": "HF_"}
# Other values that are written out in `env` may be secrets, and what follows is kept in status.
_NO_SECRETS = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "HF_ENDPOINT"),
    *("GOOGLE_CLOUD_PROJECT", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_CLIENT_ID", "AZURE_TENANT_ID"),
)
_KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
_MISSHAPEN = (LookupError, TypeError, AttributeError, StopIteration)  # admission names such a podTemplate


def _key_files(variables: list[Json]) -> list[Location]:
    """Where Google's key is mounted. A value that is no path may be the key itself."""
    paths = (each.get("value") or "" for each in variables if each["name"] == _KEY_FILE)
    return [Location("", "", path) for path in paths if path.startswith("/")]


def access_of(spec: Spec) -> Json:
    pod, of_storage = spec.pod_template.spec, tuple(_PREFIXES.values())
    found: Json = {
        "envFrom": [each.stated() for each in spec.env_from],
        "env": [
            each.stated()
            for each in spec.env
            if each.name in _NO_SECRETS
            or (each.value_from and each.name.startswith(of_storage))
            or _key_files([each.stated()])
        ],
        "serviceAccountName": pod.get("serviceAccountName"),
        "labels": identity_labels(spec.pod_template.stated()),
    }
    with contextlib.suppress(*_MISSHAPEN):
        mounts = trainer_in(pod).get("volumeMounts", [])
        places = (Location.parse(spec.output.location), *spec.inputs(), *_key_files(found["env"]))
        used = {volume_holding(each, mounts) for each in places}
        found["volumeMounts"] = [each for each in mounts if each["name"] in used]
        found["volumes"] = [each for each in pod.get("volumes", ()) if each["name"] in used]
    return {key: value for key, value in found.items() if value}


def take_over_access(stated: Json, source: Json, inputs: Collection[Location]) -> None:
    """Only what the `inputs` that came from the source need. The job's own settings win."""
    schemes, variables = {each.scheme for each in inputs}, []
    if prefixes := tuple(prefix for scheme, prefix in _PREFIXES.items() if scheme in schemes):
        own = {each["name"] for each in stated.get("env", ())}
        variables = [
            each for each in source.get("env", ()) if each["name"].startswith(prefixes) and each["name"] not in own
        ]
        groups = [each for each in source.get("envFrom", ()) if each not in stated.get("envFrom", ())]
        for key, more in (("env", variables), ("envFrom", groups)):
            stated |= {key: [*more, *stated.get(key, ())]} if more else {}
    with contextlib.suppress(*_MISSHAPEN):
        # A service account may stand for a role in the cloud.
        if any(each.is_in_bucket for each in inputs) and "serviceAccountName" in source:
            _pod(stated).setdefault("serviceAccountName", source["serviceAccountName"])
        if "az" in schemes and "labels" in source:
            metadata = stated.setdefault("podTemplate", {}).setdefault("metadata", {})
            metadata["labels"] = source["labels"] | metadata.get("labels", {})
        for location in sorted([*inputs, *_key_files(variables)], key=str):
            _take_over_volume(stated, source, location)


def _pod(stated: Json) -> Json:
    return stated.setdefault("podTemplate", {}).setdefault("spec", {})


def _take_over_volume(stated: Json, source: Json, location: Location) -> None:
    if not (name := volume_holding(location, source.get("volumeMounts", []))):
        return
    pod, own_name = _pod(stated), f"from-{name}"[:63].rstrip("-")
    if not trainer_in(pod):
        pod.setdefault("containers", []).append({"name": CONTAINER})
    if volume_holding(location, mounts := trainer_in(pod).setdefault("volumeMounts", [])):
        return
    volume = next(each for each in source["volumes"] if each["name"] == name) | {"name": own_name}
    pod["volumes"] = [*(each for each in pod.get("volumes", ()) if each["name"] != own_name), volume]
    mounts += (each | {"name": own_name} for each in source["volumeMounts"] if each["name"] == name)
