"""Real trainers under real faults."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

from tests.cluster.jobs import endless_job, reasons, step_of, tiny_job
from tests.support.jobs import read_rows, with_faults
from tests.support.marks import also_as_a_jobset
from tests.support.training import Result
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.cluster, also_as_a_jobset]
# As in the runs that pods are compared with: the number of threads changes the rounding.
ONE_THREAD = {"name": "OMP_NUM_THREADS", "value": "1"}


def finish_soon(team, outputs, **changes):
    steps = step_of(team.status("demo")) + 25
    team.patch("demo", training={"maxSteps": steps}, **changes)
    status = team.finish("demo")
    result = Result(outputs / "demo", "", "", None)
    assert result.column("step") == list(range(1, steps + 1))
    return status, result


def test_a_killed_pod_is_replaced_and_loses_only_the_steps_since_its_checkpoint(
    cluster, team, train, outputs, launcher
):
    hang = with_faults({"1.0": [["sleep_at", "training.trainer:Trainer.train_step", 6, 600]]})
    settings = {"training": {"maxSteps": 8}, "checkpoints": {"everySteps": 3, "background": False}}
    team.apply(tiny_job(**settings, runPolicy={"restartsInPlace": 0, "launcher": launcher}, env=[*hang, ONE_THREAD]))
    team.reach_step("demo", 5)
    cluster.rank(0, 1).parent().kill()  # the container's main process, so nothing is saved or reported
    status = team.finish("demo")
    assert (reasons(status), status["failures"], status["lostSteps"]) == (["Crashed", "Completed"], 1, 2)
    result, unbroken = Result(outputs / "demo", "", "", None), train(**settings)
    assert result.losses == unbroken.losses
    torch.testing.assert_close(result.weights, unbroken.weights, atol=0, rtol=0)


@pytest.mark.acceptance
@pytest.mark.timeout(1200)
def test_a_job_that_meets_every_fault_ends_with_an_unbroken_runs_weights(cluster, team, train, outputs, launcher):
    model = {"source": "pvc://data/gpt2", "config": {"resid_pdrop": 0.1}}
    policy = {"stallTimeout": "30s", "backoffLimit": 1, "launcher": launcher}
    team.apply(endless_job(model=model, resources={"nodes": 2}, runPolicy=policy))
    status = team.reach_step("demo", 7)

    def recovered():
        step = step_of(team.wait("demo", lambda now: now["restarts"] > status["restarts"], 240))
        return team.wait("demo", lambda now: now["reason"] == "Training" and step_of(now) > step + 12, 240)

    def rank(number):
        return cluster.rank(number, status["attempts"][-1]["number"])

    team.evict(1)
    status = recovered()
    assert (reasons(status), status["lostSteps"]) == (["Preempted", None], 0)

    with cluster.cut_off("node2"):
        status = recovered()
    assert reasons(status)[1:] == ["NodeLost", None]
    wait_for(lambda: not cluster.get("node", "node2")["spec"].get("taints"))

    rank(1).kill()
    status = recovered()
    assert "Rank 1 was killed by SIGKILL" in status["attempts"][-1]["lastRestart"]

    rank(0).suspend()
    status = recovered()
    assert "Stalled: Rank 0 was frozen" in status["attempts"][-1]["lastRestart"]

    writer = rank(0)
    while all((file.parent / "trainmaster.json").exists() for file in outputs.glob("demo/checkpoints/*/*.distcp")):
        time.sleep(0.005)
    writer.kill()
    status = recovered()
    assert len(status["attempts"]) == 3, "the last three were cured within the pods"

    cluster.restart_operator()
    status, lost = team.reach_step("demo", step_of(status) + 40), status["lostSteps"]
    team.evict(0)
    status = recovered()  # which spreads the pods over both nodes again
    try:
        cluster.kubectl("drain", "node2", "--delete-emptydir-data")
        status = recovered()
    finally:
        cluster.kubectl("uncordon", "node2")
    assert (reasons(status)[2:], status["lostSteps"], status["failures"]) == (["Preempted"] * 2 + [None], lost, 1)

    status, result = finish_soon(team, outputs)
    assert 0 < status["goodput"] < 1
    unbroken = train(ranks=2, model=model, training={"maxSteps": step_of(status)})
    assert result.losses == unbroken.losses
    torch.testing.assert_close(result.weights, unbroken.weights, atol=0, rtol=0)


@pytest.mark.acceptance
def test_a_rival_is_refused_and_the_job_then_shrinks_to_one_node_on_the_same_curve(team, train, outputs, launcher):
    team.apply(endless_job(resources={"nodes": 2}, step_seconds=0.6, runPolicy={"launcher": launcher}))
    team.reach_step("demo", 1)
    team.apply(endless_job("rival"))
    refused = team.finish("rival", "Failed")
    assert (refused["reason"], "Another job" in refused["message"]) == ("OutputConflict", True)
    status, result = finish_soon(team, outputs, resources={"nodes": 1})
    assert (reasons(status), status["lostSteps"]) == (["SpecChanged", "Completed"], 0)
    assert result.losses == pytest.approx(train(training={"maxSteps": step_of(status)}).losses, abs=1e-4)


@pytest.mark.acceptance
def test_a_full_disk_and_a_corrupt_checkpoint_lose_no_earlier_one(cluster, team, train, outputs, launcher):
    """At the end the finished job is deleted and made again."""
    (kubelet,) = cluster.processes("kubelet", "node1.kubeconfig")
    on_node = ["nsenter", "-t", kubelet.pid, "-m"]
    cluster.run(*on_node, "mount", "-n", "-t", "tmpfs", "-o", "size=8m,mode=777", "tmpfs", outputs)
    disk = Path(f"/proc/{kubelet.pid}/root{outputs}")
    fill_disk = ["fill_disk_at", "engines.fsdp2.engine:Fsdp2Engine.save", 3, "/volumes/models/hog"]
    job = tiny_job(
        checkpoints={"everySteps": 1},
        runPolicy={"launcher": launcher},
        podTemplate={"spec": {"nodeSelector": {"kubernetes.io/hostname": "node1"}}},
        env=[*with_faults({"1.0": [fill_disk]}), ONE_THREAD],
    )
    team.apply(job)
    assert team.finish("demo", "Failed")["reason"] == "StorageFull"
    first, second = sorted((disk / "demo/checkpoints").iterdir())
    assert (first.name, second.name) == ("step-00000001-w1", "step-00000002-w1")

    (disk / "hog").unlink()
    with next(second.glob("*.distcp")).open("r+b") as file:
        os.pwrite(file.fileno(), b"rot", 50_000)
    team.patch("demo", runPolicy={"backoffLimit": 2})
    assert second.name in team.finish("demo")["warnings"][0]
    assert [line["loss"] for line in read_rows(disk / "demo/metrics.jsonl")] == train().losses

    written = [(disk / "demo" / name).stat().st_mtime_ns for name in ("metrics.jsonl", "model/model.safetensors")]
    team.kubectl("delete", "trainingjob", "demo")
    job["metadata"]["labels"] = {"app.kubernetes.io/instance": "tracked-by-gitops"}
    team.apply(job)
    assert step_of(team.finish("demo")) == 4
    assert written == [
        (disk / "demo" / name).stat().st_mtime_ns for name in ("metrics.jsonl", "model/model.safetensors")
    ]
    assert "tracked-by-gitops" not in json.dumps(team.items("jobs,jobsets,services,pods"))


@pytest.mark.acceptance
def test_a_stop_while_loading_is_clean_and_a_45_second_save_completes(team, launcher):
    faults = {
        "1.0": [["sleep_at", "engines.fsdp2.model:materialize", 1, 600]],
        "2.0": [["sleep_at", "output.saving:Saver.finish_writing", 1, 45]],
    }
    settings = {"resources": {"nodes": 2}, "checkpoints": {"everySteps": None}, "runPolicy": {"launcher": launcher}}
    team.apply(endless_job(faults=faults, **settings))
    team.wait("demo", lambda status: status["reason"] == "LoadingModel")
    team.evict(1)
    team.reach_step("demo", 3)
    team.evict(0)
    status = team.wait("demo", lambda status: len(reasons(status)) == 3 and status["reason"] == "Training", 240)
    assert reasons(status) == ["Preempted", "Preempted", None], team.diagnosis()
    assert (status["failures"], status["lostSteps"]) == (0, 0)
    assert status["checkpoints"]["latest"]["step"] == status["attempts"][1]["lastStep"] >= 3
