"""What a job's namespace and its admin add to the job, or ask of its pods."""

from dataclasses import dataclass, field

from trainmaster.api.placement import Launcher
from trainmaster.api.site import ClusterDefaults


@dataclass(frozen=True)
class Bounds:
    """On a container's CPU in cores, or its memory or disk in bytes, from LimitRanges and ResourceQuotas."""

    least: float | None = None
    most: float | None = None
    default_limit: float | None = None
    ratio: float | None = None  # the most that a limit may be, over its request
    needs_limit: bool = False


@dataclass(frozen=True)
class Queue:
    """What the ClusterQueue behind a job's LocalQueue offers."""

    resources: frozenset[str] = frozenset()  # Kueue admits no pod that requests another
    # The node labels of the flavors that give out CPU: those for GPU nodes, and the others.
    gpu_flavors: tuple[dict[str, str], ...] = ()
    cpu_flavors: tuple[dict[str, str], ...] = ()
    topology_flavors: tuple[dict[str, str], ...] = ()  # those of either that have a topology
    launcher: Launcher = "job"  # a kind of child that Kueue manages here


@dataclass(frozen=True)
class Namespace:
    site: ClusterDefaults = field(default_factory=ClusterDefaults)
    bounds: dict[str, Bounds] = field(default_factory=dict)  # by resource
    assigns_uids: bool = False  # OpenShift does, and refuses a pod that names its own
    has_kueue: bool = True  # without it, a queue's label means nothing
    queue: Queue = field(default_factory=Queue)  # the job's; empty if it is in none, or that cannot be read
    default_queue: str | None = None  # the LocalQueue into which Kueue puts what names none
    access_modes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of the claims that the pods name
    model_cache: str | None = None  # the admin's claim for it, if this namespace has one that all nodes can mount
    # GPUs of each DRA claim, by its kind and name; None for one that is missing. Empty without a cluster.
    claimed_gpus: dict[tuple[str, str], int | None] = field(default_factory=dict)
    open_ended_claims: frozenset[tuple[str, str]] = frozenset()  # those that ask for no exact number of one class
