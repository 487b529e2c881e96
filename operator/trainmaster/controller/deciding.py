"""Asks the reconciler, and reads the cluster for it only when its answer depends on that."""

from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.manifest import validate_job
from trainmaster.api.site import QUEUE_LABEL, Sites
from trainmaster.api.status import Status
from trainmaster.controller import revisions
from trainmaster.controller.children import why_invalid
from trainmaster.controller.cluster_reader import ClusterReader
from trainmaster.controller.graph import JobGraph
from trainmaster.reconcile.edits import accepted_digest, last_good_job
from trainmaster.reconcile.model import Decision, Observed
from trainmaster.reconcile.reconciler import reconcile, refuse_unreadable
from trainmaster.reconcile.sources import resolve
from trainmaster.rendering.pod import TrainerImage


@dataclass(frozen=True)
class Decider:
    kube: api.Kube
    graph: JobGraph
    reader: ClusterReader
    sites: Sites
    default_image: TrainerImage

    def decide(self, body: Json, before: Status, observed: Observed, now: datetime, may_read: bool) -> Decision:
        document = {key: body[key] for key in ("apiVersion", "kind", "metadata", "spec")}
        site = self.sites.of(body["metadata"]["namespace"])
        observed = replace(
            observed, others=self.graph.others_of(body), accepted_pod=revisions.read(self.kube, body, before)
        )
        try:
            decide = partial(reconcile, job := site.with_defaults(validate_job(document)), before)
        except InvalidManifest as problems:
            decide, job = partial(refuse_unreadable, document, before, str(problems)), None
        decision = decide(observed, now)
        if not (decision.needs_cluster and may_read):
            return decision
        job = job and resolve(job, before, observed.others).job
        specs = [each.spec for each in (job, last_good_job(document, before, observed.accepted_pod)) if each]
        queue = body["metadata"].get("labels", {}).get(QUEUE_LABEL) or site.queue
        cluster = self.reader.cluster(body["metadata"]["namespace"], specs, queue)
        decision = decide(replace(observed, cluster=cluster), now)
        if job and before.live_attempt and accepted_digest(decision.status) not in (None, accepted_digest(before)):
            cluster = replace(cluster, child_refusal=why_invalid(self.kube, job, before, cluster, self.default_image))
            return decide(replace(observed, cluster=cluster), now) if cluster.child_refusal else decision
        return decision
