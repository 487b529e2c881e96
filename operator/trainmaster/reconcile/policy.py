"""What the cluster's owners let a job name."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec


@dataclass(frozen=True)
class Policy:
    """Lists of patterns, in which * stands for any text."""

    images: tuple[str, ...] = ("*",)
    service_accounts: tuple[str, ...] = ("*",)
    volume_kinds: tuple[str, ...] = ("*",)
    functions: tuple[str, ...] = ("*",)

    def check(self, spec: Spec) -> None:
        lists = {"images": self.images, "serviceAccounts": self.service_accounts, "volumeKinds": self.volume_kinds}
        lists["functions"] = self.functions
        for field, key, name in _named(spec):
            if not any(fnmatchcase(str(name), pattern) for pattern in lists[key]):
                raise Failure(
                    Reason.NOT_ALLOWED,
                    f"spec.{field}: {str(name)[:200]} is not allowed in this cluster, which allows: "
                    f"{', '.join(lists[key]) or 'none'}. Change it, or ask for it to be added to the chart's "
                    f"allow.{key} and then edit or recreate the job.",
                )


def _named(spec: Spec) -> Iterator[tuple[str, str, object]]:
    """What the operator adds by itself is always allowed."""
    pod: Json = spec.pod_template.spec
    if spec.image:
        yield "image", "images", spec.image
    if spec.grpo and spec.grpo.rollouts.image:
        yield "grpo.rollouts.image", "images", spec.grpo.rollouts.image
    for field, location in spec.functions.items():
        yield field, "functions", location
    for kind in ("containers", "initContainers", "ephemeralContainers"):
        for container in pod.get(kind, ()):
            if "image" in container:
                yield f"podTemplate.spec.{kind}", "images", container["image"]
    for key in ("serviceAccountName", "serviceAccount"):  # the second is an old spelling that still works
        if pod.get(key):
            yield f"podTemplate.spec.{key}", "serviceAccounts", pod[key]
    if spec.claims():
        yield "output.location, model or data", "volumeKinds", "persistentVolumeClaim"
    for volume in pod.get("volumes", ()):
        for kind in volume.keys() - {"name"}:
            yield "podTemplate.spec.volumes", "volumeKinds", kind
        if "image" in volume:
            yield "podTemplate.spec.volumes", "images", volume["image"].get("reference")
