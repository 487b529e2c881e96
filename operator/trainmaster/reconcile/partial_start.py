"""Outside a queue, half a job lets go of its nodes: it trains nothing, and two such jobs would block each other."""

import random
from datetime import datetime, timedelta

from trainmaster.api.placement import RunPolicy
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster.api.status import Attempt
from trainmaster.api.units import seconds
from trainmaster.reconcile.model import Child, Obstacle, Pod
from trainmaster.reconcile.queueing import was_suspended
from trainmaster.reconcile.resizing import size_at_hand

_LACK_OF_ROOM = ("Unschedulable", "PodsRefused")


def note(attempt: Attempt, child: Child | None, pods: list[Pod], obstacle: Obstacle, now: datetime) -> None:
    # In a queue, letting go would cost the job its place. That is worth it only to go on with fewer nodes.
    is_stuck = 0 < sum(pod.is_placed for pod in pods) < attempt.nodes and not was_suspended(child)
    partial = (is_stuck or size_at_hand(attempt, child, pods)) and not attempt.started_at
    partial = partial and obstacle.reason in _LACK_OF_ROOM
    attempt.partial_since = (attempt.partial_since or now) if partial else None


def deadline(policy: RunPolicy, attempt: Attempt) -> datetime | None:
    limit = seconds(policy.partial_start_timeout)
    return attempt.partial_since + timedelta(seconds=limit) if attempt.partial_since and limit else None


def outcome(policy: RunPolicy, attempt: Attempt, child: Child | None, pods: list[Pod], obstacle: Obstacle) -> Outcome:
    attempt.next_nodes = size_at_hand(attempt, child, pods)
    result = f"the job goes on with {attempt.next_nodes}" if attempt.next_nodes else "they were released"
    return Outcome.of(
        Reason.PARTIAL_START,
        f"Only some pods had a node for {policy.partial_start_timeout}, so {result}. {obstacle.message}",
    )


def pause(policy: RunPolicy, attempt: Attempt) -> timedelta:
    """It differs from job to job, so that two which hold each other's nodes do not meet again."""
    return timedelta(
        seconds=round(seconds(policy.partial_start_timeout) * random.Random(attempt.name).uniform(0.5, 1.5))
    )
