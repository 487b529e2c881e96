"""One pass over one job. It reads no clock and does no I/O, and remembers nothing but the status."""

from dataclasses import replace
from datetime import datetime, timedelta

from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Failure, Reason, Retry
from trainmaster.api.report import Outcome, TrainerStatus
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster.reconcile import (
    accounts,
    admission,
    announce,
    cleanup,
    clocks,
    edits,
    nodes,
    partial_start,
    preparation,
    progress,
    queueing,
)
from trainmaster.reconcile.model import Decision, Observed, Obstacle, Pod, State
from trainmaster.reconcile.outcomes import attempt_outcome

_ATTEMPTS_KEPT = 10
_LONGEST_MESSAGE = 2000
_LOOK_AGAIN = timedelta(seconds=5)


def reconcile(job: TrainingJob, before: Status, observed: Observed, now: datetime) -> Decision:
    status = before.model_copy(deep=True)
    if (in_force := edits.job_in_force(job, status, observed.cluster)) is None:
        return Decision(before, needs_cluster=True)
    return _decide(in_force, before, status, observed, now)


def _decide(job: TrainingJob, before: Status, status: Status, observed: Observed, now: datetime) -> Decision:
    if attempt := status.live_attempt:
        state = _follow(job, status, attempt, observed, now)
    elif (between := _between_attempts(job, status, observed, now)) is None:
        return Decision(before, needs_cluster=True)
    else:
        state = between
    _enter(status, state, job.metadata.generation, now)
    accounts.note_goodput(before, status, now)

    policy, live = job.spec.run_policy, status.live_attempt
    expiry = clocks.expiry(policy, status)
    unsettled = (
        status.phase in ("Pending", "Restarting")
        or (status.phase == "Starting" and not live)
        or any(pod.is_alive(now) for pod in observed.pods)
    )
    unsettled |= bool(status.finished_at and now < status.finished_at + cleanup.SURVIVOR_WAIT)
    create = live if live and not (live.child_uid or observed.child_of(live) or observed.pods_of(live)) else None
    if create and observed.cluster is None:
        return Decision(before, needs_cluster=True)
    return Decision(
        status,
        job,
        create=create,
        namespace=observed.cluster.namespace if observed.cluster else None,
        delete=cleanup.children_to_delete(status, observed, expired=bool(expiry and now >= expiry), now=now),
        events=announce.events(before, status),
        wake_at=clocks.earliest(
            now,
            expiry,
            clocks.retry_time(policy, status),
            partial_start.deadline(policy, live) if live else None,
            clocks.start_deadline(policy, live) if live else None,
            now + _LOOK_AGAIN if unsettled or (live and live.started_at) else None,
            clocks.next_look(live, now) if live else None,
        ),
    )


def refuse_unreadable(document: Json, before: Status, problems: str, observed: Observed, now: datetime) -> Decision:
    """For a stored spec that the models reject although the CRD let it in."""
    status, generation = before.model_copy(deep=True), document["metadata"]["generation"]
    if status.finished and status.observed_generation == generation and status.refused_edit:
        return Decision(before)
    outcome = Outcome.of(Reason.INVALID_SPEC, problems)
    if edits.is_under_way(status) and (last_good := edits.last_good_job(document, status)):
        edits.refuse(status, generation, Obstacle(outcome.reason, outcome.message))
        return _decide(last_good, before, status, observed, now)
    if attempt := status.live_attempt:
        _close(status, attempt, outcome, now)
    _enter(status, State("Failed", outcome.reason, outcome.message), generation, now)
    delete = cleanup.children_to_delete(status, observed, expired=True, now=now)
    return Decision(status, delete=delete, events=announce.events(before, status))


def note_operator_error(before: Status, generation: int, error: Exception, now: datetime) -> Status:
    """For a job that has no pods, and whose pass fails in a way that nothing foresaw."""
    status = before.model_copy(deep=True)
    message = f"The operator failed on this job ({type(error).__name__}), and keeps trying. Its log has the traceback."
    _enter(status, State("Pending", "OperatorError", message), generation, now)
    return status


def _enter(status: Status, state: State, generation: int, now: datetime) -> None:
    status.phase, status.reason, status.message = state.phase, state.reason, state.message[:_LONGEST_MESSAGE]
    status.observed_generation = generation
    status.finished_at = (status.finished_at or now) if status.finished else None
    if status.finished:
        status.accepted_spec = status.accepted_digest = None
    if status.progress and status.phase != "Running":
        status.progress.eta = None
    status.conditions = announce.conditions(status, now)


