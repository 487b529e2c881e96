"""A cluster in a few lists, on a clock that the test turns."""

import itertools
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from tests.support.jobs import job, merged
from trainmaster.api.report import Outcome
from trainmaster.api.status import Status
from trainmaster.reconcile.model import Child, Cluster, Exit, Observed, Pod
from trainmaster.reconcile.reconciler import reconcile

SHARED = ("ReadWriteMany",)


class Simulation:
    def __init__(self, cluster=None, **changes):
        self.changes = merged({"resources": {"nodes": 2}, "runPolicy": {"prepare": "never"}}, changes)
        self.job = job(**self.changes)
        self.cluster = cluster or Cluster(claims={"data": SHARED, "models": SHARED})
        self.now = datetime(2026, 1, 1, tzinfo=UTC)
        self.status = Status()
        self.children, self.pods, self.events = [], [], []
        self.report = self.refusal = self.workload = self.accepted_pod = None
        self.others = {}
        self._uids = map(str, itertools.count())

    def change_spec(self, **changes):
        self.changes = merged(self.changes, changes)
        labels, self.job = self.job.metadata.labels, job(generation=self.job.metadata.generation + 1, **self.changes)
        self.job.metadata.labels = labels
        return self

    def edit(self, **changes):
        return self.change_spec(**changes).settle()

    def decide(self, act=True):
        """Without `act`, the operator dies between its status write and its actions."""
        observed = Observed(
            tuple(self.children),
            tuple(self.pods),
            self.report,
            self.refusal,
            self.cluster,
            self.workload,
            self.others,
            self.accepted_pod,
        )
        decision = reconcile(self.job, self.status, observed, self.now)
        self.status = Status.model_validate(decision.status.to_json())  # nothing else survives a pass
        self.events += decision.events
        for child in decision.delete if act else ():
            self.children.remove(child)
            deadline = self.now + timedelta(minutes=2)
            self.pods = [
                replace(pod, delete_by=pod.delete_by or deadline) if pod.attempt == child.attempt else pod
                for pod in self.pods
            ]
        if act and (attempt := decision.create) and not self.refusal and not observed.child_of(attempt):
            self.children.append(Child(attempt.name, next(self._uids), attempt.key, attempt.launcher))
            self._make_pods(attempt)
        if act and decision.create_spares:
            live = self.status.last_attempt
            self.children.insert(0, Child("spares", next(self._uids), live.spare_key, "job"))
            missing = range(live.node_counts[-1] - live.nodes)
            self.pods += [Pod(f"spare-{rank}", next(self._uids), live.spare_key, rank) for rank in missing]
        return decision

    def _make_pods(self, attempt):
        self.report = None
        for rank in range(attempt.nodes):
            self.pods.append(Pod(f"pod-{rank}", next(self._uids), attempt.key, rank, created_at=self.now))

    def suspend_child(self):
        """As a queue does. The launcher then deletes the pods."""
        self.change_child(suspended=True, generation=self.children[-1].generation + 1)
        grace = self.now + timedelta(minutes=2)
        self.pods = [
            replace(pod, delete_by=pod.delete_by or grace, gone=pod.gone or not pod.started) for pod in self.pods
        ]
        return self

    def resume_child(self):
        """The old pods go first, as both launchers see to."""
        self.now += timedelta(seconds=1)
        self.pods = [replace(pod, gone=True) for pod in self.pods]
        self.change_child(suspended=False, generation=self.children[-1].generation + 1)
        self._make_pods(self.status.last_attempt)
        return self

    def settle(self, seconds=0):
        self.now += timedelta(seconds=seconds)
        for _ in range(10):
            before = (self.status, list(self.children))
            self.decide()
            if before == (self.status, self.children):
                return self
        raise AssertionError("the reconciler does not come to rest")

    def change_pods(self, *ranks, **fields):
        number = self.status.last_attempt.key
        newest = {pod.node_rank: pod for pod in self.pods if pod.attempt == number and pod.node_rank in ranks}
        self.pods = [replace(pod, **fields) if pod in newest.values() else pod for pod in self.pods]
        return self

    def change_child(self, **fields):
        self.children[-1] = replace(self.children[-1], **fields)
        return self

    def start(self):
        return self.settle().change_pods(0, 1, started=True).settle()

    def end(self, *ranks, reason=None, code=1, report=None, **fields):
        outcome = Outcome(reason=reason, message=f"Said {reason}.", report=report) if reason else None
        return self.change_pods(*ranks, started=True, exit=Exit(code, self.now, outcome, **fields))

    @property
    def state(self):
        return self.status.phase, self.status.reason

    @property
    def reasons(self):
        return [attempt.reason for attempt in self.status.attempts]
