"""Jobs under Kueue, through every launcher."""

import contextlib
import json
import time

import pytest

from tests.cluster.harness.kueue_controller import PODS_READY_SECONDS
from tests.cluster.jobs import SLEEP, endless_job, labelled, manifest_of, reasons, say, scripted_job, step_of, tiny_job
from tests.support.jobs import read_rows, with_faults
from tests.support.marks import every_launcher, sampled
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
KUEUE = "kueue.x-k8s.io/v1beta2"
PRODUCT, A100, H100 = "nvidia.com/gpu.product", "NVIDIA-A100-SXM4-80GB", "NVIDIA-H100-80GB-HBM3"
SUCCEED = say("Completed", 0)
UNTIL_GO = f"trap 'exit 1' TERM; until [ -e /volumes/models/go ]; do sleep 0.2; done; {SUCCEED}"
ALL_THE_QUOTA = {"nodes": 2, "cpu": "300m"}


@pytest.fixture
def queue(cluster, team):
    """Makes the team's LocalQueue `research`, with 600m of CPU in each flavor."""

    def make(disk=None, **flavors):
        """Each is a product, and a number of GPUs."""
        offers, objects = [], [manifest_of(KUEUE, "WorkloadPriorityClass", "high", value=100)]
        for name, (product, gpus) in (flavors or {"any": (None, 0)}).items():
            objects.append(
                manifest_of(KUEUE, "ResourceFlavor", name, spec={"nodeLabels": {PRODUCT: product}} if product else {})
            )
            quotas = {"cpu": "600m", "memory": "100Gi", "nvidia.com/gpu": gpus}
            quotas |= {"ephemeral-storage": disk} if disk else {}
            offers.append(
                {"name": name, "resources": [{"name": key, "nominalQuota": size} for key, size in quotas.items()]}
            )
        spec = {"namespaceSelector": {}, "preemption": {"withinClusterQueue": "LowerPriority"}}
        spec["resourceGroups"] = [{"coveredResources": list(quotas), "flavors": offers}]
        cluster.apply(*objects, manifest_of(KUEUE, "ClusterQueue", team.name, spec=spec))
        team.apply(manifest_of(KUEUE, "LocalQueue", "research", spec={"clusterQueue": team.name}))

    return make


def queued(script, launcher, name="demo", resources=ALL_THE_QUOTA, policy=None, **labels):
    policy = {"launcher": launcher, "backoffLimit": 0} | (policy or {})
    job = scripted_job(script, name, resources=resources, runPolicy=policy)
    return labelled(job, **({"queue_name": "research"} | labels))


def workload_of(team, job="demo"):
    (workload,) = wait_for(lambda: [each for each in team.items("workloads") if f"-{job}-" in each["metadata"]["name"]])
    return workload


def says(team, words, job="demo"):
    return team.wait(job, lambda status: status["phase"] == "Queued" and words in status["message"])


def test_a_job_is_admitted_on_its_own_card_only_and_all_its_pods_on_one(cluster, team, queue, launcher):
    cluster.advertise_gpus(node1=A100, node2=H100)
    queue(a100=(A100, 1), h100=(H100, 2))
    for name, nodes, gpu in (("typed", 1, {"type": "h100-sxm"}), ("any", 2, {})):
        team.apply(queued(SUCCEED, launcher, name, {"nodes": nodes, "cpu": "100m", "gpu": gpu}))
        assert reasons(team.finish(name)) == ["Completed"]
        assert [each["count"] for each in workload_of(team, name)["spec"]["podSets"]] == [nodes]
    assert {pod["spec"]["nodeSelector"][PRODUCT] for pod in team.items("pods")} == {H100}