def _follow(job: TrainingJob, status: Status, attempt: Attempt, observed: Observed, now: datetime) -> State:
    child, seen = observed.child_of(attempt), queueing.since_last_start(attempt, observed.pods_of(attempt))
    progress.absorb(status, attempt, progress.last_report(seen) or observed.report, now)
    queueing.note_suspension(status, attempt, child, seen, now)
    pods = queueing.pods_that_count(attempt, child, seen)
    progress.note_milestones(status, attempt, child, pods, now)
    if not queueing.was_suspended(child):  # in a queue, letting go would cost the job its place
        partial_start.note(attempt, pods, progress.start_obstacle(attempt, pods, observed), now)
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
    if outcome is None:
        return progress.describe(status, attempt, pods, observed)

    if isinstance(attempt, Preparation):
        outcome = preparation.judged(attempt, outcome)
    errors = {(each.signature, each.spec_digest) for each in status.attempts}
    if outcome.signature and not outcome.final and (outcome.signature, attempt.spec_digest) in errors:
        outcome = outcome.as_recurring()
    _close(status, attempt, outcome, now)
    nodes.blame(status, attempt, outcome, pods)
    if outcome.cause is Reason.COMPLETED:
        return State("Succeeded", outcome.reason, outcome.message)
    if outcome.cause is Reason.PREPARED and isinstance(attempt, Preparation):
        return _SUSPENDED if job.spec.run_policy.suspend else State("Starting", outcome.reason, outcome.message)
    if outcome.retry is Retry.NEVER:
        return State("Failed", outcome.reason, outcome.message)
    if outcome.retry is Retry.COUNTED:
        status.failures += 1
        if status.failures > (limit := job.spec.run_policy.backoff_limit):
            return State(
                "Failed", outcome.reason, f"{outcome.message} No retry is left (runPolicy.backoffLimit is {limit})."
            )
    if job.spec.run_policy.suspend:
        return _SUSPENDED
    return State("Restarting", outcome.reason, outcome.message)


_SUSPENDED = State("Suspended", Reason.SUSPENDED.value, "Set runPolicy.suspend to false to go on.")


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
        return partial_start.outcome(policy, obstacle)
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


def _close(status: Status, attempt: Attempt, outcome: Outcome, now: datetime) -> None:
    attempt.finished_at, attempt.reason, attempt.message = now, outcome.reason, outcome.message
    attempt.signature = outcome.signature
    accounts.charge(status, attempt, now)


def _between_attempts(job: TrainingJob, status: Status, observed: Observed, now: datetime) -> State | None:
    """None if the answer depends on the cluster, which has not been read."""
    current = State(status.phase, status.reason, status.message)
    spec, last = job.spec, status.last_attempt
    if last:
        # Pods that were stopped save first, so their outcome comes after the attempt's end.
        pods = queueing.since_last_start(last, observed.pods_of(last))
        progress.absorb(status, last, progress.last_report(pods), now)
    if status.phase == "Succeeded" and last and (status.refused_edit or last.spec_digest == spec.pod_digest()):
        return current
    # Labels are not part of the generation, and a wrong one can be why the child was refused.
    if status.phase == "Failed" and status.observed_generation == job.metadata.generation:
        if not (last and last.reason == Reason.INVALID_SPEC and queueing.is_relabelled(job, last)):
            return current
        last.queue_digest = None
    if status.finished:
        status.failures, status.finished_at = 0, None
        current = State("Restarting", Reason.SPEC_CHANGED.value, "The spec changed; the job runs again.")

    if spec.run_policy.suspend:
        return _SUSPENDED
    if observed.children or any(pod.is_alive(now) for pod in observed.pods):
        waiting = State("Restarting", "WaitingForOldPods", "Waiting for the last attempt's pods to stop.")
        return current if current.phase in ("Restarting", "Starting") else waiting
    if (retry_at := clocks.retry_time(spec.run_policy, status)) and now < retry_at:
        return replace(current, phase="Restarting")
    if (refused := status.refused_edit) and spec.pod_digest() != status.accepted_digest:
        # The last good env or podTemplate is kept nowhere, so there is nothing to start again from.
        return State("Failed", refused.reason, refused.message)
    if observed.cluster is None:
        return None
    try:
        verdict = admission.admit_job(job, observed.cluster, status)
        with admission.reading_the_pod_template():
            trial = admission.next_status(job, observed.cluster, status, verdict)
            due = preparation.due(job, status, trial, observed.cluster, now)
    except Failure as failure:
        return State("Failed", failure.reason.value, failure.message)
    if obstacle := admission.missing_prerequisite(job, observed.cluster):
        return State("Pending", obstacle.reason, obstacle.message)

    if last and last.output != spec.output.location:
        for name in TrainerStatus.model_fields:
            setattr(status, name, None)
        status.active_seconds, status.goodput = 0, None
    edits.accept(status, spec)
    plan, status.model = preparation.prepared_plan(spec, status), None
    attempt: Attempt
    if due:
        status.preparation = attempt = due
    else:
        before = status.last_training
        status.restarts += before is not None and before.reason != Reason.PARTIAL_START
        attempt = admission.new_attempt(job, status, observed.cluster, now)
        status.attempts = [*status.attempts, attempt][-_ATTEMPTS_KEPT:]
    if plan:  # the preparation's warnings stay with it
        status.plan = plan
    else:
        status.plan, status.warnings = verdict.plan, verdict.warnings or None
    return progress.describe(status, attempt, [], observed)
