"""How many cores a process may keep busy. In a container it sees all of the node's, whatever it was given."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from trainmaster.api.report import CORES_VARIABLE


def granted_cores(root: Path = Path("/")) -> int | None:
    """The least of its cgroups' quotas and of what the operator has requested for it. None if nothing bounds it."""
    bounds = list(_quotas(root))
    if (requested := os.environ.get(CORES_VARIABLE, "")).isdecimal():
        bounds.append(int(requested))
    return max(1, math.ceil(min(bounds))) if bounds else None


def _quotas(root: Path) -> Iterator[float]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 names its controllers, and has a mount for each.
        mount, files = ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else ("", ("cpu.max",))
        # A parent's quota holds too, and a container may have its own cgroup mounted as the root.
        own = PurePosixPath(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
