"""The trainer's CPU, memory and disk: what the plan needs, within what the namespace allows."""

import math

from trainmaster.api.base import Json
from trainmaster.api.placement import PreparationPod, Resources
from trainmaster.api.report import Plan
from trainmaster.api.units import amount
from trainmaster.planning.needs import GPU_PROCESS_BYTES
from trainmaster.rendering.namespace import Bounds

DISK = "ephemeral-storage"
_SMALL_CPU, _SMALL_MEMORY = 0.25, 2**30  # of a pod without GPUs whose needs are not known
# A limit that is reached throttles or kills, so one that is forced on a pod leaves room over its request.
_ROOM = 1.5
_ROOM_IF_UNKNOWN = 8


def stated_resources(resources: Resources, gpu_resource: str | None) -> Json:
    limits: Json = dict(resources.extra)
    if gpu_resource:
        limits[gpu_resource] = resources.ranks_per_node
    if resources.memory is not None:
        limits["memory"] = resources.memory
    # No CPU limit: a throttled rank holds up all the others.
    return {"requests": limits | ({} if resources.cpu is None else {"cpu": resources.cpu}), "limits": limits}


def fill_in(stated: Json, resources: Resources, plan: Plan, disk: float, bounds: dict[str, Bounds]) -> None:
    """Changes nothing that the user has stated. A limit of theirs stands for its request."""
    ranks = resources.ranks_per_node
    cores = ranks if plan.host_memory or resources.gpu else _SMALL_CPU
    _ask(stated, "cpu", cores, bounds)
    if plan.host_memory:
        _ask(stated, "memory", math.ceil(amount(plan.host_memory) / 2**20) * 2**20, bounds)
    else:
        _ask(stated, "memory", ranks * GPU_PROCESS_BYTES if resources.gpu else _SMALL_MEMORY, bounds, is_guess=True)
    if disk:
        _ask(stated, DISK, math.ceil(disk / 2**30) * 2**30, bounds)


def for_a_server(stated: Json, cores: float, memory: int, bounds: dict[str, Bounds]) -> None:
    _ask(stated, "cpu", cores, bounds)
    _ask(stated, "memory", memory or _SMALL_MEMORY, bounds, is_guess=True)


def of_preparation(settings: PreparationPod, bounds: dict[str, Bounds]) -> Json:
    stated = stated_resources(Resources(cpu=settings.cpu, memory=settings.memory), None)
    _ask(stated, "cpu", _SMALL_CPU, bounds)
    _ask(stated, "memory", workers(stated) * _SMALL_MEMORY, bounds, is_guess=True)
    return stated


def workers(resources: Json) -> int:
    """One for each core that a container requests."""
    return max(1, math.ceil(amount(resources["requests"]["cpu"])))


def _ask(stated: Json, name: str, need: float, bounds: dict[str, Bounds], is_guess: bool = False) -> None:
    requests, limits, bound = stated["requests"], stated["limits"], bounds.get(name, Bounds())
    if name in limits:
        return
    if name in requests:
        wanted = amount(requests[name])
    else:
        need = max(need, bound.least or 0)
        # Less CPU is only slower. A pod with less memory or disk than it is known to need is better refused.
        if bound.most and (name == "cpu" or is_guess):
            need = min(need, bound.most)
        requests[name] = _quantity(name, need)
        wanted = _ROOM_IF_UNKNOWN * need if is_guess else _ROOM * max(need, 1)
    if bound.needs_limit or bound.most or bound.default_limit or bound.ratio:
        limits[name] = _quantity(name, _limit(amount(requests[name]), wanted, bound))


def _limit(request: float, wanted: float, bound: Bounds) -> float:
    wanted = max(wanted, bound.default_limit or 0)
    return max(request, min(wanted, bound.most or math.inf, request * (bound.ratio or math.inf)))


def _quantity(name: str, size: float) -> int | str:
    if name != "cpu":
        return f"{size / 2**20:.0f}Mi" if size % 2**20 == 0 else int(size)
    return int(size) if size == int(size) else f"{round(size * 1000)}m"
