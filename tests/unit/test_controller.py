"""The real controller, with a dictionary for the API server. tests/cluster has the same with a real one."""

import asyncio
import json

from tests.support.any_job import any_jobs
from tests.support.jobs import manifest
from trainmaster import kube
from trainmaster.api.report import Report
from trainmaster.controller import deciding, service
from trainmaster.controller.cache import Entry
from trainmaster.controller.metrics import JobCollector
from trainmaster.reconcile.model import Pod
from trainmaster.reconcile.policy import Policy
from trainmaster.rendering.pod import TrainerImage

SETTINGS = service.Settings(TrainerImage(), Policy(), None, (), 5, 0, 0, "")


class Server:
    def __init__(self):
        self.statuses = {}

    def get(self, resource, namespace, name):
        return {"spec": {"accessModes": ["ReadWriteMany"]}} if resource == kube.CLAIMS else None

    def find(self, resource, namespace, **selectors):
        return []

    def serves(self, _):
        return False

    def create(self, resource, body, dry_run=False):
        return body | {"metadata": body["metadata"] | {"uid": "child"}}

    def replace_status(self, resource, body, status):
        self.statuses[body["metadata"]["name"]] = status
        version = body["metadata"]["resourceVersion"] + 1
        return body | {"status": status, "metadata": body["metadata"] | {"resourceVersion": version}}


def statuses_of(jobs):
    async def scenario():
        controller = service.Controller(SETTINGS, server, lambda: True)
        running = asyncio.create_task(controller.run())
        for job in jobs:
            job["metadata"] |= {"namespace": "a", "uid": job["metadata"]["name"], "generation": 1, "resourceVersion": 1}
            controller.job_changed(job, deleted=False)
        async with asyncio.timeout(120):
            while len(server.statuses) < len(jobs):
                await asyncio.sleep(0.05)
        running.cancel()
        controller.finish()

    server = Server()
    asyncio.run(scenario())
    return server.statuses


def test_any_manifest_gets_a_short_status_with_a_reason_of_its_own():
    statuses = statuses_of([*any_jobs(150), manifest("good")])
    assert statuses["good"]["phase"] == "Starting"
    assert {status["reason"] for status in statuses.values()} == {"WaitingForPods", "InvalidSpec", "DoesNotFit"}
    assert max(len(json.dumps(status)) for status in statuses.values()) < 20_000


def test_no_exception_costs_a_worker(monkeypatch):
    def reconcile(job, *arguments):
        return real(job, *arguments) if job.metadata.name == "good" else next(iter(()))

    real = deciding.reconcile
    monkeypatch.setattr(deciding, "reconcile", reconcile)
    statuses = statuses_of([*(manifest(f"bad-{number}") for number in range(2 * service.WORKERS)), manifest("good")])
    assert (statuses["bad-0"]["reason"], statuses["good"]["phase"]) == ("OperatorError", "Starting")


def test_a_report_is_forgotten_when_its_trainer_stops_answering():
    entry = Entry(reports={1: Report(stage="Connecting")})
    asyncio.run(service.Controller(SETTINGS, Server(), bool)._poll_pod(None, "uid", entry, Pod("a", "b", 1, 0)))
    assert not entry.reports


def test_a_status_that_cannot_be_read_hides_no_other_jobs_metrics():
    jobs = [{"metadata": {"namespace": "a", "name": phase}, "status": {"phase": phase}} for phase in ("New", "Running")]
    assert [sample.labels["name"] for sample in next(JobCollector(lambda: jobs).collect()).samples] == ["Running"]
