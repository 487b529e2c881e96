"""An attempt in a queue, which may take it back and admit it again any number of times.

The child stays throughout, since Kueue keeps its place, its `spec.active` and its count of retries only as long. Each
admission has pods of its own, and those of an earlier one say nothing about the attempt's end.
"""

from datetime import datetime

from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Reason, Retry
from trainmaster.api.report import Outcome
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.reconcile import accounts
from trainmaster.reconcile.model import Child, Pod, Workload
from trainmaster.reconcile.outcomes import pods_digest
from trainmaster.rendering.kueue import queue_digest


def since_last_start(attempt: Attempt, pods: list[Pod]) -> list[Pod]:
    """Without the pods of admissions before the last that started."""
    if pods_digest(staying := [pod for pod in pods if not pod.is_leaving]) == attempt.pods_digest:
        return staying
    first = attempt.pods_created_at
    return [pod for pod in pods if not (first and pod.created_at and pod.created_at < first)]


def note_suspension(status: Status, attempt: Attempt, child: Child | None, pods: list[Pod], now: datetime) -> None:
    if child is None:
        return
    attempt.queue = child.queue or attempt.queue
    if attempt.started_at:
        intact = pods_digest([pod for pod in pods if not pod.is_leaving]) == attempt.pods_digest
        if intact and not child.suspended:
            attempt.child_generation = attempt.child_generation or child.generation
        # The generation tells of a suspension that was over before the operator looked.
        elif child.suspended or child.generation > (attempt.child_generation or child.generation):
            accounts.charge(status, attempt, now)
            attempt.started_at = attempt.pods_digest = attempt.child_generation = None
            attempt.admitted_at, attempt.queued_at, attempt.requeues = None, now, (attempt.requeues or 0) + 1
    elif child.suspended and attempt.admitted_at and (pods or child.generation > 1):
        attempt.queued_at = now


def was_suspended(child: Child | None) -> bool:
    return child is not None and (child.suspended or child.generation > 1)


def pods_that_count(attempt: Attempt, child: Child | None, pods: list[Pod]) -> list[Pod]:
    """Until the next pods have all started, those that the queue sent away count only if they have ended the job."""
    if attempt.started_at or not (child and was_suspended(child)):
        return pods
    return [pod for pod in pods if _ends_the_job(pod) or not (child.suspended or pod.is_leaving)]


def _ends_the_job(pod: Pod) -> bool:
    return bool(pod.exit and pod.exit.outcome and pod.exit.outcome.retry is Retry.NEVER)


def correction(job: TrainingJob, attempt: Attempt, workload: Workload | None) -> Outcome | None:
    """A child is never patched, so new labels need a new one. They stop no pods, and undo no admin's stop."""
    attempt.queue_digest = attempt.queue_digest or queue_digest(job.metadata)  # an older operator noted none
    if attempt.started_at or (workload and not workload.active):
        return None
    if attempt.queue and workload and not workload.exists:
        stated = "auto" if isinstance(attempt, Preparation) else job.spec.run_policy.launcher
        if attempt.launcher != (workload.launcher if stated == "auto" else stated):
            return Outcome.of(Reason.SPEC_CHANGED, "The launcher changed; the job queues again with the new one.")
    if not is_relabelled(job, attempt):
        return None
    return Outcome.of(Reason.SPEC_CHANGED, "The job's labels for Kueue changed; it queues again with the new ones.")


def is_relabelled(job: TrainingJob, attempt: Attempt | None) -> bool:
    return attempt is not None and attempt.queue_digest not in (None, queue_digest(job.metadata))
