"""Reads from a pod's events why the kubelet cannot start it. Its status says only ContainerCreating."""

from datetime import datetime

from trainmaster.api.base import Json
from trainmaster.reconcile.model import Obstacle

_OF_THE_POD = {"FailedMount", "FailedMapVolume", "FailedCreatePodSandBox", "NetworkNotReady"}
_OF_A_CONTAINER = {"Failed", "BackOff", "InspectFailed", "ErrImageNeverPull"}
_PROGRESS = {"Pulling", "Pulled", "Created", "Started"}
_ATTACHING = {"FailedAttachVolume", "SuccessfulAttachVolume"}
_LONGEST_WORDS = 1000


def obstacle_in(events: list[Json], shown: Obstacle | None) -> Obstacle | None:
    """`shown` is what the pod's status says. The result has `failing_since` if the kubelet is failing right now."""
    events = sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))

    def among(reasons: set[str]) -> list[Json]:
        return [event for event in events if event.get("reason") in reasons]

    if shown:
        # The status keeps the last error throughout the next pull, which may be long and succeed.
        errors, tries = among(_OF_A_CONTAINER), among(_OF_A_CONTAINER | {"Pulling"})
        is_failing = errors and tries[-1]["reason"] != "Pulling"
        return Obstacle(shown.reason, shown.message, _first_time(errors)) if is_failing else shown
    attaching = among(_ATTACHING | _PROGRESS)
    if attaching and attaching[-1]["reason"] == "FailedAttachVolume":
        return _obstacle(attaching[-1], None)  # Kubernetes waits six minutes to take a volume from a lost node
    if (steps := among(_OF_THE_POD | _PROGRESS)) and steps[-1]["reason"] in _OF_THE_POD:
        return _obstacle(steps[-1], _first_time(among({steps[-1]["reason"]})))
    return None


def _obstacle(event: Json, since: datetime | None) -> Obstacle:
    return Obstacle("ContainerNotCreated", f"{event['reason']}: {event.get('message', '')[:_LONGEST_WORDS]}", since)


def _first_time(events: list[Json]) -> datetime:
    return min(datetime.fromisoformat(event["metadata"]["creationTimestamp"]) for event in events)