@pytest.mark.parametrize("integration", sampled(["off", "on", "jobset"], "off"))
def test_a_gpu_job_is_prepared_off_the_gpus_and_no_training_pod_runs_unadmitted(cluster, team, queue, integration):
    def set_gpu_quota(gpus):
        queue(h100=(H100, gpus), a100=(A100, 0), cpu=(None, 0))

    cluster.advertise_gpus(node1="none", node2=H100)
    set_gpu_quota(0)
    on_a_gpu = {"cpu": "100m", "gpu": {"type": "h100-sxm"}}
    job = tiny_job(
        resources=on_a_gpu,
        training={"maxSteps": 2, "precision": "fp32", "compile": False},
        env=with_faults({"*": [["cpu_for_a_gpu"]]}),
        runPolicy={"launcher": {"off": "auto", "on": "pytorchjob", "jobset": "jobset"}[integration]},
    )
    with cluster.kueue_without("pytorchjob") if integration == "off" else contextlib.nullcontext():
        team.apply(labelled(job, queue_name="research"))
        team.apply(queued(SUCCEED, "pytorchjob", "other", on_a_gpu))
        (pod, *_) = wait_for(lambda: [pod for pod in team.items("pods") if pod["spec"].get("nodeName")])
        assert ("prepare" in pod["metadata"]["name"], pod["spec"].get("nodeSelector", {})) == (True, {})
        assert pod["spec"]["nodeName"] == "node1"
        assert says(team, "insufficient quota for nvidia.com/gpu")["preparation"]["reason"] == "Prepared"
        says(team, "kubeflow.org/pytorchjob" if integration == "off" else "insufficient quota", "other")
        scheduled = [each["involvedObject"]["name"] for each in team.items("events") if each["reason"] == "Scheduled"]
        assert scheduled == [pod["metadata"]["name"]]

        set_gpu_quota(2)
        status = team.finish("demo")
        assert (reasons(status), step_of(status)) == (["Completed"], 2)
        if integration == "off":
            assert team.status("other")["phase"] == "Queued"
            team.patch("other", runPolicy={"launcher": "auto"})
        team.finish("other")
    assert [pod["spec"]["nodeSelector"] for pod in team.pods_after_preparation()] == [{PRODUCT: H100}] * 2


def test_a_queue_of_gpu_flavors_alone_starts_no_node_to_prepare_and_is_asked_only_for_disk_that_it_covers(
    cluster, team, queue
):
    cluster.advertise_gpus(node1="none", node2=H100)
    for name, disk in (("uncovered", None), ("covered", "100Gi")):
        queue(disk, h100=(H100, 2))
        time.sleep(2 * bool(disk))  # the operator keeps what it has read for so long
        resources = {"cpu": "100m", "memory": "64Mi", "gpu": {"type": "h100-sxm"}}
        job = queued(SUCCEED, "auto", name, resources, {"prepare": "always"})
        job["spec"]["model"] = {"source": "hf://meta-llama/Llama-3.2-1B"}
        team.apply(job)
        status = team.finish(name)
        assert (status["preparation"].get("queue"), status["attempts"][0]["queue"]) == (None, "research")
    requests = [pod["spec"]["containers"][0]["resources"]["requests"] for pod in team.pods_after_preparation()]
    assert [each.get("ephemeral-storage") for each in requests] == ["4Gi", None]


