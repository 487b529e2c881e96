"""resources.minNodes, with real trainers."""

import pytest

from tests.cluster.jobs import endless_job, labelled, reasons, step_of
from tests.cluster.test_faults import finish_soon
from tests.cluster.test_queues import queue  # noqa: F401 (a fixture)
from tests.support.jobs import merged
from tests.support.marks import also_as_a_jobset
from tests.support.training import Result
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
APART = {
    "labelSelector": {"matchLabels": {"trainmaster.dev/job-name": "demo"}},
    "topologyKey": "kubernetes.io/hostname",
}
ONE_POD_ON_A_NODE = {
    "spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}}
}


def elastic(launcher="auto", **resources):
    policy = {"partialStartTimeout": "5s", "launcher": launcher}
    job = endless_job(resources={"nodes": 2, "minNodes": 1} | resources, runPolicy=policy)
    return merged(job, {"spec": {"podTemplate": ONE_POD_ON_A_NODE}})


def trains_on(team, nodes, after):
    return team.wait(
        "demo",
        lambda now: now["attempts"][-1]["nodes"] == nodes and now["attempts"][-1].get("lastStep", 0) > after + 8,
        300,
    )


def assert_unbroken(team, train, outputs):
    status, result = finish_soon(team, outputs)
    assert result.losses == pytest.approx(train(training={"maxSteps": step_of(status)}).losses, abs=1e-4)


@pytest.mark.acceptance
def test_a_job_that_loses_a_node_for_good_finishes_without_it(cluster, team, train, outputs):
    slow = {"training": {"maxSteps": 80}}
    team.apply(merged(elastic(), {"spec": slow}))
    team.reach_step("demo", 7)
    with cluster.cut_off("node2"):
        status = team.finish("demo", seconds=400)
    assert (reasons(status), [each["nodes"] for each in status["attempts"]]) == (
        ["NodeLost", "PartialStart", "Completed"],
        [2, 2, 1],
    )
    assert Result(outputs / "demo", "", "", None).losses == pytest.approx(train(**slow).losses, abs=1e-4)
    wait_for(lambda: not cluster.get("node", "node2")["spec"].get("taints"))


@also_as_a_jobset
def test_a_job_starts_without_a_node_and_grows_when_that_comes(cluster, team, train, outputs, launcher):
    try:
        cluster.kubectl("cordon", "node2")
        team.apply(elastic(launcher))
        status = team.wait("demo", lambda now: now["attempts"] and now["attempts"][-1].get("spares"), 300)
    finally:
        cluster.kubectl("uncordon", "node2")
    status = trains_on(team, 2, step_of(status))
    assert (reasons(status), status["lostSteps"], status["failures"]) == (["PartialStart", "Resized", None], 0, 0)
    assert_unbroken(team, train, outputs)


def test_kueue_admits_a_part_and_the_job_holds_no_more(team, queue, train, outputs):  # noqa: F811
    queue()
    team.apply(labelled(elastic(cpu="400m"), queue_name="research"))
    status = team.wait("demo", lambda now: now["attempts"] and now["attempts"][-1].get("spares"), 300)
    assert ([each["nodes"] for each in status["attempts"]], "1 of its 2 nodes" in status["message"]) == ([1], True)
    wait_for(lambda: len(team.items("workloads")) == 2)
    assert len(team.items("pods")) == 1, "the spare pod waits in the queue"
    assert_unbroken(team, train, outputs)
