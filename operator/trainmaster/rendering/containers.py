"""What the pods that train, serve and read logs have in common."""

from collections.abc import Iterable

from trainmaster.api.base import Json
from trainmaster.rendering.names import CONTAINER

USER_ID = 1000
# A service mesh's proxy would sit between the ranks, and keep the pod alive after them.
NO_PROXY_LABELS = {"sidecar.istio.io/inject": "false", "kuma.io/sidecar-injection": "disabled"}
NO_PROXY_ANNOTATIONS = {"linkerd.io/inject": "disabled", "consul.hashicorp.com/connect-inject": "false"}


def restricted() -> Json:
    """A container's securityContext at Pod Security's restricted level."""
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def trainer_in(pod: Json) -> Json:
    """Of a podTemplate's spec, which may say nothing of that container."""
    return next((each for each in pod.get("containers", ()) if each["name"] == CONTAINER), {})


def as_env(variables: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def literal(arguments: Iterable[str]) -> list[str]:
    """The kubelet expands $(NAME) in them."""
    return [each.replace("$", "$$") for each in arguments]
