"""Outside a queue, half a job lets go of its nodes: it trains nothing, and two such jobs would block each other."""

import random
from datetime import datetime, timedelta

from trainmaster.api.placement import RunPolicy
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster.api.status import Attempt
from trainmaster.api.units import seconds
from trainmaster.reconcile.model import Obstacle, Pod

_LACK_OF_ROOM = ("Unschedulable", "PodsRefused")


def note(attempt: Attempt, pods: list[Pod], obstacle: Obstacle, now: datetime) -> None:
    placed = sum(bool(pod.node or pod.started) for pod in pods)
    partial = not attempt.started_at and 0 < placed < attempt.nodes and obstacle.reason in _LACK_OF_ROOM
    attempt.partial_since = (attempt.partial_since or now) if partial else None


def deadline(policy: RunPolicy, attempt: Attempt) -> datetime | None:
    limit = seconds(policy.partial_start_timeout)
    return attempt.partial_since + timedelta(seconds=limit) if attempt.partial_since and limit else None


def outcome(policy: RunPolicy, obstacle: Obstacle) -> Outcome:
    return Outcome.of(
        Reason.PARTIAL_START,
        f"Only some pods had a node for {policy.partial_start_timeout}, so they were released. {obstacle.message}",
    )


def pause(policy: RunPolicy, attempt: Attempt) -> timedelta:
    """It differs from job to job, so that two which hold each other's nodes do not meet again."""
    return timedelta(
        seconds=round(seconds(policy.partial_start_timeout) * random.Random(attempt.name).uniform(0.5, 1.5))
    )
