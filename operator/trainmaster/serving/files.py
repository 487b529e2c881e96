"""How a server's pod gets at a model: from a mounted volume, from the hub, or by a copy out of a bucket."""

from dataclasses import dataclass, field

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster.rendering.containers import trainer_in
from trainmaster.rendering.volumes import SCRATCH, mount_path, volume_holding

# The kinds that Pod Security's restricted level allows, and in which a result outlives its job.
_LASTING = {"persistentVolumeClaim", "csi"}
_FOR_KEYS = {"secret", "configMap", "projected"}


@dataclass
class Files:
    stated_pod: Json  # the job's podTemplate, with the admin's
    volumes: dict[str, Json] = field(default_factory=dict)
    mounts: list[Json] = field(default_factory=list)
    downloads: list[str] = field(default_factory=list)  # a location and its folder, in turns
    uses_hub: bool = False

    def path_of(self, location: str, role: str, spec_field: str) -> str:
        """What vLLM is to call it. Adds what that takes."""
        parsed = Location.parse(location)
        if parsed.scheme == "hf":
            self.uses_hub = True
            return parsed.root
        if parsed.scheme == "pvc":
            self._mount_claim(parsed.root)
            return f"{mount_path(parsed.root)}/{parsed.path}".rstrip("/")
        if parsed.scheme:
            self.downloads += [location, folder := f"{SCRATCH}/{role}"]
            return folder
        self._mount_stated(parsed, spec_field)
        return parsed.path

    @property
    def _stated_mounts(self) -> list[Json]:
        return trainer_in(self.stated_pod).get("volumeMounts", [])

    def mounted_keys(self) -> list[Json]:
        """The job's mounts that may hold a bucket's key or certificate. Adds their volumes."""
        volumes = {each["name"]: each for each in self.stated_pod.get("volumes", ()) if _FOR_KEYS & each.keys()}
        mounts = [each for each in self._stated_mounts if each["name"] in volumes]
        self.volumes |= {each["name"]: volumes[each["name"]] for each in mounts}
        return mounts

    def _mount_claim(self, claim: str) -> None:
        if not any(mount["mountPath"] == mount_path(claim) for mount in self.mounts):
            name = f"claim-{len(self.volumes)}"
            self.volumes[name] = {"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
            self.mounts.append({"name": name, "mountPath": mount_path(claim), "readOnly": True})

    def _mount_stated(self, location: Location, spec_field: str) -> None:
        name = volume_holding(location, mounts := self._stated_mounts)
        volume: Json = next((each for each in self.stated_pod.get("volumes", ()) if each["name"] == name), {})
        if not _LASTING & volume.keys():
            where = f"on volume {name}, which a restricted pod cannot share" if name else "on no volume of a cluster"
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.{spec_field}: {location.path} is {where}. Name a claim or a bucket that holds it, as with "
                f"--set {spec_field}=pvc://CLAIM/PATH.",
            )
        if volume["name"] not in self.volumes:
            self.volumes[volume["name"]] = volume
            self.mounts += (mount | {"readOnly": True} for mount in mounts if mount["name"] == name)
