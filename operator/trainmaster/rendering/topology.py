"""Kueue's topology annotations, which it reads from the pod template. It ranks the pods by their index itself."""

import json
from contextlib import suppress

from trainmaster.api.job import TrainingJob
from trainmaster.api.site import ClusterDefaults
from trainmaster.rendering.kueue import TOPOLOGY_PREFIX, topology_annotations

_MODES = tuple(f"{TOPOLOGY_PREFIX}{mode}-topology" for mode in ("required", "preferred", "unconstrained"))
_SLICE = f"{TOPOLOGY_PREFIX}slice-"
# A flavor with a topology takes only pods that ask for one, unless all flavors of its queue have one.
ANY_TOPOLOGY = {_MODES[-1]: "true"}


def stated_topology(job: TrainingJob, site: ClusterDefaults) -> dict[str, str]:
    """The admin's, then the job's own, then its podTemplate's. Kueue takes one mode, so a later one replaces it."""
    found: dict[str, str] = {}
    for stated in (
        site.pod_template.metadata.annotations,
        topology_annotations(job.metadata),
        job.spec.pod_template.metadata.annotations,
    ):
        if stated.keys() & _MODES:
            found = {key: value for key, value in found.items() if key not in _MODES}
        found |= {key: value for key, value in stated.items() if key.startswith(TOPOLOGY_PREFIX)}
    return found


def with_topology(annotations: dict[str, str], topology: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in annotations.items() if not key.startswith(TOPOLOGY_PREFIX)} | topology


def asks_for_topology(annotations: dict[str, str]) -> bool:
    return any(key in _MODES or key.startswith(_SLICE) for key in annotations)


def without_slices(annotations: dict[str, str]) -> dict[str, str]:
    """For pods that may be fewer than a slice, which Kueue would refuse. They still get the same flavors."""
    rest = {key: value for key, value in annotations.items() if not key.startswith(_SLICE)}
    return rest | ANY_TOPOLOGY if asks_for_topology(annotations) and not asks_for_topology(rest) else rest


def slice_size(topology: dict[str, str]) -> int:
    """Kueue places pods in multiples of this. It names a misshapen value itself, when it refuses the child."""
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        layers = topology.get(f"{_SLICE}required-topology-constraints")
        return max(1, int(json.loads(layers)[0]["size"] if layers else topology[f"{_SLICE}size"]))
    return 1
