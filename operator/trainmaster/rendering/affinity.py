"""Which nodes a pod must have, and which it prefers."""

from collections.abc import Iterable
from typing import get_args

from trainmaster.api.base import Json
from trainmaster.api.placement import GpuType
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.site import GpuLabel
from trainmaster.planning.gpus import CARDS, KARPENTER_NAMES
from trainmaster.rendering.devices import Devices
from trainmaster.rendering.names import UID_LABEL

_PRODUCT = "nvidia.com/gpu.product"
_GKE = "cloud.google.com/gke-accelerator"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def spread(uid: str) -> Json:
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {UID_LABEL: uid}}}
    return {
        "podAntiAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]
        }
    }


def avoid(nodes: list[str]) -> Json:
    """A preference, since a faulty node is better than none. A field selector takes one value."""
    others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    wish = {"weight": 100, "preference": {"matchFields": others}}
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}


def prefer_no_gpus() -> Json:
    absent = [{"key": key, "operator": "DoesNotExist"} for key in get_args(GpuLabel)]
    wish = {"weight": 100, "preference": {"matchExpressions": absent}}
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}


def required_terms(pod: Json) -> list[Json]:
    """Alternatives, of which a node must meet one."""
    return pod.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]


def require(pod: Json, choices: list[list[Json]]) -> None:
    """One of these lists of expressions must hold, besides one of the terms that the pod has."""
    terms = [
        term | {"matchExpressions": [*term.get("matchExpressions", []), *choice]}
        for term in required_terms(pod)
        for choice in choices
    ]
    pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})[_REQUIRED] = {"nodeSelectorTerms": terms}


def require_card(pod: Json, devices: Devices, label: GpuLabel | None, queued: bool) -> None:
    gpu = devices.spec.resources.gpu
    if devices.card and devices.card.node_labels:
        choices = [[_among(key, [value]) for key, value in devices.card.node_labels.items()]]
    elif gpu and gpu.type and devices.resource:  # a claim chooses its card itself
        choices = [_by_label(gpu.type, label)] if label else _by_either_label(gpu.type, queued)
    else:
        return
    require(pod, choices)


def _among(key: str, values: Iterable[str]) -> Json:
    return {"key": key, "operator": "In", "values": list(values)}


def _by_label(kind: GpuType, label: GpuLabel) -> list[Json]:
    name, size = KARPENTER_NAMES.get(kind, (None, None))
    values = {_PRODUCT: CARDS[kind].products, _GKE: CARDS[kind].gke_names}.get(label, (name,) if name else ())
    if not values:
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.resources.gpu.type: this cluster names its cards by {label}, which has no name for {kind}. "
            "Choose another type, or ask for this one to be added to the chart's jobs.cards.",
        )
    sized = [_among("karpenter.k8s.aws/instance-gpu-memory", [size])] if size and label not in (_PRODUCT, _GKE) else []
    return [_among(label, values), *sized]


def _by_either_label(kind: GpuType, queued: bool) -> list[list[Json]]:
    product, gke = _among(_PRODUCT, CARDS[kind].products), _among(_GKE, CARDS[kind].gke_names)
    if not gke["values"]:
        return [[product]]
    if not queued:
        return [[product], [gke]]
    # Kueue drops the keys that a flavor lacks, and an emptied term matches any flavor. So each term has both keys.
    no_product, no_gke = ({"key": key, "operator": "DoesNotExist"} for key in (_PRODUCT, _GKE))
    return [[product, no_gke], [gke, no_product], [product, gke]]
