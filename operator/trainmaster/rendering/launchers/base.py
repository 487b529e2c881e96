"""What the operator needs of a kind of child."""

from dataclasses import dataclass
from typing import Protocol

from trainmaster.api.base import Json
from trainmaster.api.placement import Launcher as LauncherName
from trainmaster.api.spec import Spec
from trainmaster.rendering.merge import merge
from trainmaster.rendering.names import CONTAINER, RENDEZVOUS_PORT


@dataclass(frozen=True)
class PodSet:
    """The pods that a child is to run."""

    template: Json
    count: int
    gpus_per_pod: int = 0
    suspended: bool = False  # until a queue admits them
    fewest: int | None = None  # that a queue may admit, if it need not be all


@dataclass(frozen=True)
class ChildState:
    suspended: bool
    end: Json  # the condition that says that it has finished, or empty
    disrupted: bool = False  # it failed because the cluster took a pod away
    pods: int | None = None  # that it is to have, for a kind of which a queue may admit a part


class Launcher(Protocol):
    """A child runs its pods once, and retries nothing. The operator never patches it; only a queue suspends it."""

    name: LauncherName
    api_version: str
    kind: str
    kueue_framework: str  # its entry in Kueue's integrations.frameworks
    longest_name: int  # that leaves room for its pods' names
    refusal_reasons: tuple[str, ...]  # of the events that say why it has too few pods
    controller: str | None = None  # what must be installed for it
    needs_service: bool = False  # false if its controller gives the pods their names in DNS
    admits_in_part: bool = False  # whether Kueue can start it with fewer pods
    makes_a_job: bool = False  # which makes the pods

    def render(self, metadata: Json, pods: PodSet) -> Json: ...

    def read(self, child: Json) -> ChildState: ...

    def pod_index(self, metadata: Json) -> str | None:
        """None for a pod of another kind."""

    def pod_owner(self, child_name: str) -> str:
        """The name of the object that makes its pods."""
        return child_name

    def job_within(self, child: Json) -> Json | None:
        """The Job that its controller will make, which the API server does not check along with the child."""
        return None

    def check_queued(self, spec: Spec) -> None:
        """Raises a Failure if the spec asks for what this kind cannot do in a queue."""
        return


def with_rendezvous(template: Json, first_pod: str, index_field: str) -> Json:
    variables = [
        {"name": "MASTER_ADDR", "value": first_pod},
        {"name": "MASTER_PORT", "value": str(RENDEZVOUS_PORT)},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": index_field}}},
    ]
    return merge(template, {"spec": {"containers": [{"name": CONTAINER, "env": variables}]}})


def suspension(pods: PodSet) -> Json:
    return {"suspend": True} if pods.suspended else {}


def true_condition(child: Json, *types: str) -> Json:
    conditions = child.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] in types and each["status"] == "True"), {})
