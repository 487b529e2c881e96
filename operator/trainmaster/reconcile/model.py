"""What the reconciler is given, and what it returns."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.placement import Launcher
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome, Report
from trainmaster.api.status import Attempt, Phase, Status
from trainmaster.reconcile.policy import Policy
from trainmaster.rendering.launchers import BUILT_IN
from trainmaster.rendering.namespace import Namespace


@dataclass(frozen=True)
class Obstacle:
    """Why something has not started."""

    reason: str
    message: str
    failing_since: datetime | None = None  # set while the kubelet tries to start a pod, and fails


@dataclass(frozen=True)
class Exit:
    """How a pod's trainer container ended."""

    code: int
    at: datetime | None = None
    outcome: Outcome | None = None
    out_of_memory: bool = False
    note: str = ""  # the kubelet's or the runtime's words


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    attempt: int
    node_rank: int
    started: bool = False
    exit: Exit | None = None
    obstacle: Obstacle | None = None
    disruption: Outcome | None = None  # set when the cluster is taking the pod away
    delete_by: datetime | None = None  # the end of its grace period
    gone: bool = False  # deleted; this is how it was last seen
    address: str | None = None
    node: str | None = None
    unreachable_since: datetime | None = None  # its node has stopped answering
    created_at: datetime | None = None
    awaits_size: bool = False  # its queue may have admitted fewer pods, and it has not been told how many

    @property
    def is_placed(self) -> bool:
        return bool(self.node or self.started)

    @property
    def is_leaving(self) -> bool:
        return self.gone or self.delete_by is not None

    def is_cut_off(self, now: datetime) -> bool:
        return self.unreachable_since is not None and now >= self.unreachable_since + timedelta(seconds=10)

    def is_alive(self, now: datetime) -> bool:
        """A pod that outstays its grace period is on a lost node, and must not hold up the job."""
        overdue = self.delete_by is not None and now > self.delete_by + timedelta(seconds=5)
        return not (self.exit or self.gone or overdue or self.is_cut_off(now))


@dataclass(frozen=True)
class Child:
    name: str
    uid: str
    attempt: int
    launcher: Launcher
    suspended: bool = False
    deleting: bool = False
    finished_at: datetime | None = None
    disrupted: bool = False
    note: str = ""
    generation: int = 1  # only a queue changes a child's spec, to suspend or resume it
    queue: str | None = None
    priority_class: str | None = None  # Kueue's
    gang_scheduler: str | None = None
    pods: int | None = None  # that a Job is to have, which a queue may lower


@dataclass(frozen=True)
class Workload:
    """What Kueue says of a child that it holds."""

    message: str
    active: bool = True
    exists: bool = True
    launcher: Launcher = BUILT_IN.name  # if it does not exist: a kind of child that Kueue manages


@dataclass(frozen=True)
class Cluster:
    """What decides whether, and how, an attempt can start."""

    launchers: frozenset[Launcher] = frozenset({BUILT_IN.name})  # the kinds of child that it serves
    claims: dict[str, tuple[str, ...]] = field(default_factory=dict)  # access modes of those that exist
    ephemeral_pods: bool = True  # false for local processes, whose files stay
    policy: Policy = field(default_factory=Policy)
    namespace: Namespace = field(default_factory=Namespace)
    child_refusal: Obstacle | None = None  # what the API server says to a dry run of an edited job's child
    unmanaged: frozenset[Launcher] = frozenset()  # kinds whose Jobs Kueue would take for workloads of their own


@dataclass(frozen=True)
class OtherJob:
    """One that job:// names."""

    job: TrainingJob | None  # None if its spec is invalid
    status: Status
    generation: int = 1

    @property
    def phase(self) -> Phase:
        """That of its present spec."""
        return self.status.phase if self.status.observed_generation == self.generation else "Pending"


@dataclass(frozen=True)
class Observed:
    children: tuple[Child, ...] = ()
    pods: tuple[Pod, ...] = ()
    report: Report | None = None  # from node 0 of the live attempt
    refusal: Obstacle | None = None  # why the live attempt's child or pods could not be created
    cluster: Cluster | None = None  # read only when the reconciler asks for it
    workload: Workload | None = None  # of the live attempt's child, while that is suspended
    others: dict[str, OtherJob] = field(default_factory=dict)  # those that it names, and that they name in turn
    accepted_pod: Json | None = None  # env and podTemplate of the last good spec, after an edit

    def child_of(self, attempt: Attempt) -> Child | None:
        return next((child for child in self.children if child.attempt == attempt.key), None)

    def spares_of(self, attempt: Attempt) -> tuple[Child | None, list[Pod]]:
        child = next((child for child in self.children if child.attempt == attempt.spare_key), None)
        return child, [pod for pod in self.pods if pod.attempt == attempt.spare_key]

    def pods_of(self, attempt: Attempt) -> list[Pod]:
        return sorted((pod for pod in self.pods if pod.attempt == attempt.key), key=lambda pod: pod.node_rank)


@dataclass(frozen=True)
class State:
    phase: Phase
    reason: str
    message: str


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Decision:
    """The status must be stored before a child is created or deleted."""

    status: Status
    job: TrainingJob | None = None  # to render `create` from. After a refused edit it has the last good spec
    create: Attempt | None = None
    namespace: Namespace | None = None  # to render it for
    create_spares: bool = False
    tell_size: tuple[Pod, ...] = ()  # pods to annotate with the live attempt's number of nodes
    delete: tuple[Child, ...] = ()
    events: tuple[Event, ...] = ()
    wake_at: datetime | None = None  # when the passing of time alone changes the answer
    needs_cluster: bool = False  # ask again with Observed.cluster filled in


SUSPENDED = State("Suspended", Reason.SUSPENDED.value, "Set runPolicy.suspend to false to go on.")