@every_launcher("job")
def test_a_preempted_job_saves_keeps_its_place_and_ends_with_an_unbroken_runs_losses(
    team, queue, train, outputs, launcher
):
    queue()
    job = endless_job(
        resources=ALL_THE_QUOTA,
        runPolicy={"launcher": launcher, "backoffLimit": 0, "restartsInPlace": 0},
        checkpoints={"everySteps": None},
    )
    team.apply(labelled(job, queue_name="research"))
    team.reach_step("demo", 3)
    place = workload_of(team)["metadata"]["uid"]
    team.apply(queued(SLEEP, launcher, "younger"))
    says(team, "insufficient unused quota", "younger")
    team.apply(queued(UNTIL_GO, launcher, "urgent", priority_class="high"))
    says(team, "Preempted to accommodate")
    saved = team.wait("demo", lambda status: "checkpoints" in status)["checkpoints"]["latest"]["step"]
    wait_for(lambda: not any(pod["metadata"]["name"].startswith("demo") for pod in team.items("pods")))
    (outputs / "go").touch()

    status = team.reach_step("demo", saved + 3)
    assert (reasons(status), status["failures"], status["restarts"], status["lostSteps"]) == ([None], 0, 1, 0)
    assert (workload_of(team)["metadata"]["uid"], team.status("younger")["phase"]) == (place, "Queued")
    losses = [line["loss"] for line in read_rows(outputs / "demo/metrics.jsonl")][: step_of(status)]
    unbroken = train(training={"maxSteps": len(losses)})
    assert losses == pytest.approx(unbroken.losses, abs=1e-4)


@every_launcher("pytorchjob")
@pytest.mark.acceptance
def test_a_job_whose_pods_are_pending_is_preempted_and_timed_out_at_no_cost(team, queue, launcher):
    queue()
    job = queued(SLEEP, launcher)
    job["spec"]["podTemplate"]["spec"]["nodeSelector"] = {"pool": "none"}
    team.apply(job)
    team.wait("demo", lambda status: status["reason"] == "Unschedulable")
    place = workload_of(team)["metadata"]["uid"]
    team.apply(queued(SUCCEED, launcher, "urgent", priority_class="high"))
    team.finish("urgent")
    wait_for(lambda: workload_of(team)["status"].get("requeueState", {}).get("count"), 3 * PODS_READY_SECONDS)
    says(team, "PodsReady timeout")
    status = team.wait("demo", lambda status: status["reason"] == "Unschedulable")
    assert (reasons(status), status["failures"], workload_of(team)["metadata"]["uid"]) == ([None], 0, place)


@every_launcher("pytorchjob")
@pytest.mark.acceptance
def test_a_job_that_an_admin_stops_stays_stopped_and_its_clocks_stand_still(cluster, team, queue, outputs, launcher):
    def set_active(value):
        team.kubectl("patch", "workload", name, "--type=merge", "-p", json.dumps({"spec": {"active": value}}))

    queue()
    team.apply(queued(UNTIL_GO, launcher, policy={"startTimeout": "15s"}))
    team.finish("demo", "Running")
    name = workload_of(team)["metadata"]["name"]
    set_active(False)
    says(team, f"Workload {name} has spec.active: true")
    time.sleep(16)
    assert (team.status("demo")["phase"], team.items("pods")) == ("Queued", [])
    (outputs / "go").touch()
    set_active(True)
    assert reasons(team.finish("demo")) == ["Completed"]


@every_launcher("job")
def test_status_says_why_a_job_waits_and_a_corrected_label_takes_effect(team, queue, launcher):
    queue()
    team.apply(queued(SLEEP, launcher, "huge", {"cpu": 2}))
    team.apply(queued(SUCCEED, launcher, "lost", {"cpu": "100m"}, queue_name="reserach"))
    team.apply(queued(SUCCEED, launcher, "odd", {"cpu": "100m"}, priority_class="hihg"))
    team.apply(queued(SLEEP, launcher, "brief", {"cpu": "100m"}, max_exec_time_seconds="3"))
    says(team, "insufficient quota for cpu", "huge")
    says(team, "LocalQueue reserach doesn't exist", "lost")
    says(team, "WorkloadPriorityClass hihg doesn't exist", "odd")
    for name, label in (("lost", "queue-name=research"), ("odd", "priority-class=high")):
        team.kubectl("label", "--overwrite", "trainingjob", name, f"kueue.x-k8s.io/{label}")
    assert [reasons(team.finish(name)) for name in ("lost", "odd")] == [["SpecChanged", "Completed"]] * 2
    assert reasons(says(team, "maximum execution time", "brief")) == [None]
