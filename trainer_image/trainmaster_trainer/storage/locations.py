"""Turns a location of the spec into a path on its storage."""

from pathlib import Path

from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage.azure_blobs import AzurePath
from trainmaster_trainer.storage.gcs import GcsPath
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.storage.s3 import S3Path

_BUCKETS = {kind.SCHEME: kind for kind in (S3Path, GcsPath, AzurePath)}


def locate(location: str, volumes: dict[str, str]) -> StoragePath:
    parsed = Location.parse(location)
    if parsed.is_in_bucket:
        return _BUCKETS[parsed.scheme](f"{parsed.root}/{parsed.path}".rstrip("/"), location.rstrip("/")).reachable()
    if parsed.scheme == "pvc" and parsed.root not in volumes:
        raise Failure(Reason.INVALID_SPEC, f"{location} is on a claim. Say where with --volume {parsed.root}=DIR.")
    path = Path(volumes[parsed.root], parsed.path) if parsed.scheme == "pvc" else Path(parsed.path).expanduser()
    return StoragePath(str(path.absolute()), location.rstrip("/") or "/")
