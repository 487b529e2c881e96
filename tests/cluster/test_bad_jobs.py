"""No manifest and no edit hurts the operator, or a job that is running."""

import json
import time

import pytest

from tests.cluster.jobs import SLEEP, reasons, say, scripted_job
from tests.support.any_job import any_jobs
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster


def test_any_manifest_gets_a_status_within_a_second_and_a_good_job_beside_them_starts(cluster, team):
    odd = cluster.namespace()  # it has no claims, so what passes every check waits, and makes no thousands of pods
    for job in any_jobs(25):
        job["metadata"]["namespace"] = odd.name
        cluster.kubectl("create", "-f", "-", stdin=json.dumps(job))
        deadline = time.monotonic() + 1
        while True:
            is_early = time.monotonic() < deadline
            if odd.status(job["metadata"]["name"]):
                break
            assert is_early, job["metadata"]["name"]
    team.apply(scripted_job(say("Completed", 0)))
    assert reasons(team.finish("demo")) == ["Completed"]
    assert {job["status"]["reason"] for job in odd.items("trainingjobs")} == {
        "InvalidSpec",
        "DoesNotFit",
        "ClaimNotFound",
    }
    odd.delete()


def test_bad_edits_leave_the_pods_running_and_a_good_one_replaces_them(team):
    job = scripted_job(SLEEP, runPolicy={"launcher": "job"})
    team.apply(job)
    team.finish("demo", "Running")
    for edit, undo, words in [
        ({"parallelism": {"tensor": 3}}, {"parallelism": None}, "tensor"),
        ({"resources": {"memory": "9" * 400}}, {"resources": None}, "memory"),
        (
            {"podTemplate": {"spec": {"nodeSelectr": {}}}},
            {"podTemplate": {"spec": {"nodeSelectr": None}}},
            "nodeSelectr",
        ),
    ]:
        team.patch("demo", **edit)
        status = team.wait("demo", lambda status: "refusedEdit" in status)
        assert (status["phase"], words in status["refusedEdit"]["message"]) == ("Running", True)
        team.kubectl("wait", "trainingjob/demo", "--for=condition=Stalled", "--timeout=5s")
        team.patch("demo", **undo)
        assert reasons(team.wait("demo", lambda status: "refusedEdit" not in status)) == [None]
    team.patch("demo", training={"maxSteps": 9})
    wait_for(lambda: reasons(team.status("demo")) == ["SpecChanged", None])
