"""Checks an edit before the attempt under way is stopped for it. A refused edit leaves the last good spec in force."""

import contextlib
import itertools

from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.identity import differences, run_settings
from trainmaster.api.job import TrainingJob
from trainmaster.api.manifest import validate_job
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import MAX_MESSAGE_LENGTH
from trainmaster.api.spec import POLICY_OF_PODS, Spec
from trainmaster.api.status import RefusedEdit, Status
from trainmaster.reconcile import admission, prerequisites, sources
from trainmaster.reconcile.model import Cluster, Observed, Obstacle, State

NOT_IN_STATUS = ("env", "podTemplate")
_MAY_PASS = ("ClaimNotFound", "LauncherUnavailable", "QueueRequired", *sources.REASONS)


def accept(status: Status, spec: Spec) -> None:
    status.accepted_spec = {key: value for key, value in spec.stated().items() if key not in NOT_IN_STATUS}
    status.accepted_digest = spec.pod_digest()


def accepted_digest(status: Status) -> str | None:
    """An older operator noted it in the attempt only."""
    return status.accepted_digest or (status.live_attempt.spec_digest if status.live_attempt else None)


def is_under_way(status: Status) -> bool:
    return bool(status.live_attempt or status.phase == "Restarting" or (status.refused_edit and not status.finished))


def refuse(status: Status, generation: int, obstacle: Obstacle) -> None:
    message = obstacle.message[:MAX_MESSAGE_LENGTH]
    status.refused_edit = RefusedEdit(generation=generation, reason=obstacle.reason, message=message)


def job_in_force(job: TrainingJob, status: Status, observed: Observed, hold: State | None) -> TrainingJob | None:
    """Notes its verdict in status. None if that depends on the cluster, which has not been read."""
    refused, generation, cluster = status.refused_edit, job.metadata.generation, observed.cluster
    if not (refused and refused.generation == generation and (status.finished or refused.reason not in _MAY_PASS)):
        is_edited = is_under_way(status) and accepted_digest(status) not in (None, job.spec.pod_digest())
        if hold and is_under_way(status) and status.accepted_spec:
            refuse(status, generation, Obstacle(hold.reason, hold.message))
        elif is_edited and cluster is None:
            return None
        elif is_edited and cluster and (obstacle := _obstacle(job, status, cluster)):
            refuse(status, generation, obstacle)
        else:
            status.refused_edit = None
            if is_edited or (status.live_attempt and not status.accepted_spec):
                accept(status, job.spec)
            return job
    return last_good_job(job.stated(), status, observed.accepted_pod) or job


def last_good_job(document: Json, status: Status, accepted_pod: Json | None = None) -> TrainingJob | None:
    """With the present runPolicy, so that it can still be suspended.

    Its digest is the accepted one, unless the edit has changed env or podTemplate and `accepted_pod` is not given.
    """
    if status.accepted_spec is None:
        return None
    stated, kept = document["spec"], status.accepted_spec
    policy = {key: value for key, value in stated.get("runPolicy", {}).items() if key not in POLICY_OF_PODS}
    policy |= {key: value for key, value in kept.get("runPolicy", {}).items() if key in POLICY_OF_PODS}
    job = None
    for values in itertools.product(*(((accepted_pod or stated).get(key), None) for key in NOT_IN_STATUS)):
        spec = kept | {"runPolicy": policy} | dict(zip(NOT_IN_STATUS, values, strict=True))
        with contextlib.suppress(InvalidManifest):
            job = validate_job(document | {"spec": spec})
            if job.spec.pod_digest() == status.accepted_digest:
                break
    return job


def _obstacle(job: TrainingJob, status: Status, cluster: Cluster) -> Obstacle | None:
    try:
        admission.admit_job(job, cluster, status)
        if last_good := last_good_job(job.stated(), status):
            _check_same_run(last_good.spec, job.spec, status)
    except Failure as failure:
        return Obstacle(failure.reason.value, failure.message)
    return prerequisites.missing_prerequisite(job, cluster) or cluster.child_refusal


def _check_same_run(before: Spec, after: Spec, status: Status) -> None:
    """As the trainer would, as far as the two specs tell."""
    will_have_saved = status.checkpoints or (status.progress and status.progress.step and before.checkpoints.enabled)
    if before.output.location != after.output.location or not will_have_saved:
        return
    old, new = run_settings(before), run_settings(after)
    hub_ids = [spec.model.source.rstrip("/") for spec in (before, after) if spec.model.source]
    pairs = {
        "parallelism.engine": (status.plan and status.plan.engine, after.parallelism.engine),
        "training.sequenceLength": (before.training.sequence_length, after.training.sequence_length),
        "model.source": hub_ids if [name[:5] for name in hub_ids] == ["hf://"] * 2 else (None, None),
    }
    for key, pair in pairs.items():
        if all(pair):
            old[key], new[key] = pair
    if changed := differences(old, new):
        raise Failure(
            Reason.OUTPUT_CONFLICT,
            f"{after.output.location} holds a different run: {changed}. "
            "Undo the change, or give output.location a new folder.",
        )
