"""Reconciles one job. It reads no clock and does no I/O, and remembers nothing but the status."""

from datetime import datetime, timedelta

from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster.api.status import Status
from trainmaster.reconcile import (
    accounts,
    announce,
    cleanup,
    clocks,
    edits,
    partial_start,
    resizing,
    sources,
)
from trainmaster.reconcile.live_attempt import close_attempt, follow_attempt
from trainmaster.reconcile.model import Decision, Observed, Obstacle, State
from trainmaster.reconcile.next_attempt import between_attempts

_LONGEST_MESSAGE = 2000
_LOOK_AGAIN = timedelta(seconds=5)


def reconcile(job: TrainingJob, before: Status, observed: Observed, now: datetime) -> Decision:
    status, resolved = before.model_copy(deep=True), sources.resolve(job, before, observed.others)
    if (in_force := edits.job_in_force(resolved.job, status, observed, resolved.hold)) is None:
        return Decision(before, needs_cluster=True)
    if status.refused_edit:
        return _decide(in_force, before, status, observed, now)
    status.sources = resolved.pins
    return _decide(in_force, before, status, observed, now, resolved.hold)


def _decide(
    job: TrainingJob, before: Status, status: Status, observed: Observed, now: datetime, hold: State | None = None
) -> Decision:
    if attempt := status.live_attempt:
        state = follow_attempt(job, status, attempt, observed, now)
    elif (between := between_attempts(job, status, observed, now, hold)) is None:
        return Decision(before, needs_cluster=True)
    else:
        state = between
    _enter(status, state, job.metadata.generation, now)
    accounts.note_goodput(before, status, now)
    accounts.note_cost(job, status, observed.cluster)

    policy, live = job.spec.run_policy, status.live_attempt
    expiry = clocks.expiry(policy, status)
    unsettled = (
        (status.phase in ("Pending", "Restarting") and status.reason not in sources.REASONS)  # its source wakes it
        or (status.phase == "Starting" and not live)
        or any(pod.is_alive(now) for pod in observed.pods)
    )
    unsettled |= bool(status.finished_at and now < status.finished_at + cleanup.SURVIVOR_WAIT)
    create = live if live and not (live.child_uid or observed.child_of(live) or observed.pods_of(live)) else None
    create_spares = bool(live and resizing.wants_spares(live) and not observed.spares_of(live)[0])
    if (create or create_spares) and observed.cluster is None:
        return Decision(before, needs_cluster=True)
    return Decision(
        status,
        job,
        create=create,
        create_spares=create_spares,
        tell_size=resizing.pods_to_tell(live, observed),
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
    if edits.is_under_way(status) and (last_good := edits.last_good_job(document, status, observed.accepted_pod)):
        edits.refuse(status, generation, Obstacle(outcome.reason, outcome.message))
        return _decide(last_good, before, status, observed, now)
    if attempt := status.live_attempt:
        close_attempt(status, attempt, outcome, now)
    _enter(status, State("Failed", outcome.reason, outcome.message), generation, now)
    delete = cleanup.children_to_delete(status, observed, expired=True, now=now)
    return Decision(status, delete=delete, events=announce.events(before, status))


def note_operator_error(before: Status, generation: int, error: Exception, now: datetime) -> Status:
    """For a job that has no pods, and whose reconcile fails in a way that nothing foresaw."""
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
