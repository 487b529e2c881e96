"""RDMA pins the memory that it sends from, and container runtimes let a process pin only 8 MiB."""

import re
import resource

from trainmaster.api.placement import Resources
from trainmaster.api.units import format_bytes

ENOUGH_BYTES = 1 << 30
ADVICE = "Set LimitMEMLOCK=infinity in the container runtime's service, or NCCL fails or falls back to TCP."
_RDMA_RESOURCE = re.compile(r"rdma|roce|infiniband|mlnx|hostdev|/efa|/ib\b", re.IGNORECASE)


def raise_limit() -> int | None:
    """As far as a process may by itself. Returns the limit, or None if there is none."""
    limit, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit != most:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    return None if most == resource.RLIM_INFINITY else most


def shortage(resources: Resources, limit: int | None) -> str | None:
    asked = next((name for name in resources.extra if _RDMA_RESOURCE.search(name)), None)
    if asked is None or limit is None or limit >= ENOUGH_BYTES:
        return None
    return f"The job asks for {asked[:100]}, but its pods may lock only {format_bytes(limit)} of memory. {ADVICE}"
