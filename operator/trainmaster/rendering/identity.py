"""Who a job's pods run as, for other pods that must read what those wrote."""

from trainmaster.api.base import Json
from trainmaster.api.status import PodIdentity

_AZURE_IDENTITY = "azure.workload.identity/use"
_FIELDS = ("serviceAccountName", "imagePullSecrets", "securityContext")


def identity_labels(template: Json) -> dict[str, str]:
    return {
        key: value for key, value in template.get("metadata", {}).get("labels", {}).items() if key == _AZURE_IDENTITY
    }


def identity_of(template: Json) -> PodIdentity:
    pod = template["spec"]
    return PodIdentity(
        image=pod["containers"][0]["image"],
        spec={key: pod[key] for key in _FIELDS if key in pod},
        labels=identity_labels(template),
    )
