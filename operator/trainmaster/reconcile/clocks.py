"""Time limits, and the pause between attempts."""

from datetime import datetime, timedelta

from trainmaster.api.placement import RunPolicy
from trainmaster.api.reasons import Reason, Retry
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.api.units import seconds
from trainmaster.reconcile import partial_start
from trainmaster.reconcile.model import Obstacle

_FIRST_BACKOFF_SECONDS = 5
_MAX_BACKOFF_SECONDS = 300


def _after(start: datetime | None, duration: str | None) -> datetime | None:
    return start + timedelta(seconds=seconds(duration)) if start and duration else None


def start_deadline(policy: RunPolicy, attempt: Attempt) -> datetime | None:
    return None if attempt.started_at else _after(attempt.admitted_at, policy.start_timeout)


def error_deadline(policy: RunPolicy, status: Status, obstacle: Obstacle) -> datetime | None:
    """Once pods of this spec have run, such an error is the cluster's, and a long run should outlast it."""
    live = status.live_attempt
    if not (live and seconds(policy.start_error_timeout)):
        return None
    if any(each.spec_digest == live.spec_digest and (each.started_at or each.requeues) for each in status.attempts):
        return None
    return _after(obstacle.failing_since, policy.start_error_timeout)


def connect_deadline(policy: RunPolicy, attempt: Attempt) -> datetime | None:
    return _after(attempt.started_at, policy.start_timeout)


def active_deadline(policy: RunPolicy, status: Status, attempt: Attempt) -> datetime | None:
    deadline = None if isinstance(attempt, Preparation) else _after(attempt.started_at, policy.active_deadline)
    return deadline - timedelta(seconds=status.active_seconds) if deadline else None


def expiry(policy: RunPolicy, status: Status) -> datetime | None:
    return _after(status.finished_at, policy.ttl_after_finished)


def retry_time(policy: RunPolicy, status: Status) -> datetime | None:
    """The first retry is at once, since most faults happen once. From the second on, the pause doubles."""
    last = status.last_attempt
    if last and last.finished_at and last.reason == Reason.PARTIAL_START and not last.next_nodes:
        return last.finished_at + partial_start.pause(policy, last)
    if not (last and last.finished_at and last.reason) or status.failures < 2:
        return None
    if Reason(last.reason).retry is not Retry.COUNTED:
        return None
    pause = min(_MAX_BACKOFF_SECONDS, _FIRST_BACKOFF_SECONDS * 2 ** (status.failures - 2))
    return last.finished_at + timedelta(seconds=pause)


def next_look(attempt: Attempt, now: datetime) -> datetime | None:
    """Neither a refusal of pods nor Kueue's reason is watched. The longer the wait, the rarer the looks."""
    if attempt.started_at:
        return None
    waited = now - max(filter(None, (attempt.admitted_at, attempt.queued_at, attempt.created_at)))
    return now + min(max(waited / 2, timedelta(seconds=5)), timedelta(minutes=1))


def earliest(now: datetime, *times: datetime | None) -> datetime | None:
    return min((time for time in times if time and time > now), default=None)
