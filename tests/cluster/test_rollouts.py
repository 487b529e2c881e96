"""GRPO with vLLM in a second container."""

import pytest

from tests.cluster.harness import HOST_IMAGE
from tests.cluster.jobs import endless_job, reasons, step_of
from tests.support.jobs import merged, read_rows
from tests.support.marks import also_as_a_jobset
from tests.support.paths import path_with_vllm
from tests.support.training import grpo
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster


@pytest.mark.acceptance
@also_as_a_jobset
def test_the_server_its_container_and_the_pod_are_each_killed_and_every_step_is_trained_once(
    cluster, team, outputs, launcher
):
    server = {"name": "vllm", "env": [{"name": "PATH", "value": path_with_vllm()}]}
    job = endless_job(**grpo(rollouts={"engine": "vllm", "image": HOST_IMAGE}), checkpoints={"everySteps": 1})
    team.apply(
        merged(
            job, {"spec": {"podTemplate": {"spec": {"initContainers": [server]}}, "runPolicy": {"launcher": launcher}}}
        )
    )
    step = step_of(team.reach_step("demo", 2))
    for words in (("vllm", "serve"), ("keeper.py",)):
        (process,) = wait_for(lambda words=words: cluster.processes(*words))
        process.kill()
        step = step_of(status := team.reach_step("demo", step_of(team.status("demo")) + 6))
    assert any("vLLM ended with status -9" in each for each in status["warnings"])
    (pod,) = team.items("pods")
    assert (pod["status"]["initContainerStatuses"][0]["restartCount"], status["restarts"]) == (1, 0)
    assert status["progress"]["metrics"]["rolloutLag"] == 1
    team.evict(0)
    status = team.wait("demo", lambda status: len(status["attempts"]) == 2 and step_of(status) > step + 8)
    assert (reasons(status)[0], status["failures"], status.get("lostSteps", 0)) == ("Preempted", 0, 0)
    team.patch("demo", training={"maxSteps": (last := step_of(status) + 15)})
    team.finish("demo")
    assert [line["step"] for line in read_rows(outputs / "demo/metrics.jsonl")] == list(range(1, last + 1))
    wait_for(lambda: not cluster.processes("keeper.py"), 30)
