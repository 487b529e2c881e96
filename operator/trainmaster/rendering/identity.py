"""Who a job's pods run as, for other pods that must read what those wrote."""

from trainmaster.api.base import Json
from trainmaster.api.status import PodIdentity

_AZURE_IDENTITY = "azure.workload.identity/use"  # without this label, Azure's webhook leaves a pod alone
_FIELDS = ("serviceAccountName", "imagePullSecrets", "securityContext")
_MOST_CHARACTERS = 4000  # since status must stay small


def identity_labels(template: Json) -> dict[str, str]:
    return {
        key: value for key, value in template.get("metadata", {}).get("labels", {}).items() if key == _AZURE_IDENTITY
    }


def identity_of(template: Json) -> PodIdentity | None:
    """None if podTemplate has put anything else there, which the API server will refuse."""
    pod = template["spec"]
    image, fields = pod["containers"][0].get("image"), {key: pod[key] for key in _FIELDS if key in pod}
    if not isinstance(image, str) or len(str([image, fields])) > _MOST_CHARACTERS:
        return None
    return PodIdentity(image=image, spec=fields, labels=identity_labels(template))
