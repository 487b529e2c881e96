"""The record of a new attempt: its name, its launcher and its queue."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from trainmaster.api.job import TrainingJob
from trainmaster.api.placement import Launcher
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.site import QUEUE_LABEL
from trainmaster.api.spec import Spec
from trainmaster.api.status import Attempt, Status
from trainmaster.planning.verdict import Verdict
from trainmaster.reconcile.model import Cluster
from trainmaster.rendering.devices import find_devices
from trainmaster.rendering.kueue import queue_digest
from trainmaster.rendering.launchers import LAUNCHERS, WITHOUT_A_QUEUE
from trainmaster.rendering.names import child_name
from trainmaster.rendering.namespace import Namespace


def next_status(job: TrainingJob, cluster: Cluster, status: Status, verdict: Verdict) -> Status:
    """Enough of it to render the next attempt."""
    return Status(plan=verdict.plan, attempts=[new_attempt(job, status, cluster, datetime.min)])


def new_attempt(job: TrainingJob, status: Status, cluster: Cluster, now: datetime) -> Attempt:
    last, resources = status.last_training, spec_on_devices(job.spec, cluster.namespace).resources
    number = last.number + 1 if last else 1
    last = status.last_attempt
    # Tries that let go of their nodes share one startTimeout.
    waiting_since = (
        last.admitted_at if last and last.reason == Reason.PARTIAL_START and status.phase != "Suspended" else None
    )
    launcher = LAUNCHERS[_choose_launcher(job, cluster)]
    return Attempt(
        number=number,
        name=child_name(job.metadata, number, launcher.longest_name),
        launcher=launcher.name,
        nodes=resources.nodes,
        gpus=resources.gpus,
        spec_digest=job.spec.pod_digest(),
        output=job.spec.output.location,
        queue=queue_of(job, cluster),
        queue_digest=queue_digest(job.metadata),
        created_at=now,
        admitted_at=waiting_since or now,
    )


def spec_on_devices(spec: Spec, namespace: Namespace) -> Spec:
    with reading_the_pod_template():
        return find_devices(spec, namespace).spec


@contextmanager
def reading_the_pod_template() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, StopIteration) as error:
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.podTemplate.spec: not shaped like a pod's spec ({type(error).__name__}: {str(error)[:200]}). "
            "Containers, volumes and variables each need a name, and mounts a name and a mountPath.",
        ) from error


def queue_of(job: TrainingJob, cluster: Cluster) -> str | None:
    return job.metadata.labels.get(QUEUE_LABEL) or cluster.namespace.default_queue


def is_queued(job: TrainingJob, cluster: Cluster) -> bool:
    return cluster.namespace.has_kueue and queue_of(job, cluster) is not None


def _choose_launcher(job: TrainingJob, cluster: Cluster) -> Launcher:
    if (stated := job.spec.run_policy.launcher) != "auto":
        if is_queued(job, cluster):
            LAUNCHERS[stated].check_queued(job.spec)
        return stated
    if is_queued(job, cluster):
        return cluster.namespace.queue.launcher
    return next(name for name in WITHOUT_A_QUEUE if name in cluster.launchers)
