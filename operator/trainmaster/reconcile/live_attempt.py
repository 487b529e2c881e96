"""Follows the attempt that runs, and ends it when its pods or its clocks say so."""

from datetime import datetime

from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Reason, Retry
from trainmaster.api.report import Outcome
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster.reconcile import (
    accounts,
    clocks,
    edits,
    nodes,
    partial_start,
    preparation,
    progress,
    queueing,
    resizing,
)
from trainmaster.reconcile.model import SUSPENDED, Observed, Obstacle, Pod, State
from trainmaster.reconcile.outcomes import attempt_outcome


def follow_attempt(job: TrainingJob, status: Status, attempt: Attempt, observed: Observed, now: datetime) -> State:
    child, seen = observed.child_of(attempt), queueing.since_last_start(attempt, observed.pods_of(attempt))
    progress.absorb(status, attempt, progress.last_report(seen) or observed.report, now)
    queueing.note_suspension(status, attempt, child, seen, now)
    pods = queueing.pods_that_count(attempt, child, seen)
    resizing.follow_admission(attempt, child)
    progress.note_milestones(status, attempt, child, pods, now)
    partial_start.note(attempt, child, pods, progress.start_obstacle(attempt, pods, observed), now)
    if status.warnings or job.spec.pod_template.spec:  # the trainer's have replaced those on fields it never sees
        status.warnings = list(dict.fromkeys([*(status.warnings or ()), *ineffective_fields(job.spec)]))[:8] or None
    pods = nodes.without_false_alarms(attempt, pods, now)

    outcome = attempt_outcome(attempt, child, pods, now)
    preparation.follow_edit(job.spec, status, attempt)
    # Results of an outdated spec say nothing about the present one.
    if attempt.spec_digest != edits.accepted_digest(status):
        outcome = Outcome.of(Reason.SPEC_CHANGED, "The spec changed; the job saves, and resumes with the new one.")
    elif attempt.spec_digest != job.spec.pod_digest() and not (child or pods or outcome):
        outcome = Outcome.of(Reason.SPEC_CHANGED, "The spec changed before any pod was made.")
    outcome = outcome or queueing.correction(job, attempt, observed.workload)
    if isinstance(attempt, Preparation) and not (outcome and outcome.cause.is_success):
        obstacle = progress.start_obstacle(attempt, pods, observed)
        outcome = preparation.reason_to_replace(job, attempt, child, obstacle, now) or outcome
    outcome = outcome or _reason_to_stop(job, status, attempt, pods, observed, now)
    outcome = outcome or resizing.growth(job.spec.run_policy, status, attempt, observed, now)
    if outcome is None:
        return progress.describe(status, attempt, pods, observed)

    outcome = resizing.unless_too_small(attempt, outcome)
    if isinstance(attempt, Preparation):
        outcome = preparation.judged(attempt, outcome)
    errors = {(each.signature, each.spec_digest) for each in status.attempts}
    if outcome.signature and not outcome.final and (outcome.signature, attempt.spec_digest) in errors:
        outcome = outcome.as_recurring()
    close_attempt(status, attempt, outcome, now)
    nodes.blame(status, attempt, outcome, pods)
    if outcome.cause is Reason.COMPLETED:
        return State("Succeeded", outcome.reason, outcome.message)
    if outcome.cause is Reason.PREPARED and isinstance(attempt, Preparation):
        return SUSPENDED if job.spec.run_policy.suspend else State("Starting", outcome.reason, outcome.message)
    if outcome.retry is Retry.NEVER:
        return State("Failed", outcome.reason, outcome.message)
    if outcome.retry is Retry.COUNTED:
        status.failures += 1
        if status.failures > (limit := job.spec.run_policy.backoff_limit):
            return State(
                "Failed", outcome.reason, f"{outcome.message} No retry is left (runPolicy.backoffLimit is {limit})."
            )
    if job.spec.run_policy.suspend:
        return SUSPENDED
    return State("Restarting", outcome.reason, outcome.message)


def _reason_to_stop(
    job: TrainingJob, status: Status, attempt: Attempt, pods: list[Pod], observed: Observed, now: datetime
) -> Outcome | None:
    policy, obstacle = job.spec.run_policy, progress.start_obstacle(attempt, pods, observed)
    if policy.suspend:
        return Outcome.of(Reason.SUSPENDED, "The job was suspended.")
    if observed.refusal and observed.refusal.reason == Reason.INVALID_SPEC:
        return Outcome.of(Reason.INVALID_SPEC, observed.refusal.message)
    if (deadline := clocks.start_deadline(policy, attempt)) and now >= deadline:
        earlier = status.attempts[-2:-1]
        if earlier and earlier[0].reason == Reason.PARTIAL_START and obstacle.reason == "WaitingForPods":
            obstacle = Obstacle(earlier[0].reason, earlier[0].message or "")
        return Outcome.of(
            Reason.START_TIMEOUT,
            f"The pods did not start within runPolicy.startTimeout ({policy.start_timeout}). "
            f"{obstacle.reason}: {obstacle.message}",
        )
    for pod in pods:
        if pod.obstacle and (deadline := clocks.error_deadline(policy, status, pod.obstacle)) and now >= deadline:
            return Outcome.of(
                Reason.START_TIMEOUT,
                f"The kubelet could not start pod {pod.name} for runPolicy.startErrorTimeout "
                f"({policy.start_error_timeout}). {pod.obstacle.reason}: {pod.obstacle.message}",
            )
    if (deadline := partial_start.deadline(policy, attempt)) and now >= deadline:
        return partial_start.outcome(policy, attempt, observed.child_of(attempt), pods, obstacle)
    connecting = observed.report and observed.report.stage == "Connecting" and not observed.report.restarts
    if connecting and (deadline := clocks.connect_deadline(policy, attempt)) and now >= deadline:
        return Outcome.of(
            Reason.START_TIMEOUT,
            f"The ranks did not reach each other within runPolicy.startTimeout ({policy.start_timeout}). "
            "Check that DNS works, and that no NetworkPolicy keeps the job's pods apart.",
        )
    if (deadline := clocks.active_deadline(policy, status, attempt)) and now >= deadline:
        return Outcome.of(
            Reason.DEADLINE_EXCEEDED,
            f"The job ran for runPolicy.activeDeadline ({policy.active_deadline}). Raise it to resume.",
        )
    return None


def close_attempt(status: Status, attempt: Attempt, outcome: Outcome, now: datetime) -> None:
    attempt.finished_at, attempt.reason, attempt.message = now, outcome.reason, outcome.message
    attempt.signature, attempt.spares = outcome.signature, None
    accounts.charge(status, attempt, now)
