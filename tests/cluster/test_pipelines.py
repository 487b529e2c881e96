import copy

import pytest

from tests.cluster.harness import HOST_POD
from tests.cluster.jobs import SLEEP, reasons, say, scripted_job
from tests.support.jobs import merged
from tests.support.pipeline import tiny_pipeline
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster


@pytest.mark.acceptance
def test_the_example_is_applied_backwards_and_the_operator_is_restarted_halfway(cluster, team, outputs):
    jobs = tiny_pipeline(outputs)
    for name, reason in (("approve", "JobNotFound"), ("dpo", "JobNotFound"), ("sft", None)):
        team.apply(merged(jobs[name], {"spec": {"podTemplate": copy.deepcopy(HOST_POD)}}))
        team.wait(name, lambda status, reason=reason: reason in (status["reason"], None))
    assert team.finish("sft")["sweep"]["trials"] == 4
    team.wait("dpo", lambda status: status.get("attempts"))
    assert (team.status("approve")["reason"], team.status("approve")["attempts"]) == ("WaitingForJob", [])
    cluster.restart_operator()
    status = team.finish("approve")
    assert (status["sources"][0]["adapter"], reasons(status)) == ("pvc://models/dpo/adapter", ["Completed"])
    assert {"f1", "is_brief", "loss"} == status["evaluation"]["after"].keys()


def test_a_job_waits_for_its_source_and_a_refused_edit_keeps_its_variables(team):
    good = [{"name": "WORD", "value": "good"}]
    team.apply(scripted_job(SLEEP, "second", model={"source": "job://first"}, env=good, runPolicy={"launcher": "job"}))
    team.wait("second", lambda status: status["reason"] == "JobNotFound")
    team.apply(scripted_job(say("Completed", 0), "first", output={"location": "pvc://models/first"}))
    team.wait("second", lambda status: status["phase"] == "Running")
    team.patch("second", env=[{"name": "WORD", "value": "bad"}], parallelism={"tensor": 3})
    name = team.wait("second", lambda status: "refusedEdit" in status)["attempts"][0]["name"]
    team.kubectl("delete", "job", name, "--wait=false")
    name = team.wait("second", lambda status: len(status["attempts"]) == 2)["attempts"][1]["name"]
    (child,) = wait_for(lambda: [each for each in team.items("jobs") if each["metadata"]["name"] == name])
    assert good[0] in child["spec"]["template"]["spec"]["containers"][0]["env"]
