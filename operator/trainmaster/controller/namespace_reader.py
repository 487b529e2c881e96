"""Reads what a namespace asks of a job's pods."""

import contextlib
from dataclasses import replace
from urllib.parse import quote

from kubernetes.utils import parse_quantity

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.site import ClusterDefaults
from trainmaster.api.spec import Spec
from trainmaster.controller.kueue_reader import read_queue
from trainmaster.controller.queue_probe import managed_launcher
from trainmaster.controller.recent import Recent
from trainmaster.rendering.devices import device_claims, stated_template
from trainmaster.rendering.namespace import Bounds, Namespace, Queue
from trainmaster.rendering.requests import DISK
from trainmaster.rendering.volumes import claims_in

_UID_RANGE = "openshift.io/sa.scc.uid-range"
_DEFAULT_QUEUE = "default"
_MOST_CLAIMS = 256  # each costs a request


def read_namespace(
    recent: Recent, name: str, site: ClusterDefaults, specs: list[Spec], queue_name: str | None
) -> Namespace:
    ranges, quotas = (recent(recent.kube.find, resource, name) for resource in (api.LIMIT_RANGES, api.QUOTAS))
    metadata = (recent.get(api.NAMESPACES, None, name) or {}).get("metadata", {})
    claims, volumes = [], [site.model_cache] if site.model_cache else []
    has_kueue, default_queue, queue = True, None, Queue()
    with contextlib.suppress(api.ApiError):  # a broken Kueue must not hold up jobs that do not use it
        local_queues = recent.served("kueue.x-k8s.io", "LocalQueue")
        has_kueue = local_queues is not None
        default_queue = _DEFAULT_QUEUE if recent.get(local_queues, name, _DEFAULT_QUEUE) else None
        if chosen := queue_name or default_queue:
            queue = read_queue(recent, name, chosen)
            queue = replace(queue, launcher=managed_launcher(recent, name, chosen)) if has_kueue else queue
    for spec in specs:
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # admission names a misshapen podTemplate
            volumes += spec.claims()
            claims += device_claims(spec, site)
            volumes += claims_in(stated_template(spec, site).get("spec", {}))
    bodies = {claim: recent.get(api.CLAIMS, name, quote(claim[:253], safe="")) for claim in volumes[:_MOST_CLAIMS]}
    modes = {
        claim: tuple(body["spec"].get("accessModes", ())) for claim, body in bodies.items() if body and "spec" in body
    }
    found = {
        (kind, claim): recent.get(recent.served("resource.k8s.io", kind), name, quote(claim[:253], safe=""))
        for kind, claim in claims[:_MOST_CLAIMS]
    }
    return Namespace(
        site,
        bounds={resource: bounds_on(resource, ranges, quotas) for resource in ("cpu", "memory", DISK)},
        assigns_uids=_UID_RANGE in metadata.get("annotations", {}),
        has_kueue=has_kueue,
        queue=queue,
        default_queue=default_queue,
        access_modes=modes,
        model_cache=site.model_cache if "ReadWriteMany" in modes.get(site.model_cache or "", ()) else None,
        claimed_gpus={claim: gpus_of_claim(body) if body and "spec" in body else None for claim, body in found.items()},
        open_ended_claims=frozenset(
            claim for claim, body in found.items() if body and "spec" in body and is_open_ended(body)
        ),
    )


def bounds_on(resource: str, ranges: list[Json], quotas: list[Json]) -> Bounds:
    limits = [
        limit for each in ranges for limit in each["spec"].get("limits") or () if limit["type"] in ("Container", "Pod")
    ]

    def stated(key: str) -> list[float]:
        return [float(parse_quantity(limit[key][resource])) for limit in limits if resource in limit.get(key, {})]

    return Bounds(
        least=max(stated("min"), default=None),
        most=min(stated("max"), default=None),
        default_limit=max(stated("default"), default=None),
        ratio=min(stated("maxLimitRequestRatio"), default=None),
        needs_limit=any(f"limits.{resource}" in quota["spec"].get("hard", {}) for quota in quotas),
    )


def _requests(claim: Json) -> list[Json]:
    return claim["spec"].get("spec", claim["spec"]).get("devices", {}).get("requests", [])


def is_open_ended(claim: Json) -> bool:
    wishes = [request.get("exactly", request) for request in _requests(claim)]
    return any(
        wish.get("firstAvailable") or wish.get("adminAccess") or wish.get("allocationMode") == "All" for wish in wishes
    )


def gpus_of_claim(body: Json) -> int:
    """Of a ResourceClaim or its template. A device is a GPU if its class's name says so, as gpu.nvidia.com does."""
    wishes = [request.get("exactly") or (request.get("firstAvailable") or [request])[0] for request in _requests(body)]
    gpus = [wish for wish in wishes if any(word in wish.get("deviceClassName", "") for word in ("gpu", "mig"))]
    return sum(wish.get("count", 1) for wish in gpus)
