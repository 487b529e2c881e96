"""Decides whether an attempt has ended, and names the root cause."""

import hashlib
from datetime import datetime, timedelta

from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome, root_cause
from trainmaster.api.status import Attempt
from trainmaster.reconcile.model import Child, Pod

# A broken collective is usually caused by another pod, which gets this long to report its own failure.
ROOT_CAUSE_WAIT = timedelta(seconds=15)


def pods_digest(pods: list[Pod]) -> str:
    return hashlib.sha256(" ".join(sorted(pod.uid for pod in pods)).encode()).hexdigest()[:16]


def _pod_outcome(pod: Pod, now: datetime) -> Outcome | None:
    if pod.is_alive(now):
        return None
    outcome = _why_it_ended(pod, now)
    return outcome.model_copy(update={"node": pod.node_rank}) if outcome.node is None else outcome


def _why_it_ended(pod: Pod, now: datetime) -> Outcome:
    said = pod.exit.outcome if pod.exit else None
    if said and said.cause.is_success:
        return said
    if pod.exit and pod.exit.out_of_memory:
        return Outcome.of(
            Reason.HOST_OUT_OF_MEMORY,
            f"Pod {pod.name} ran out of host memory. Raise resources.memory, or lower training.microBatchSize.",
        )
    if not pod.exit and pod.is_cut_off(now):
        said = Outcome.of(
            Reason.NODE_LOST, f"Node {pod.node}, with pod {pod.name}, stopped answering. Check that node."
        )
    # A trainer knows that it was told to stop; only the cluster knows why.
    if outcomes := [outcome for outcome in (pod.disruption, said) if outcome]:
        return root_cause(outcomes)
    if pod.delete_by and pod.exit:
        return Outcome.of(Reason.PREEMPTED, f"Pod {pod.name} was deleted.")
    if pod.exit:
        note = f" {pod.exit.note}" if pod.exit.note else ""
        return Outcome.of(
            Reason.CRASHED, f"Pod {pod.name} exited with code {pod.exit.code} without a result. See its log.{note}"
        )
    return Outcome.of(Reason.LOST, f"Pod {pod.name} vanished without a result.")


def _inferred_outcome(attempt: Attempt, child: Child | None, pods: list[Pod], now: datetime) -> Outcome | None:
    """For when the pod that ended left no outcome, or was deleted before it was read."""
    if attempt.child_uid and (child is None or child.uid != attempt.child_uid or child.deleting):
        return Outcome.of(Reason.LOST, f"{attempt.name} was deleted.")
    if child and child.disrupted:
        return Outcome.of(Reason.PREEMPTED, "The cluster took a pod away.")
    if child and child.finished_at and attempt.queued_at and not (attempt.started_at or any(pod.exit for pod in pods)):
        # Kubeflow takes a pod that is still saving for a failed one, if the job is admitted again that soon.
        return Outcome.of(Reason.PREEMPTED, f"{attempt.name} ended while its queue was taking its pods away.")
    if attempt.pods_digest and attempt.pods_digest != pods_digest(pods):
        return Outcome.of(Reason.LOST, "A pod vanished without a result.")
    if any(pod.delete_by and pod.is_alive(now) for pod in pods):
        return None  # Kubeflow calls the job failed once a pod is told to stop, but that pod is still saving
    if child and child.finished_at and now >= child.finished_at + ROOT_CAUSE_WAIT:
        return Outcome.of(Reason.LOST, f"{attempt.name} ended without a result. {child.note}".strip())
    return None


def attempt_outcome(attempt: Attempt, child: Child | None, pods: list[Pod], now: datetime) -> Outcome | None:
    """None while the attempt goes on. Only a trainer's outcome makes it a success: no exit code or condition does."""
    outcomes = [outcome for pod in pods if (outcome := _pod_outcome(pod, now))]
    loss = _inferred_outcome(attempt, child, pods, now)
    if not outcomes and not loss:
        return None
    cause = root_cause([*outcomes, loss] if loss else outcomes)
    if cause.cause is Reason.PREEMPTED and not outcomes and any(pod.delete_by for pod in pods):
        return None  # they are saving, and will say how far they got
    alive = [pod for pod in pods if pod.is_alive(now)]
    if cause.cause is Reason.COLLECTIVE_FAILED and alive:
        first_exit = min((pod.exit.at for pod in pods if pod.exit and pod.exit.at), default=None)
        if disruption := next((pod.disruption for pod in alive if pod.disruption), None):
            return disruption
        if first_exit and now < first_exit + ROOT_CAUSE_WAIT:
            return None
    return cause
