"""Creates, deletes and looks at a job's children and pods."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Reason
from trainmaster.api.status import Status
from trainmaster.controller.cache import Entry
from trainmaster.controller.cluster_reader import ClusterReader, without_values
from trainmaster.controller.observe import read_child, read_pod
from trainmaster.reconcile.admission import admit_job
from trainmaster.reconcile.attempts import next_status
from trainmaster.reconcile.model import Child, Cluster, Observed, Obstacle, Pod
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.gangs import GANGS, group_name
from trainmaster.rendering.launchers import LAUNCHERS, launcher_of
from trainmaster.rendering.names import NODES_ANNOTATION, UID_LABEL
from trainmaster.rendering.pod import TrainerImage

CHILD_RESOURCES = {name: api.resource_of(each.api_version, each.kind) for name, each in LAUNCHERS.items()}
_SLOW_START = timedelta(seconds=3)
_NO_CONTROLLER = timedelta(seconds=30)
_PODS_ASKED_ABOUT = 4  # in one reconcile, since each costs a request. The others' turn comes as these start


def create(kube: api.Kube, body: Json, dry_run: bool = False) -> Json | Obstacle | None:
    """None if it was there already."""
    if (launcher := launcher_of(body)) and (job := launcher.job_within(body)):
        answer = create(kube, job, dry_run=True)
        # Only the API server's own validation counts. A policy may hold for our Jobs, and not for the controller's.
        if isinstance(answer, Obstacle) and f'"{job["metadata"]["name"]}" is invalid' in answer.message:
            return answer
    try:
        return kube.create(api.resource_of(body["apiVersion"], body["kind"]), body, dry_run)
    except api.NETWORK_ERRORS as error:
        words = f"The API server did not answer ({type(error).__name__}); a webhook may be holding it up."
        return Obstacle("ChildRefused", f"The {body['kind']} could not be created. {words}")
    except api.ApiError as error:  # a webhook that is down gives a 500
        reason = Reason.INVALID_SPEC.value if error.status in (400, 422) else "ChildRefused"
        return Obstacle(reason, f"The cluster refused the {body['kind']}: {without_values(error.message)}")


def why_invalid(
    kube: api.Kube, job: TrainingJob, status: Status, cluster: Cluster, image: TrainerImage
) -> Obstacle | None:
    """By a dry run of its next child. A quota's refusal does not count: it may pass once the old pods are gone."""
    trial = next_status(job, cluster, status, admit_job(job, cluster, status))
    answer = create(kube, render_attempt(job, trial, image, cluster.namespace)[-1], dry_run=True)
    return answer if isinstance(answer, Obstacle) and answer.reason == Reason.INVALID_SPEC else None


def delete(kube: api.Kube, namespace: str, child: Child) -> None:
    if LAUNCHERS[child.launcher].needs_service:
        kube.delete(api.SERVICES, namespace, child.name)
    for gang in (gang for kind, gang in GANGS.items() if kind == child.gang_scheduler):
        kube.delete(api.resource_of(gang.api_version, "PodGroup"), namespace, group_name(child.name))
    kube.delete(CHILD_RESOURCES[child.launcher], namespace, child.name, child.uid)


def tell_size(kube: api.Kube, namespace: str, pods: Iterable[Pod], nodes: int) -> None:
    for pod in pods:
        kube.annotate(api.PODS, namespace, pod.name, pod.uid, {NODES_ANNOTATION: str(nodes)})


def refresh(kube: api.Kube, body: Json, entry: Entry) -> list[str]:
    namespace, selector = body["metadata"]["namespace"], f"{UID_LABEL}={body['metadata']['uid']}"
    if not any(body.get("status", {}).get(key) for key in ("attempts", "preparation")):
        return []  # an attempt is recorded before its child exists
    # Pods first, so that the suspension which took one away is never missed.
    pods = {pod.uid: pod for pod in map(read_pod, kube.find(api.PODS, namespace, labelSelector=selector))}
    bodies = [
        child
        for resource in CHILD_RESOURCES.values()
        for child in kube.find(resource, namespace, labelSelector=selector)
    ]
    children = {child.uid: child for child in map(read_child, bodies)}
    stale = [uid for uid in (*entry.children, *entry.pods) if uid not in children and uid not in pods]
    entry.children = children
    entry.pods = {uid: replace(pod, gone=True) for uid, pod in entry.pods.items()} | pods
    return stale


def observe(reader: ClusterReader, body: Json, status: Status, entry: Entry, now: datetime) -> Observed:
    observed = Observed(tuple(entry.children.values()), tuple(entry.pods.values()))
    if not (attempt := status.live_attempt):
        return observed
    child, namespace = observed.child_of(attempt), body["metadata"]["namespace"]
    observed = replace(observed, report=entry.reports.get(attempt.key))
    if child is None:
        return replace(observed, refusal=entry.refusals.get(attempt.key))
    if child.suspended:
        return replace(observed, workload=reader.workload(namespace, child))
    pods = [pod for pod in observed.pods_of(attempt) if not pod.gone]
    if attempt.started_at or not attempt.admitted_at:
        return observed
    waited = now - max(attempt.admitted_at, attempt.created_at)
    if waited >= _SLOW_START:
        slow = [pod for pod in pods if pod.node and not (pod.started or pod.is_leaving)][:_PODS_ASKED_ABOUT]
        told = {pod.uid: reader.with_kubelets_words(namespace, pod) for pod in slow}
        observed = replace(observed, pods=tuple(told.get(pod.uid, pod) for pod in observed.pods))
    if len(pods) >= attempt.nodes:
        return observed
    refusal = reader.pod_refusal(namespace, child) if waited >= _SLOW_START else None
    launcher = LAUNCHERS[child.launcher]
    if not (refusal or pods) and waited >= _NO_CONTROLLER and launcher.controller:
        words = f"{launcher.kind} {child.name} has no pods. Check that {launcher.controller} runs, and its log."
        refusal = Obstacle("NoPods", words)
    return replace(observed, refusal=refusal)
