"""Keeps a job away from nodes that fail it."""

from collections import Counter
from dataclasses import replace
from datetime import datetime, timedelta

from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster.api.status import Attempt, Status
from trainmaster.reconcile.model import Pod

_NODE_FAULTS = (Reason.NODE_LOST, Reason.GPU_FAULT, Reason.CRASHED, Reason.STALLED, Reason.LOST, Reason.EVICTED)
_RECENT_PROGRESS = timedelta(seconds=20)


def without_false_alarms(attempt: Attempt, pods: list[Pod], now: datetime) -> list[Pod]:
    """While steps finish, all nodes work, whatever the control plane hears of them."""
    if attempt.advanced_at and now < attempt.advanced_at + _RECENT_PROGRESS:
        return [replace(pod, unreachable_since=None) for pod in pods]
    return pods


def blame(status: Status, attempt: Attempt, outcome: Outcome, pods: list[Pod]) -> None:
    if outcome.cause in _NODE_FAULTS and not outcome.signature:
        attempt.faulty_node = next((pod.node for pod in pods if pod.node_rank == outcome.node), None)
    faults = Counter(each.faulty_node for each in status.attempts)
    status.avoided_nodes = sorted(node for node, count in faults.items() if node and count > 1) or None
