"""The trainer's CPU and memory: what the plan needs, within what the namespace allows."""

import math

from trainmaster.api.base import Json
from trainmaster.api.placement import Resources
from trainmaster.api.report import Plan
from trainmaster.api.units import amount
from trainmaster.planning.needs import GPU_PROCESS_BYTES
from trainmaster.rendering.namespace import Bounds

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


def fill_in(stated: Json, resources: Resources, plan: Plan, bounds: dict[str, Bounds]) -> None:
    """Changes nothing that the user has stated. A limit of theirs stands for its request."""
    requests, limits = stated["requests"], stated["limits"]
    for name, need in _needs(resources, plan).items():
        bound = bounds.get(name, Bounds())
        if name in limits:
            continue
        if name in requests:
            wanted = amount(requests[name])
        else:
            need = max(need, bound.least or 0)
            # Less CPU is only slower. A pod with less memory than it is known to need is better refused.
            if bound.most and (name == "cpu" or not plan.host_memory):
                need = min(need, bound.most)
            requests[name] = _quantity(name, need)
            wanted = _ROOM * max(need, 1) if name == "cpu" or plan.host_memory else _ROOM_IF_UNKNOWN * need
        if bound.needs_limit or bound.most or bound.default_limit or bound.ratio:
            limits[name] = _quantity(name, _limit(amount(requests[name]), wanted, bound))


def _needs(resources: Resources, plan: Plan) -> dict[str, float]:
    ranks = resources.ranks_per_node
    if plan.host_memory:
        return {"cpu": ranks, "memory": math.ceil(amount(plan.host_memory) / 2**20) * 2**20}
    return {"cpu": ranks, "memory": ranks * GPU_PROCESS_BYTES} if resources.gpu else {"cpu": 0.25, "memory": 2**30}


def _limit(request: float, wanted: float, bound: Bounds) -> float:
    wanted = max(wanted, bound.default_limit or 0)
    return max(request, min(wanted, bound.most or math.inf, request * (bound.ratio or math.inf)))


def _quantity(name: str, size: float) -> int | str:
    if name == "memory":
        return f"{size / 2**20:.0f}Mi" if size % 2**20 == 0 else int(size)
    return int(size) if size == int(size) else f"{round(size * 1000)}m"
