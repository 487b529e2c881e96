"""With no attempt running: waits, refuses the job, or records the next attempt."""

from dataclasses import replace
from datetime import datetime

from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import TrainerStatus
from trainmaster.api.status import Attempt, Status
from trainmaster.reconcile import (
    admission,
    attempts,
    clocks,
    edits,
    preparation,
    prerequisites,
    progress,
    queueing,
    resizing,
    sources,
)
from trainmaster.reconcile.model import SUSPENDED, Observed, State
from trainmaster.rendering.kueue import is_held
from trainmaster.rendering.topology import slice_size, stated_topology

_ATTEMPTS_KEPT = 10


def between_attempts(
    job: TrainingJob, status: Status, observed: Observed, now: datetime, hold: State | None
) -> State | None:
    """None if the answer depends on the cluster, which has not been read. `hold`: why its sources keep it back."""
    current = State(status.phase, status.reason, status.message)
    spec, last = job.spec, status.last_attempt
    if last:
        # Pods that were stopped save first, so their outcome comes after the attempt's end.
        pods = queueing.since_last_start(last, observed.pods_of(last))
        progress.absorb(status, last, progress.last_report(pods), now)
    if status.phase == "Succeeded" and last and (status.refused_edit or last.spec_digest == spec.pod_digest()):
        return current
    is_edited = status.observed_generation != job.metadata.generation
    # Until it has begun, what its sources do can mend a job.
    follows_sources = not is_edited and bool(hold or status.reason in sources.REASONS or (status.sources and not last))
    # Labels are not part of the generation, and a wrong one can be why the child was refused.
    if status.phase == "Failed" and not is_edited and not follows_sources:
        if not (last and last.reason == Reason.INVALID_SPEC and queueing.is_relabelled(job, last)):
            return current
        last.queue_digest = None
    if status.finished:
        status.failures, status.finished_at = 0, status.finished_at if follows_sources else None
        current = State("Restarting", Reason.SPEC_CHANGED.value, "The spec changed; the job runs again.")

    if spec.run_policy.suspend:
        return SUSPENDED
    if observed.children or any(pod.is_alive(now) for pod in observed.pods):
        waiting = State("Restarting", "WaitingForOldPods", "Waiting for the last attempt's pods to stop.")
        return current if current.phase in ("Restarting", "Starting") else waiting
    if (retry_at := clocks.retry_time(spec.run_policy, status)) and now < retry_at:
        return replace(current, phase="Restarting")
    if (refused := status.refused_edit) and spec.pod_digest() != status.accepted_digest:
        # The last good env and podTemplate have been deleted, so there is nothing to start again from.
        return State("Failed", refused.reason, refused.message)
    if hold and hold.phase == "Failed":
        return hold
    if observed.cluster is None:
        return None
    try:
        verdict = admission.admit_job(job, observed.cluster, status)
        with attempts.reading_the_pod_template():
            trial = attempts.next_status(job, observed.cluster, status, verdict)
            due = preparation.due(job, status, trial, observed.cluster, now)
    except Failure as failure:
        return State("Failed", failure.reason.value, failure.message)
    if obstacle := prerequisites.missing_prerequisite(job, observed.cluster):
        return State("Pending", obstacle.reason, obstacle.message)
    if hold:
        return hold

    if last and last.output != spec.output.location:
        for name in TrainerStatus.model_fields:
            setattr(status, name, None)
        status.active_seconds, status.goodput = 0, None
    edits.accept(status, spec)
    plan, status.model, status.commits = preparation.prepared_plan(spec, status), None, None
    attempt: Attempt
    if due:
        status.preparation = attempt = due
    else:
        before = status.last_training
        status.restarts += before is not None and before.reason != Reason.PARTIAL_START
        attempt = attempts.new_attempt(job, status, observed.cluster, now)
        nodes, attempt.node_counts = resizing.next_size(spec, status, plan or verdict.plan)
        if is_held(attempt, namespace := observed.cluster.namespace):
            size = slice_size(stated_topology(job, namespace.site))
            attempt.node_counts = resizing.in_whole_slices(attempt.node_counts, size)
            nodes = min((count for count in attempt.node_counts or () if count >= nodes), default=nodes)
        if nodes < attempt.nodes:
            plan = resizing.plan_for_fewer(plan or verdict.plan, nodes / attempt.nodes)
            resizing.resize(attempt, nodes)
        status.attempts = [*status.attempts, attempt][-_ATTEMPTS_KEPT:]
    if plan:  # the preparation's warnings stay with it
        status.plan = plan
    else:
        status.plan, status.warnings = verdict.plan, verdict.warnings or None
    return progress.describe(status, attempt, [], observed)
