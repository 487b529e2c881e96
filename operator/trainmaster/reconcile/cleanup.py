"""Decides which children go."""

from datetime import datetime, timedelta

from trainmaster.api.status import Status
from trainmaster.reconcile.model import Child, Observed
from trainmaster.reconcile.queueing import since_last_start
from trainmaster.reconcile.resizing import wants_spares

# Peers of a finished pod usually exit by themselves, and then their logs can be kept.
SURVIVOR_WAIT = timedelta(seconds=10)


def children_to_delete(status: Status, observed: Observed, expired: bool, now: datetime) -> tuple[Child, ...]:
    return tuple(
        child
        for child in observed.children
        if not child.deleting and not _is_kept(child, status, observed, expired, now)
    )


def _is_kept(child: Child, status: Status, observed: Observed, expired: bool, now: datetime) -> bool:
    last = status.last_attempt
    if last and child.attempt == last.spare_key:
        return wants_spares(last)
    if last is None or child.attempt != last.key:
        return False
    if last.finished_at is None:
        return True
    # A finished job keeps its last pods for their logs, unless one of them holds, or may yet take, a GPU.
    pods = observed.pods_of(last)
    if not status.finished or expired or not any(pod.exit for pod in pods):
        return False
    # A failed pod ends its child, but some kinds say so only once the other pods have gone.
    is_failing = any(pod.exit and pod.exit.code and not pod.is_leaving for pod in pods)
    is_losing_pods = any(pod.is_leaving for pod in since_last_start(last, pods))
    if not child.finished_at and (child.suspended or (is_losing_pods and not is_failing)):
        return False
    settled = not any(pod.is_alive(now) for pod in pods) and (child.finished_at or len(pods) >= last.nodes)
    return bool(settled) or now < last.finished_at + SURVIVOR_WAIT
