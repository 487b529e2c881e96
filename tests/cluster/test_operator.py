"""The operator against real pods, with shell scripts in the trainer's place."""

import re

import pytest

from tests.cluster.jobs import SLEEP, reasons, reporting, say, scripted_job
from tests.support.marks import LAUNCHERS, also_as_a_jobset, every_launcher
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
SUCCEED = say("Completed", 0)
LISTEN = "httpd -p 9464 -h /tmp;"
ON_ATTEMPT_1 = """case "$TRAINMASTER_ASSIGNMENT" in *'"attempt": 1,'*) %s;; *) %s;; esac"""


@every_launcher(*LAUNCHERS)
def test_when_one_pod_dies_all_are_replaced(lax_team, launcher):
    script = LISTEN + ON_ATTEMPT_1 % (f'[ "$PET_NODE_RANK" = 0 ] || {{ sleep 2; kill -9 $$; exit 9; }}; {SLEEP}', SLEEP)
    lax_team.apply(scripted_job(script, resources={"nodes": 2}, runPolicy={"launcher": launcher}))
    status = lax_team.wait("demo", lambda status: len(reasons(status)) == 2 and status["phase"] == "Running")
    assert reasons(status) == ["Crashed", None]
    assert status["failures"] == 1
    wait_for(
        lambda: [pod["metadata"]["labels"]["trainmaster.dev/attempt"] for pod in lax_team.items("pods")] == ["2", "2"]
    )


def test_a_pod_that_exits_0_without_a_commit_is_no_success(lax_team):
    script = f'{LISTEN} [ "$PET_NODE_RANK" = 1 ] || {{ sleep 4; exit 0; }}; {SLEEP}'
    lax_team.apply(scripted_job(script, resources={"nodes": 2}, runPolicy={"backoffLimit": 0}))
    status = lax_team.finish("demo", "Failed")
    assert "model" not in status
    assert "exited with code 0 without a result" in status["message"]
    wait_for(lambda: all(pod["status"]["phase"] != "Running" for pod in lax_team.items("pods")))


def test_a_broken_collective_is_retried(team):
    team.apply(scripted_job(ON_ATTEMPT_1 % (say("CollectiveFailed"), SUCCEED)))
    assert reasons(team.finish("demo")) == ["CollectiveFailed", "Completed"]


@every_launcher(*LAUNCHERS)
def test_awkward_names_all_run(lax_team, launcher):
    names = ["7b-sft", "llama-3.1-sft", "a" * 62 + "x", "a" * 62 + "y"]
    reach_master = "until nc -w 1 $MASTER_ADDR 9464 -e true; do sleep 1; done"
    script = f'{LISTEN} [ "$PET_NODE_RANK" = 1 ] || {{ {SLEEP}; }}; {reach_master}; {SUCCEED}'
    for name in names:
        lax_team.apply(scripted_job(script, name, resources={"nodes": 2}, runPolicy={"launcher": launcher}))
    assert [reasons(lax_team.finish(name)) for name in names] == [["Completed"]] * 4


def test_a_pod_has_memory_for_shm_read_only_inputs_and_no_credentials(team, outputs):
    checks = "grep /dev/shm /proc/mounts; df -m /dev/shm; id -u; touch /volumes/data/x; ls /var/run/secrets"
    team.apply(scripted_job(f"({checks}) > /volumes/models/seen 2>&1; {SUCCEED}", runPolicy={"launcher": "job"}))
    team.finish("demo")
    mount, _, space, user, write, secrets = (outputs / "seen").read_text().splitlines()
    assert mount.split()[2] == "tmpfs"
    assert int(space.split()[1]) > 64  # the runtime's default, which NCCL outgrows
    assert user == "1000"
    assert "Read-only" in write
    assert "No such file" in secrets


def test_a_gpu_job_lands_on_the_node_with_its_card(cluster, team):
    cluster.advertise_gpus(node1="NVIDIA-H100-PCIe", node2="NVIDIA-H100-80GB-HBM3")
    team.apply(scripted_job(SUCCEED, resources={"gpu": {"type": "h100-sxm", "perNode": 2}}))
    assert team.finish("demo")["plan"]["gpus"] == 2
    assert [pod["spec"]["nodeName"] for pod in team.items("pods")] == ["node2"]


