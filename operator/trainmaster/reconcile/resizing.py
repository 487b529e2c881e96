"""Under resources.minNodes: a job shrinks to the nodes that it can get, and grows back once the others are there."""

from datetime import datetime, timedelta

from trainmaster.api.placement import RunPolicy
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome, Plan
from trainmaster.api.spec import Spec
from trainmaster.api.status import Attempt, Spares, Status
from trainmaster.api.units import amount, format_bytes, seconds
from trainmaster.reconcile.model import Child, Observed, Pod

_LACK_OF_MEMORY = (Reason.DOES_NOT_FIT, Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY)
_FIRST_HOLD = 5  # times runPolicy.partialStartTimeout


def _largest(attempt: Attempt, most: int) -> int | None:
    return max((count for count in attempt.node_counts or () if count <= most), default=None)


def next_size(spec: Spec, status: Status, plan: Plan) -> tuple[int, list[int] | None]:
    """The next attempt's nodes, and those that it may have. A job keeps its size until it is edited or suspended."""
    last = status.last_training
    if last and last.node_counts and last.spec_digest == spec.pod_digest() and status.phase == "Restarting":
        return last.next_nodes or last.nodes, last.node_counts
    return spec.resources.nodes, plan.node_counts


def in_whole_slices(counts: list[int] | None, size: int) -> list[int] | None:
    """Kueue cannot place a part of a topology's slice."""
    return counts and [count for count in counts if count % size == 0 or count == counts[-1]]


def resize(attempt: Attempt, nodes: int) -> None:
    attempt.gpus, attempt.nodes = attempt.gpus // attempt.nodes * nodes, nodes


def plan_for_fewer(whole: Plan, share: float) -> Plan:
    """Enough to size the pods for that share of the nodes. The trainer then reports the layout that it has chosen."""
    host = whole.host_memory and format_bytes(amount(whole.host_memory) / share)
    return whole.model_copy(update={"gpus": round(whole.gpus * share), "host_memory": host, "variables": None})


def follow_admission(attempt: Attempt, child: Child | None) -> None:
    if attempt.node_counts and not attempt.started_at and child and child.pods in attempt.node_counts:
        resize(attempt, child.pods)


def pods_to_tell(attempt: Attempt | None, observed: Observed) -> tuple[Pod, ...]:
    child = observed.child_of(attempt) if attempt else None
    if not (attempt and child and not child.suspended and child.pods == attempt.nodes):
        return ()
    return tuple(pod for pod in observed.pods_of(attempt) if pod.awaits_size and not pod.is_leaving)


def size_at_hand(attempt: Attempt, child: Child | None, pods: list[Pod]) -> int | None:
    """A smaller size to try, for an attempt whose pods have not all found a node."""
    placed = sum(pod.is_placed for pod in pods)
    if attempt.node_counts and not placed and child and child.gang_scheduler:  # which places all or none
        placed = max(attempt.nodes // 2, attempt.node_counts[0])
    return _largest(attempt, placed) if placed < attempt.nodes else None


def unless_too_small(attempt: Attempt, outcome: Outcome) -> Outcome:
    """Memory that runs out on fewer nodes rules out that size, and does not fail the job."""
    larger = [count for count in attempt.node_counts or () if count > attempt.nodes]
    if not (larger and outcome.cause in _LACK_OF_MEMORY):
        return outcome
    attempt.node_counts, attempt.next_nodes = larger, larger[-1]
    return Outcome.of(Reason.RESIZED, f"It needs more than {attempt.nodes} of its nodes. {outcome.message}")


def _is_worth_growing(status: Status, attempt: Attempt, patience: timedelta) -> bool:
    """Once it has saved on its present nodes, and unless it would end before a restart has paid off."""
    saved, progress = status.checkpoints and status.checkpoints.latest, status.progress
    if not (attempt.started_at and attempt.node_counts and attempt.nodes < attempt.node_counts[-1] and patience):
        return False
    if not (saved and saved.saved_at and saved.saved_at >= attempt.started_at and progress):
        return False
    return (progress.max_steps - progress.step) * (progress.step_seconds or 0) > 2 * patience.total_seconds()


def growth(policy: RunPolicy, status: Status, attempt: Attempt, observed: Observed, now: datetime) -> Outcome | None:
    """Asks for spare pods when it is time, and ends the attempt when enough of them have started."""
    patience, spares = timedelta(seconds=seconds(policy.partial_start_timeout)), attempt.spares or Spares()
    if not (_is_worth_growing(status, attempt, patience) and attempt.started_at and attempt.node_counts):
        attempt.spares = None
        return None
    if not spares.asked_at:
        # Nodes that come and go would cost a restart each time, so the wait doubles with each recent growth.
        growths = sum((each.next_nodes or 0) > each.nodes for each in status.attempts)
        if now >= (spares.released_at or attempt.started_at) + _FIRST_HOLD * patience * 2**growths:
            attempt.spares = Spares(asked_at=now)
        return None
    child, pods = observed.spares_of(attempt)
    available = attempt.nodes + sum(pod.started and pod.is_alive(now) and not pod.is_leaving for pod in pods)
    spares.started_at = (spares.started_at or now) if available > attempt.nodes else None
    has_waited = spares.started_at and now >= spares.started_at + patience
    if not (available >= attempt.node_counts[-1] or has_waited or (child and child.finished_at)):
        return None
    if (size := _largest(attempt, available) or 0) <= attempt.nodes:
        attempt.spares = Spares(released_at=now)
        return None
    attempt.next_nodes = size
    return Outcome.of(Reason.RESIZED, f"There is room for {size} nodes again; the job saves, and goes on with them.")


def wants_spares(attempt: Attempt | None) -> bool:
    return bool(attempt and not attempt.finished_at and attempt.spares and attempt.spares.asked_at)
