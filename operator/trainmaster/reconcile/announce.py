"""Conditions and events, both derived from status alone."""

from datetime import datetime
from typing import Literal

from trainmaster.api.reasons import Reason, Retry
from trainmaster.api.status import Condition, Preparation, RefusedEdit, Status
from trainmaster.reconcile.model import Event

Truth = Literal["True", "False", "Unknown"]
_ORDINARY_WAITS = ("WaitingForPods", "WaitingForOldPods")


def conditions(status: Status, now: datetime) -> list[Condition]:
    phase = status.phase
    truths: dict[str, Truth] = {
        # A GitOps tool must not wait days for a job that is doing what it was asked to.
        "Ready": "True" if phase in ("Running", "Succeeded", "Suspended") else "False",
        "Succeeded": "True" if phase == "Succeeded" else "False" if phase == "Failed" else "Unknown",
        "Reconciling": "True" if phase in ("Pending", "Queued", "Starting", "Restarting") else "False",
        "Stalled": "True" if phase == "Failed" else "False",
    }
    words = dict.fromkeys(truths, (status.reason, status.message))
    if (refused := status.refused_edit) and phase != "Failed":
        # What is applied is not what runs, which a GitOps tool must show as a failure.
        truths |= {"Ready": "False", "Reconciling": "False", "Stalled": "True"}
        words |= dict.fromkeys(("Ready", "Reconciling", "Stalled"), ("EditRefused", _refusal(refused)))
    since = {(condition.type, condition.status): condition.last_transition_time for condition in status.conditions}
    return [
        Condition(
            type=kind,
            status=truth,
            reason=words[kind][0],
            message=words[kind][1],
            observed_generation=status.observed_generation,
            last_transition_time=since.get((kind, truth), now),
        )
        for kind, truth in truths.items()
    ]


def _refusal(edit: RefusedEdit) -> str:
    return f"The edit was refused, and the last good spec stays in force. {edit.reason}: {edit.message}"


def events(before: Status, after: Status) -> tuple[Event, ...]:
    found = []
    last = after.last_attempt
    title = f"{'Preparation' if isinstance(last, Preparation) else 'Attempt'} {last and last.number}"
    if last and not before.live_attempt and after.live_attempt:
        found.append(Event("AttemptCreated", f"{title} runs as {last.launcher} {last.name}."))
    if last and before.last_attempt and last.restarts > before.last_attempt.restarts:
        found.append(
            Event("RestartedInPlace", f"The ranks start again in their pods. {last.last_restart}", warning=True)
        )
    if last and before.live_attempt and (last.requeues or 0) > (before.live_attempt.requeues or 0):
        found.append(Event(Reason.PREEMPTED.value, "The queue took the job back. It saves, and keeps its place."))
    if last and last.reason and before.live_attempt and not after.finished:
        fault = Reason(last.reason).retry is not Retry.FREE and last.reason != Reason.PREPARED
        found.append(Event(last.reason, f"{title} ended: {last.message}", warning=fault))
    elif (before.phase, before.reason) != (after.phase, after.reason) and after.reason not in _ORDINARY_WAITS:
        found.append(
            Event(
                after.reason,
                after.message,
                warning=after.phase in ("Failed", "Pending", "Starting")
                and after.reason not in ("Preparing", "WaitingForJob"),
            )
        )
    if (
        after.checkpoints
        and (latest := after.checkpoints.latest)
        and latest != (before.checkpoints and before.checkpoints.latest)
    ):
        found.append(Event("CheckpointSaved", f"Step {latest.step} is saved in {latest.location}."))
    if after.refused_edit and after.refused_edit != before.refused_edit:
        found.append(Event("EditRefused", _refusal(after.refused_edit), warning=True))
    for source in (each for each in after.sources or () if each.outdated and each not in (before.sources or ())):
        words = (
            f"TrainingJob {source.job} has been trained again. To use that result, give output.location a new folder."
        )
        found.append(Event("SourceRetrained", words, warning=True))
    if after.not_prepared and after.not_prepared != before.not_prepared:
        found.append(Event("NotPrepared", after.not_prepared, warning=True))
    new_warnings = [text for text in after.warnings or () if text not in (before.warnings or ())]
    return (*found, *(Event("TrainerWarning", text, warning=True) for text in new_warnings))
