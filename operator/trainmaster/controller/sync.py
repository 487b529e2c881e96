"""Reconciles one job against the API server: observe, decide, store, act."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.site import Sites
from trainmaster.api.status import Status
from trainmaster.controller import revisions
from trainmaster.controller.cache import Entry
from trainmaster.controller.children import create, delete, observe, refresh, tell_size
from trainmaster.controller.cluster_reader import ClusterReader
from trainmaster.controller.deciding import Decider
from trainmaster.controller.events import EventRecorder
from trainmaster.controller.graph import JobGraph
from trainmaster.controller.observe import read_child
from trainmaster.controller.stale_job import renew_stale_job
from trainmaster.reconcile.model import Child, Decision, Obstacle
from trainmaster.reconcile.policy import Policy
from trainmaster.reconcile.reconciler import note_operator_error
from trainmaster.rendering.children import render_attempt, render_spares
from trainmaster.rendering.identity import identity_of
from trainmaster.rendering.pod import TrainerImage, pod_template


@dataclass
class SyncResult:
    job: Json | None  # as now stored; None if it is gone
    wake_at: datetime | None = None
    created: Child | None = None
    last_attempt: int | None = None  # its key
    refusals: dict[int, Obstacle] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)  # UIDs of cached children and pods that no longer exist


class Syncer:
    def __init__(
        self, kube: api.Kube, graph: JobGraph, default_image: TrainerImage, policy: Policy, sites: Sites
    ) -> None:
        self._kube, self._default_image = kube, default_image
        self._cluster_reader = ClusterReader(kube, policy, sites)
        self._decider = Decider(kube, graph, self._cluster_reader, sites, default_image)
        self._events = EventRecorder(kube)
        self._service_pool = ThreadPoolExecutor(4, thread_name_prefix="service")

    def sync(self, body: Json, entry: Entry, confirm: bool) -> SyncResult:
        try:
            return self._sync(body, entry, confirm)
        except (api.ApiError, *api.NETWORK_ERRORS):
            raise
        except Exception as error:
            with contextlib.suppress(Exception):  # the first error is the one to log
                self._report_error(body, error)
            # A future cannot carry every kind. With StopIteration it would never end, and its worker would be lost.
            raise RuntimeError("The reconcile failed") from error

    def _report_error(self, body: Json, error: Exception) -> None:
        before = Status.model_validate(body.get("status", {}))
        status = note_operator_error(before, body["metadata"]["generation"], error, datetime.now(UTC))
        if not (before.live_attempt or before.finished or status == before):
            self._kube.replace_status(api.TRAINING_JOBS, body, status.to_json())

    def _sync(self, body: Json, entry: Entry, confirm: bool) -> SyncResult:
        now = datetime.now(UTC).replace(microsecond=0)
        stale: list[str] = []
        if confirm:
            metadata = body["metadata"]
            live = self._kube.get(api.TRAINING_JOBS, metadata["namespace"], metadata["name"])
            if live is None or live["metadata"]["uid"] != metadata["uid"]:
                return SyncResult(None)
            body = live
            stale = refresh(self._kube, body, entry)
        if "deletionTimestamp" in body["metadata"]:
            return SyncResult(body)

        before = Status.model_validate(body.get("status", {}))
        observed = observe(self._cluster_reader, body, before, entry, now)
        decision = self._decider.decide(body, before, observed, now, may_read=confirm or not before.last_attempt)
        # Before the first attempt there is only the job itself to confirm, which the write's precondition does.
        if not confirm and before.last_attempt and _is_consequential(before, decision):
            return self._sync(body, entry, confirm=True)

        job, image = decision.job, self._default_image
        objects = render_attempt(job, decision.status, image, decision.namespace) if job and decision.create else []
        if job and decision.create:
            decision.status.pod_identity = identity_of(pod_template(job, decision.status, image, decision.namespace))
        # A Service or a PodGroup runs nothing, so unlike the child it need not wait until its attempt is recorded.
        early = [self._service_pool.submit(create, self._kube, each) for each in objects[:-1]]
        accepted = decision.status.accepted_digest
        if job and accepted == job.spec.pod_digest() and (accepted != before.accepted_digest or decision.create):
            revisions.keep(self._kube, body, job)
        if decision.status != before:
            stored = self._kube.replace_status(api.TRAINING_JOBS, body, decision.status.to_json())
            if stored is None:
                return (
                    SyncResult(body, wake_at=now + timedelta(seconds=1), stale=stale)
                    if confirm
                    else self._sync(body, entry, True)
                )
            body = stored
        if before.accepted_digest and before.accepted_digest != accepted:
            revisions.discard(self._kube, body, before.accepted_digest)
        last = decision.status.last_attempt
        result = SyncResult(body, decision.wake_at, last_attempt=last.key if last else None, stale=stale)
        for child in decision.delete:
            delete(self._kube, body["metadata"]["namespace"], child)
        if decision.create:
            refusals = [answer for future in early if isinstance(answer := future.result(), Obstacle)]
            made = refusals[0] if refusals else create(self._kube, objects[-1])
            if isinstance(made, Obstacle):
                result.refusals[decision.create.key] = made
            elif made:
                result.created = read_child(made)
            # A refusal may hold the time or a port, and so differ at every try.
            if made and not (
                isinstance(made, Obstacle) and observed.refusal and made.reason == observed.refusal.reason
            ):
                result.wake_at = now
        if job and decision.create_spares:
            spares = create(self._kube, render_spares(job, decision.status, image, decision.namespace))
            result.created = read_child(spares) if isinstance(spares, dict) else None
        if last:
            tell_size(self._kube, body["metadata"]["namespace"], decision.tell_size, last.nodes)
        if live_attempt := decision.status.live_attempt:
            renew_stale_job(self._kube, body["metadata"]["namespace"], live_attempt, observed, now)
        for event in decision.events:
            self._events.announce(body, event, now)
        return result


def _is_consequential(before: Status, decision: Decision) -> bool:
    ends_attempt = before.live_attempt is not None and decision.status.live_attempt is None
    return bool(decision.needs_cluster or decision.create or decision.delete or decision.tell_size or ends_attempt)