def test_what_cannot_work_takes_no_pod(team, outputs):
    team.claim("single", outputs, mode="ReadWriteOnce")
    jobs = {
        "OutputNotDurable": scripted_job(SUCCEED, "a", output={"location": "/tmp/out"}),
        "OutputNotShared": scripted_job(SUCCEED, "b", output={"location": "pvc://single/out"}, resources={"nodes": 2}),
        "InvalidSpec": scripted_job(SUCCEED, "c"),
    }
    jobs["InvalidSpec"]["spec"]["podTemplate"]["spec"]["nodeSelectr"] = {"a": "b"}
    for reason, job in jobs.items():
        team.apply(job)
        assert team.finish(job["metadata"]["name"], "Failed")["reason"] == reason
    assert "nodeSelectr" in team.status("c")["message"]
    assert not team.items("pods")


@also_as_a_jobset
def test_an_operator_restart_neither_adds_nor_loses_an_attempt(cluster, team, launcher):
    team.apply(scripted_job(f"sleep 2; {say('Crashed')}", runPolicy={"backoffLimit": 2, "launcher": launcher}))
    team.wait("demo", lambda status: len(reasons(status)) == 2)
    cluster.restart_operator()
    assert reasons(team.finish("demo", "Failed")) == ["Crashed"] * 3


def test_what_keeps_pods_from_starting_is_named_and_released(cluster, team):
    limit = {"runPolicy": {"startTimeout": "25s"}}
    hasty = {"runPolicy": {"startErrorTimeout": "10s"}}  # startTimeout is an hour
    jobs = {
        "ImagePullFailed.*hots": scripted_job(SUCCEED, "a", image="localhost/hots:test", **hasty),
        "secret .nothing. not found": scripted_job(SUCCEED, "b", envFrom=[{"secretRef": {"name": "nothing"}}], **hasty),
        "FailedMount.*configmap .absent. not found": (unmountable := scripted_job(SUCCEED, "f", **hasty)),
        "FailedCreatePodSandBox": (no_sandbox := scripted_job(SUCCEED, "g", **hasty)),
        "Unschedulable": scripted_job(SUCCEED, "c", resources={"gpu": {"type": "b200"}}, **limit),
        "PodsRefused.*violates PodSecurity": scripted_job(
            SUCCEED, "d", runPolicy=limit["runPolicy"] | {"launcher": "job"}
        ),
    }
    pod = unmountable["spec"]["podTemplate"]["spec"]
    pod["volumes"] = [{"name": "rows", "configMap": {"name": "absent"}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "rows", "mountPath": "/rows"}]
    no_sandbox["spec"]["podTemplate"]["spec"]["securityContext"] = {
        "sysctls": [{"name": "net.ipv4.ip_local_port_range", "value": "none"}]
    }
    jobs["PodsRefused.*violates PodSecurity"]["spec"]["podTemplate"]["spec"]["hostPID"] = True
    for job in (*jobs.values(), scripted_job(SUCCEED, "e", output={"location": "pvc://modles/x"})):
        team.apply(job)
    frugal = cluster.namespace()
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {"count/jobs.batch": "0"}}}
    frugal.apply({"apiVersion": "v1", "kind": "ResourceQuota"} | quota)
    wait_for(lambda: frugal.items("resourcequotas")[0]["status"])
    on_host = {"model": {"source": "m"}, "data": {"train": [{"source": "d"}]}, "output": {"location": "pvc://host/x"}}
    frugal.apply(scripted_job(SUCCEED, runPolicy={"launcher": "job"}, **on_host))
    assert "exceeded quota" in frugal.wait("demo", lambda status: status["reason"] == "ChildRefused")["message"]
    frugal.delete()

    for cause, job in jobs.items():
        status = team.finish(job["metadata"]["name"], "Failed")
        assert (status["reason"], bool(re.search(cause, status["message"]))) == ("StartTimeout", True), status[
            "message"
        ]
    assert team.status("e")["reason"] == "ClaimNotFound"
    wait_for(lambda: not team.items("pods"))


def test_a_silent_or_oversized_report_delays_no_other(team):
    report = {"stage": "Training", "progress": {"step": 7, "maxSteps": 9}}
    scripts = {
        "silent": f"nc -ll -p 9464 -e sleep 600 & {SLEEP}",
        "huge": f"head -c 20000000 /dev/zero > /tmp/report; {LISTEN} {SLEEP}",
        "good": reporting(report),
    }
    for name, script in scripts.items():
        team.apply(scripted_job(script, name))
    team.reach_step("good", 7)
    assert [team.finish(name, "Running")["reason"] for name in ("silent", "huge")] == ["Started"] * 2
