"""A pod's volumes, and which of them a pod away from the GPUs' nodes may have."""

from pathlib import PurePosixPath

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.api.spec import Spec

SCRATCH = "/scratch"
MODEL_CACHE = "/model-cache"
_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
_OF_ONE_NODE = {"hostPath", "awsElasticBlockStore", "azureDisk", "gcePersistentDisk", "cinder", "iscsi", "fc", "rbd"}


def mount_path(claim: str) -> str:
    return f"/volumes/{claim}"


def volumes_of(spec: Spec) -> tuple[list[Json], list[Json]]:
    volumes: list[Json] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}, {"name": "scratch", "emptyDir": {}}]
    mounts: list[Json] = [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "scratch", "mountPath": SCRATCH}]
    output = Location.parse(spec.output.location)
    for index, claim in enumerate(spec.claims()):
        read_only = (output.scheme, output.root) != ("pvc", claim)
        volumes.append({"name": f"claim-{index}", "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}})
        mounts.append({"name": f"claim-{index}", "mountPath": mount_path(claim), "readOnly": read_only})
    return volumes, mounts


def model_cache(claim: str, namespace: str, read_only: bool) -> tuple[Json, Json]:
    """Each namespace has its own folder, even if their claims lead to one file system."""
    # The volume itself is writable, so that the kubelet can make that folder.
    volume = {"name": "model-cache", "persistentVolumeClaim": {"claimName": claim}}
    return volume, {"name": "model-cache", "mountPath": MODEL_CACHE, "subPath": namespace, "readOnly": read_only}


def claims_in(pod: Json) -> list[str]:
    return [
        str(each["persistentVolumeClaim"]["claimName"])
        for each in pod.get("volumes", ())
        if "persistentVolumeClaim" in each
    ]


def tied_to_a_node(pod: Json, modes: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """By name, each with how to call it. A pod elsewhere would bind it to the wrong zone, or see other files."""
    found = {}
    for volume in pod["volumes"]:
        if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
            if not _SHARED_MODES & set(modes.get(claim, ())):
                found[volume["name"]] = f"claim {claim}"
        elif _OF_ONE_NODE & volume.keys():
            found[volume["name"]] = f"volume {volume['name']}"
    return found


def volume_holding(location: Location, mounts: list[Json]) -> str | None:
    if location.scheme not in ("", "pvc"):
        return None
    path = PurePosixPath(mount_path(location.root) if location.scheme else location.path)
    names = {PurePosixPath(mount["mountPath"]): mount["name"] for mount in mounts}
    return next((names[folder] for folder in (path, *path.parents) if folder in names), None)
