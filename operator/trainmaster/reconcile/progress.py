"""Describes a live attempt, and carries its trainer's findings into status."""

from datetime import datetime

from trainmaster.api.report import Report, TrainerStatus
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.reconcile.model import Child, Observed, Obstacle, Pod, State
from trainmaster.reconcile.outcomes import pods_digest

_MOST_RESTARTS = 10**9  # a report is not trusted, and a sum of them must stay an integer to Kubernetes
_STAGES = {
    "Connecting": "The ranks are connecting to each other.",
    "Downloading": "Fetching the model.",
    "PreparingData": "Reading and tokenizing the data.",
    "LoadingModel": "Loading the weights.",
    "Exporting": "Writing the model.",
    "Evaluating": "Answering held-out rows.",
    "Publishing": "Uploading the result.",
}


def absorb(status: Status, attempt: Attempt, report: Report | None, now: datetime) -> None:
    if report is None:
        return
    for name in TrainerStatus.model_fields:
        if (value := getattr(report, name)) is not None:
            setattr(status, name, value.model_copy() if name == "progress" else value)
    if attempt.started_at and not attempt.finished_at and report.stage_seconds and attempt.gpus:
        attempt.stage_seconds, attempt.cost_stage = report.stage_seconds, report.cost_stage
    if report.progress and report.progress.step != attempt.last_step:
        attempt.last_step, attempt.advanced_at = report.progress.step, now
    if attempt.restarts < report.restarts <= _MOST_RESTARTS and not isinstance(attempt, Preparation):
        status.restarts += report.restarts - attempt.restarts
        attempt.restarts, attempt.last_restart = report.restarts, report.last_restart


def last_report(pods: list[Pod]) -> Report | None:
    """Every node reports the same, but one may have been cut short."""
    reports = [pod.exit.outcome.report for pod in pods if pod.exit and pod.exit.outcome and pod.exit.outcome.report]
    return max(reports, key=_how_far, default=None)


def _how_far(report: Report) -> tuple[bool, int, int, int]:
    saved = report.checkpoints.latest.step if report.checkpoints and report.checkpoints.latest else -1
    return report.model is not None, report.restarts, report.progress.step if report.progress else -1, saved


def note_milestones(status: Status, attempt: Attempt, child: Child | None, pods: list[Pod], now: datetime) -> None:
    # Not worth a write of its own: until a pod starts, a child that vanishes can simply be made again.
    if child and not attempt.child_uid and (child.suspended or any(pod.started for pod in pods)):
        attempt.child_uid = child.uid
    if attempt.started_at:
        return
    attempt.admitted_at = None if child and child.suspended else attempt.admitted_at or now
    if attempt.admitted_at and sum(pod.started for pod in pods) >= attempt.nodes:
        attempt.started_at, attempt.pods_digest = now, pods_digest(pods)
        attempt.pods_created_at = min((pod.created_at for pod in pods if pod.created_at), default=None)
        attempt.child_generation = child.generation if child else None
        if attempt.requeues and not isinstance(attempt, Preparation):
            status.restarts, attempt.restarts = status.restarts + 1, 0


def start_obstacle(attempt: Attempt, pods: list[Pod], observed: Observed) -> Obstacle:
    if obstacle := next((pod.obstacle for pod in pods if pod.obstacle), None):
        return obstacle
    if observed.refusal and len(pods) < attempt.nodes:
        return observed.refusal
    started = sum(pod.started for pod in pods)
    return Obstacle("WaitingForPods", f"{started} of {attempt.nodes} pods have started.")


def describe(status: Status, attempt: Attempt, pods: list[Pod], observed: Observed) -> State:
    if not attempt.started_at:
        if not attempt.admitted_at:
            words = f" {observed.workload.message}" if observed.workload else ""
            return State("Queued", "Queued", f"Waiting for the queue to admit the job.{words}")
        obstacle = start_obstacle(attempt, pods, observed)
        return State("Starting", obstacle.reason, obstacle.message)
    if isinstance(attempt, Preparation):
        report = observed.report if observed.report and observed.report.stage != "Connecting" else None
        return State("Starting", "Preparing", f"Preparing without GPUs. {_doing(report)}".strip())
    if observed.report is None:
        if status.phase == "Running":
            return State(status.phase, status.reason, status.message)
        return State("Running", "Started", "All pods have started; the trainer has not reported yet.")
    stage, progress = observed.report.stage, observed.report.progress
    if stage == "Training":
        words = f"Step {progress.step} of {progress.max_steps}." if progress else "Training."
        if sweep := observed.report.sweep:
            words = f"Trial {sweep.running}, with {sweep.left} of {sweep.trials} left. {words}"
        if attempt.node_counts and attempt.nodes < attempt.node_counts[-1]:
            words += f" It has {attempt.nodes} of its {attempt.node_counts[-1]} nodes."
        return State("Running", stage, words)
    return State("Running", stage, _doing(observed.report))


def _doing(report: Report | None) -> str:
    if report is None:
        return ""
    rows = f" {report.rows_read:,} rows so far." if report.rows_read and report.stage == "PreparingData" else ""
    return _STAGES.get(report.stage, "Training.") + rows
