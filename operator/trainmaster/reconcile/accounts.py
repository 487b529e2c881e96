"""What a job has cost, and how much of that was of use."""

from datetime import datetime
from typing import get_args

from trainmaster.api.job import TrainingJob
from trainmaster.api.report import CostStage
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.planning.cost import cost_at, priced
from trainmaster.planning.sweeps import whole_runs
from trainmaster.reconcile.model import Cluster

STAGES: tuple[str, ...] = get_args(CostStage)


def seconds_held(attempt: Attempt | None, now: datetime) -> int:
    if attempt is None or attempt.started_at is None or isinstance(attempt, Preparation):
        return 0
    return max(0, int((now - attempt.started_at).total_seconds()))


def gpu_seconds_by_stage(status: Status, attempt: Attempt | None, now: datetime) -> dict[str, int]:
    """Of ended attempts and this one. They add up to the time held, which the operator measures itself."""
    totals = dict.fromkeys(STAGES, 0) | (status.gpu_seconds_by_stage or {})
    totals["starting"] += status.gpu_seconds - sum(totals.values())  # an older operator kept only the sum
    if attempt is None:
        return totals
    left, reported = attempt.gpus * seconds_held(attempt, now), attempt.stage_seconds or {}
    # Starting comes last: part of it may have passed while the first pod waited for the others.
    for stage in reversed(STAGES):
        share = min(left, round(attempt.gpus * reported.get(stage, 0)))
        totals[stage], left = totals[stage] + share, left - share
    totals[attempt.cost_stage if attempt.cost_stage in STAGES else "starting"] += left  # since the last report
    return totals


def charge(status: Status, attempt: Attempt, now: datetime) -> None:
    """Once, when the attempt ends or its queue takes it back."""
    if attempt.gpus and attempt.started_at:
        status.gpu_seconds_by_stage = gpu_seconds_by_stage(status, attempt, now)
    attempt.stage_seconds = attempt.cost_stage = None
    status.active_seconds += seconds_held(attempt, now)
    status.gpu_seconds += attempt.gpus * seconds_held(attempt, now)


def note_goodput(before: Status, status: Status, now: datetime) -> None:
    """Only along with other news, so that the passing of time alone causes no write."""
    progress, held = status.progress, status.active_seconds + seconds_held(status.live_attempt, now)
    changed = (progress, status.active_seconds) != (before.progress, before.active_seconds)
    if changed and held and progress and progress.trained_seconds is not None:
        kept = progress.trained_seconds + (status.sweep.other_seconds if status.sweep else 0)
        status.goodput = round(min(1.0, max(0.0, kept) / held), 3)


def note_cost(job: TrainingJob, status: Status, cluster: Cluster | None) -> None:
    """The price is looked up when an attempt begins, and the estimate follows the plan."""
    if cluster and status.live_attempt and not status.live_attempt.started_at:
        status.cost = cost_at(cluster.namespace.site, job.spec.resources.gpu, None)
    if status.cost:
        is_of_one_trial = status.plan and status.plan.examples  # as a sweep's is while it trains
        status.cost = priced(status.cost, status.plan, whole_runs(job.spec) if is_of_one_trial else 1)
