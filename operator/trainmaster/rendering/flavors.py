"""Keeps a pod that needs no GPU off the flavors of a queue that would pin it to GPU nodes."""

import re

from trainmaster.api.base import Json
from trainmaster.rendering.affinity import require, required_terms
from trainmaster.rendering.namespace import Queue

_GPU_WORDS = re.compile(r"gpu|nvidia|accelerator", re.IGNORECASE)


def speaks_of_gpus(text: str) -> bool:
    """For the names of resources, labels and runtimes, which each cluster chooses for itself."""
    return bool(_GPU_WORDS.search(text))


def has_only_gpu_flavors(queue: Queue, pod: Json) -> bool:
    return bool(queue.gpu_flavors) and not _cpu_flavors_for(queue, pod)


def has_only_topology_flavors(queue: Queue, pod: Json) -> bool:
    """Among those without GPUs."""
    offered = _cpu_flavors_for(queue, pod)
    return bool(offered) and all(labels in queue.topology_flavors for labels in offered)


def avoid_gpu_flavors(queue: Queue, pod: Json) -> None:
    """Kueue takes the first flavor that the pod does not rule out, and adds its labels to the pod's selector.

    A flavor is ruled out only by a key that it has, so selecting the CPU nodes would not be enough.
    """
    cpu_flavors = _cpu_flavors_for(queue, pod)
    taken = {pair for labels in (*cpu_flavors, pod.get("nodeSelector", {})) for pair in labels.items()}
    cpu_keys = {key for labels in cpu_flavors for key in labels}
    excluded: dict[str, list[str]] = {}
    for labels in queue.gpu_flavors:
        # One label is enough. Another, such as a zone, may be on the CPU nodes too.
        if own := sorted(labels.items() - taken):
            key, value = max(own, key=lambda pair: (pair[0] in cpu_keys, speaks_of_gpus("=".join(pair))))
            excluded.setdefault(key, []).append(value)
    if excluded:
        require(pod, [[{"key": key, "operator": "NotIn", "values": values} for key, values in excluded.items()]])


def _cpu_flavors_for(queue: Queue, pod: Json) -> list[dict[str, str]]:
    def allows(labels: dict[str, str], rule: Json) -> bool:
        if rule["key"] not in labels or rule["operator"] not in ("In", "NotIn"):
            return True
        return (labels[rule["key"]] in rule["values"]) == (rule["operator"] == "In")

    return [
        labels
        for labels in queue.cpu_flavors
        if all(labels.get(key, value) == value for key, value in pod.get("nodeSelector", {}).items())
        and any(all(allows(labels, rule) for rule in term.get("matchExpressions", ())) for term in required_terms(pod))
    ]
