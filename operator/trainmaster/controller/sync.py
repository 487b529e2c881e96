"""One pass over one job against the API server: observe, decide, store, act."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.job import TrainingJob
from trainmaster.api.manifest import validate_job
from trainmaster.api.reasons import Reason
from trainmaster.api.site import QUEUE_LABEL, Sites
from trainmaster.api.status import Status
from trainmaster.controller.cache import Entry
from trainmaster.controller.cluster_reader import ClusterReader, without_values
from trainmaster.controller.events import EventRecorder
from trainmaster.controller.observe import read_child, read_pod
from trainmaster.reconcile.admission import admit_job, next_status
from trainmaster.reconcile.edits import accepted_digest, last_good_job
from trainmaster.reconcile.model import Child, Cluster, Decision, Observed, Obstacle
from trainmaster.reconcile.policy import Policy
from trainmaster.reconcile.reconciler import note_operator_error, reconcile, refuse_unreadable
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.gangs import GANGS, group_name
from trainmaster.rendering.names import UID_LABEL
from trainmaster.rendering.pod import TrainerImage

_SLOW_START = timedelta(seconds=3)
_NO_CONTROLLER = timedelta(seconds=30)
_PODS_ASKED_ABOUT = 4  # in one pass, since each costs a request. The others' turn comes as these start


@dataclass
class PassResult:
    job: Json | None  # as now stored; None if it is gone
    wake_at: datetime | None = None
    created: Child | None = None
    last_attempt: int | None = None  # its key
    refusals: dict[int, Obstacle] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)  # UIDs of cached children and pods that no longer exist


class Syncer:
    def __init__(self, kube: api.Kube, default_image: TrainerImage, policy: Policy, sites: Sites) -> None:
        self._kube, self._sites = kube, sites
        self._default_image = default_image
        self._cluster_reader = ClusterReader(kube, policy, sites)
        self._events = EventRecorder(kube)
        self._service_pool = ThreadPoolExecutor(4, thread_name_prefix="service")

    def sync(self, body: Json, entry: Entry, confirm: bool) -> PassResult:
        try:
            return self._sync(body, entry, confirm)
        except (api.ApiError, *api.NETWORK_ERRORS):
            raise
        except Exception as error:
            with contextlib.suppress(Exception):  # the first error is the one to log
                self._report_error(body, error)
            # A future cannot carry every kind. With StopIteration it would never end, and its worker would be lost.
            raise RuntimeError("The pass failed") from error

    def _report_error(self, body: Json, error: Exception) -> None:
        before = Status.model_validate(body.get("status", {}))
        status = note_operator_error(before, body["metadata"]["generation"], error, datetime.now(UTC))
        if not (before.live_attempt or before.finished or status == before):
            self._kube.replace_status(api.TRAINING_JOBS, body, status.to_json())

    def _sync(self, body: Json, entry: Entry, confirm: bool) -> PassResult:
        now = datetime.now(UTC).replace(microsecond=0)
        stale: list[str] = []
        if confirm:
            metadata = body["metadata"]
            live = self._kube.get(api.TRAINING_JOBS, metadata["namespace"], metadata["name"])
            if live is None or live["metadata"]["uid"] != metadata["uid"]:
                return PassResult(None)
            body = live
            stale = self._refresh(body, entry)
        if "deletionTimestamp" in body["metadata"]:
            return PassResult(body)

        before = Status.model_validate(body.get("status", {}))
        observed = self._observe(body, before, entry, now)
        decision = self._decide(body, before, observed, now, may_read=confirm or not before.last_attempt)
        # Before the first attempt there is only the job itself to confirm, which the write's precondition does.
        if not confirm and before.last_attempt and _is_consequential(before, decision):
            return self._sync(body, entry, confirm=True)

        job, image = decision.job, self._default_image
        objects = render_attempt(job, decision.status, image, decision.namespace) if job and decision.create else []
        # A Service or a PodGroup runs nothing, so unlike the child it need not wait until its attempt is recorded.
        early = [self._service_pool.submit(self._create, each) for each in objects[:-1]]
        if decision.status != before:
            stored = self._kube.replace_status(api.TRAINING_JOBS, body, decision.status.to_json())
            if stored is None:
                return (
                    PassResult(body, wake_at=now + timedelta(seconds=1), stale=stale)
                    if confirm
                    else self._sync(body, entry, True)
                )
            body = stored
        last = decision.status.last_attempt
        result = PassResult(body, decision.wake_at, last_attempt=last.key if last else None, stale=stale)
        for child in decision.delete:
            self._delete(body["metadata"]["namespace"], child)
        if decision.create:
            refusals = [answer for future in early if isinstance(answer := future.result(), Obstacle)]
            made = refusals[0] if refusals else self._create(objects[-1])
            if isinstance(made, Obstacle):
                result.refusals[decision.create.key] = made
            elif made:
                result.created = read_child(made)
            # A refusal may hold the time or a port, and so differ at every try.
            if made and not (
                isinstance(made, Obstacle) and observed.refusal and made.reason == observed.refusal.reason
            ):
                result.wake_at = now
        for event in decision.events:
            self._events.announce(body, event, now)
        return result

    def _decide(self, body: Json, before: Status, observed: Observed, now: datetime, may_read: bool) -> Decision:
        document = {key: body[key] for key in ("apiVersion", "kind", "metadata", "spec")}
        site = self._sites.of(body["metadata"]["namespace"])
        try:
            decide = partial(reconcile, job := site.with_defaults(validate_job(document)), before)
        except InvalidManifest as problems:
            decide, job = partial(refuse_unreadable, document, before, str(problems)), None
        decision = decide(observed, now)
        if not (decision.needs_cluster and may_read):
            return decision
        specs = [each.spec for each in (job, last_good_job(document, before)) if each]
        queue = body["metadata"].get("labels", {}).get(QUEUE_LABEL) or site.queue
        cluster = self._cluster_reader.cluster(body["metadata"]["namespace"], specs, queue)
        decision = decide(replace(observed, cluster=cluster), now)
        if job and before.live_attempt and accepted_digest(decision.status) not in (None, accepted_digest(before)):
            cluster = replace(cluster, child_refusal=self._try_child(job, before, cluster))
            return decide(replace(observed, cluster=cluster), now) if cluster.child_refusal else decision
        return decision

    def _try_child(self, job: TrainingJob, status: Status, cluster: Cluster) -> Obstacle | None:
        """Only the API server knows all that a pod may hold. A quota's refusal may pass once the old pods are gone."""
        trial = next_status(job, cluster, status, admit_job(job, cluster, status))
        answer = self._create(render_attempt(job, trial, self._default_image, cluster.namespace)[-1], dry_run=True)
        return answer if isinstance(answer, Obstacle) and answer.reason == Reason.INVALID_SPEC else None

    def _refresh(self, body: Json, entry: Entry) -> list[str]:
        namespace, selector = body["metadata"]["namespace"], f"{UID_LABEL}={body['metadata']['uid']}"
        if not any(body.get("status", {}).get(key) for key in ("attempts", "preparation")):
            return []  # an attempt is recorded before its child exists
        # Pods first, so that the suspension which took one away is never missed.
        pods = {pod.uid: pod for pod in map(read_pod, self._kube.find(api.PODS, namespace, labelSelector=selector))}
        bodies = [
            child
            for resource in (api.JOBS, api.PYTORCH_JOBS)
            for child in self._kube.find(resource, namespace, labelSelector=selector)
        ]
        children = {child.uid: child for child in map(read_child, bodies)}
        stale = [uid for uid in (*entry.children, *entry.pods) if uid not in children and uid not in pods]
        entry.children = children
        entry.pods = {uid: replace(pod, gone=True) for uid, pod in entry.pods.items()} | pods
        return stale

    def _observe(self, body: Json, status: Status, entry: Entry, now: datetime) -> Observed:
        observed = Observed(tuple(entry.children.values()), tuple(entry.pods.values()))
        if not (attempt := status.live_attempt):
            return observed
        child, namespace = observed.child_of(attempt), body["metadata"]["namespace"]
        observed = replace(observed, report=entry.reports.get(attempt.key))
        if child is None:
            return replace(observed, refusal=entry.refusals.get(attempt.key))
        if child.suspended:
            return replace(observed, workload=self._cluster_reader.workload(namespace, child))
        pods = [pod for pod in observed.pods_of(attempt) if not pod.gone]
        if attempt.started_at or not attempt.admitted_at:
            return observed
        waited = now - max(attempt.admitted_at, attempt.created_at)
        if waited >= _SLOW_START:
            slow = [pod for pod in pods if pod.node and not (pod.started or pod.is_leaving)][:_PODS_ASKED_ABOUT]
            told = {pod.uid: self._cluster_reader.with_kubelets_words(namespace, pod) for pod in slow}
            observed = replace(observed, pods=tuple(told.get(pod.uid, pod) for pod in observed.pods))
        if len(pods) >= attempt.nodes:
            return observed
        refusal = self._cluster_reader.pod_refusal(namespace, child) if waited >= _SLOW_START else None
        if not (refusal or pods) and waited >= _NO_CONTROLLER and child.launcher == "pytorchjob":
            words = f"PyTorchJob {child.name} has no pods. Check that Kubeflow's training operator runs, and its log."
            refusal = Obstacle("NoPods", words)
        return replace(observed, refusal=refusal)

    def _create(self, body: Json, dry_run: bool = False) -> Json | Obstacle | None:
        """None if it was there already."""
        try:
            return self._kube.create(api.resource_of(body["apiVersion"], body["kind"]), body, dry_run)
        except api.NETWORK_ERRORS as error:
            words = f"The API server did not answer ({type(error).__name__}); a webhook may be holding it up."
            return Obstacle("ChildRefused", f"The {body['kind']} could not be created. {words}")
        except api.ApiError as error:  # a webhook that is down gives a 500
            reason = Reason.INVALID_SPEC.value if error.status in (400, 422) else "ChildRefused"
            return Obstacle(reason, f"The cluster refused the {body['kind']}: {without_values(error.message)}")

    def _delete(self, namespace: str, child: Child) -> None:
        if child.launcher == "job":
            self._kube.delete(api.SERVICES, namespace, child.name)
        for gang in (gang for kind, gang in GANGS.items() if kind == child.gang_scheduler):
            self._kube.delete(api.resource_of(gang.api_version, "PodGroup"), namespace, group_name(child.name))
        self._kube.delete(api.JOBS if child.launcher == "job" else api.PYTORCH_JOBS, namespace, child.name, child.uid)


def _is_consequential(before: Status, decision: Decision) -> bool:
    ends_attempt = before.live_attempt is not None and decision.status.live_attempt is None
    return bool(decision.needs_cluster or decision.create or decision.delete or ends_attempt)
