"""Finds out which kinds of child Kueue manages in a namespace.

Kueue publishes no list of them. But its webhook suspends a new child of such a kind, also in a dry run.
"""

from trainmaster import kube as api
from trainmaster.api.placement import Launcher
from trainmaster.api.site import QUEUE_LABEL
from trainmaster.controller.recent import Recent
from trainmaster.rendering.launchers import BUILT_IN, LAUNCHERS
from trainmaster.rendering.launchers.base import PodSet
from trainmaster.rendering.names import CONTAINER, RENDEZVOUS_PORT

_NAME = "trainmaster-probe"


def is_served(recent: Recent, name: Launcher) -> bool:
    launcher = LAUNCHERS[name]
    return launcher is BUILT_IN or recent(recent.kube.serves, api.resource_of(launcher.api_version, launcher.kind))


def managed_launcher(recent: Recent, namespace: str, queue: str) -> Launcher:
    """If Kueue manages none, the job waits as the kind that it most likely should, and says so."""
    usable = (name for name in LAUNCHERS if is_served(recent, name) and not is_ignored(recent, namespace, queue, name))
    return next(usable, BUILT_IN.name)


def is_ignored(recent: Recent, namespace: str, queue: str, name: Launcher) -> bool:
    return recent(_stays_unsuspended, recent.kube, namespace, queue, name)


def _stays_unsuspended(kube: api.Kube, namespace: str, queue: str, name: Launcher) -> bool:
    container = {"name": CONTAINER, "image": _NAME, "ports": [{"containerPort": RENDEZVOUS_PORT}]}
    pods, launcher = PodSet({"spec": {"containers": [container], "restartPolicy": "Never"}}, 1), LAUNCHERS[name]
    probe = launcher.render({"name": _NAME, "namespace": namespace, "labels": {QUEUE_LABEL: queue}}, pods)
    try:
        answer = kube.create(api.resource_of(launcher.api_version, launcher.kind), probe, dry_run=True)
    except (api.ApiError, *api.NETWORK_ERRORS):  # a quota, a policy or a dead webhook says nothing about Kueue
        return False
    return answer is not None and not launcher.read(answer).suspended
