"""Drives the reconciler on this machine until the job ends."""

import threading
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Reason
from trainmaster.api.status import Status
from trainmaster.local.processes import LocalAttempt
from trainmaster.reconcile.attempts import spec_on_devices
from trainmaster.reconcile.model import Cluster, Decision, Observed, OtherJob
from trainmaster.reconcile.reconciler import reconcile
from trainmaster.rendering.launchers import LAUNCHERS
from trainmaster.rendering.namespace import Namespace

_TICK_SECONDS = 0.2


def _with_policy(job: TrainingJob, **changes: object) -> TrainingJob:
    policy = job.spec.run_policy.model_copy(update=changes)
    return job.model_copy(update={"spec": job.spec.model_copy(update={"run_policy": policy})})


def run_locally(
    job: TrainingJob,
    volumes: dict[str, str],
    show: Callable[[Decision], None],
    log: Callable[[str], None],
    interrupted: threading.Event,
    only_prepare: bool = False,
    others: dict[str, OtherJob] | None = None,
) -> Status:
    """Returns once the job has succeeded, failed or, after `interrupted` is set, saved and stopped.

    `others`: the jobs that it names, which have ended.
    """
    job = job.model_copy(update={"metadata": job.metadata.model_copy(update={"uid": str(uuid.uuid4())})})
    job = _with_policy(job, prepare="always", suspend=False) if only_prepare else job
    claims: dict[str, tuple[str, ...]] = dict.fromkeys(volumes, ("ReadWriteMany",))
    cluster = Cluster(frozenset(LAUNCHERS), claims, ephemeral_pods=False, namespace=Namespace(has_kueue=False))
    status, attempt = Status(), None
    try:
        while True:
            # Read before the pods are, so that the last reconcile has seen every pod's outcome.
            idle = attempt is None or attempt.ended
            observed = Observed(
                children=(attempt.child,) if attempt and not attempt.stopping else (),
                pods=attempt.pods() if attempt else (),
                report=attempt.report() if attempt and status.live_attempt else None,
                cluster=cluster,
                others=others or {},
            )
            decision = reconcile(
                _with_policy(job, suspend=True) if interrupted.is_set() else job, status, observed, datetime.now(UTC)
            )
            status = decision.status
            show(decision)
            if only_prepare and status.reason == Reason.PREPARED:
                return status
            if idle and (status.finished or status.phase == "Suspended"):
                return status
            if attempt and (decision.delete or status.phase == "Failed") and not attempt.stopping:
                attempt.stop()
            if decision.create and decision.job:
                if attempt:
                    attempt.close()
                placed = job.model_copy(update={"spec": spec_on_devices(decision.job.spec, cluster.namespace)})
                attempt = LocalAttempt(placed, status, volumes, log)
            time.sleep(_TICK_SECONDS)
    finally:
        if attempt:
            attempt.close()
