"""Renews the Job within a child that a queue has taken back.

On resuming that Job, the child's controller adds the new flavor's node labels to the last one's, and no node may have
both. It makes a deleted Job anew from the child as that now is, so the child keeps its place in the queue.
"""

from datetime import datetime

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.status import Attempt
from trainmaster.controller.children import CHILD_RESOURCES
from trainmaster.reconcile.model import Observed
from trainmaster.rendering.launchers import LAUNCHERS

_FIRST_ADMISSION = 2  # a child's generation


def renew_stale_job(kube: api.Kube, namespace: str, attempt: Attempt, observed: Observed, now: datetime) -> None:
    child, launcher = observed.child_of(attempt), LAUNCHERS[attempt.launcher]
    if not (launcher.makes_a_job and child and child.generation > _FIRST_ADMISSION) or attempt.started_at:
        return
    if any(pod.started and pod.is_alive(now) for pod in observed.pods_of(attempt)):
        return  # a new Job would not wait for pods that are still saving
    # The Job first, so that the child is no older than it.
    jobs = kube.find(api.JOBS, namespace, fieldSelector=f"metadata.name={launcher.pod_owner(child.name)}")
    children = kube.find(CHILD_RESOURCES[launcher.name], namespace, fieldSelector=f"metadata.name={child.name}")
    if not (jobs and children and (wanted := launcher.job_within(children[0]))):
        return
    metadata = jobs[0]["metadata"]
    # A Job that was never changed has its other labels from a webhook, and so would the next.
    if metadata["generation"] > 1 and _node_labels(jobs[0]) - _node_labels(wanted):
        kube.delete(api.JOBS, namespace, metadata["name"], metadata["uid"])


def _node_labels(job: Json) -> set[str]:
    return set(job["spec"]["template"]["spec"].get("nodeSelector", {}))
