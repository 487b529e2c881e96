"""What is particular to a JobSet, and the kind that `auto` takes in a queue."""

import json
import os

import pytest

from tests.cluster.harness import OPERATOR_NAMESPACE
from tests.cluster.jobs import SLEEP, labelled, manifest_of, reasons, say, scripted_job
from tests.cluster.test_operator import ON_ATTEMPT_1
from tests.cluster.test_queues import KUEUE, SUCCEED, UNTIL_GO, queue, queued, says, workload_of  # noqa: F401 (a fixture)
from tests.cluster.test_sites import set_quota
from tests.support.jobs import merged
from tests.support.marks import LAUNCHERS
from tests.support.paths import TRAINMASTER
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
SMALL = {"cpu": "100m"}
TOPOLOGY, RACK = "kueue.x-k8s.io/podset-required-topology", "example.com/rack"


def jobset(script, name="demo", nodes=1, **policy):
    return scripted_job(script, name, resources={"nodes": nodes}, runPolicy={"launcher": "jobset"} | policy)


def test_auto_takes_the_kind_that_kueue_manages_and_another_kind_runs_no_pod(cluster, team, queue):  # noqa: F811
    queue()
    with cluster.kueue_without("job"):
        team.apply(queued(SUCCEED, "job", "ignored", SMALL))
        team.apply(queued(SUCCEED, "auto", resources=SMALL, policy={"prepare": "always"}))
        status = team.finish("demo")
        assert (status["preparation"]["launcher"], status["attempts"][0]["launcher"]) == ("jobset", "jobset")
        says(team, "batch/job in its integrations.frameworks, or set runPolicy.launcher to auto", "ignored")
        assert not any(pod["metadata"]["name"].startswith("ignored") for pod in team.items("pods"))
        team.patch("ignored", runPolicy={"launcher": "auto"})
        assert [each["launcher"] for each in team.finish("ignored")["attempts"]] == ["job", "jobset"]


@pytest.mark.acceptance
def test_a_jobset_that_kueue_ignores_waits_and_says_so_until_kueue_manages_it(cluster, team, queue):  # noqa: F811
    queue()
    with cluster.kueue_without("jobset"):
        team.apply(queued(SUCCEED, "jobset", resources=SMALL))
        says(team, "jobset.x-k8s.io/jobset in its integrations.frameworks")
        team.apply(manifest_of(KUEUE, "LocalQueue", "default", spec={"clusterQueue": team.name}))
        team.apply(queued(SLEEP, "auto", "probe", {"cpu": 2}))
        says(team, "insufficient quota", "probe")
        team.apply(jobset(SUCCEED, "by-default"))
        status = team.wait("by-default", lambda status: status["reason"] == "LauncherUnavailable")
        assert ("Add jobset.x-k8s.io/jobset" in status["message"], team.items("pods")) == (True, [])
    assert [reasons(team.finish(name)) for name in ("demo", "by-default")] == [["Completed"]] * 2


def test_a_jobset_that_is_admitted_again_loses_its_first_flavors_nodes_and_keeps_its_place(cluster, team, outputs):
    def offer(node):
        """The two flavors have no label in common."""
        cluster.kubectl("label", "--overwrite", "node", node, f"example.com/{node}=yes")
        quotas = [{"name": name, "nominalQuota": "9G"} for name in ("cpu", "memory")]
        groups = [{"coveredResources": ["cpu", "memory"], "flavors": [{"name": node, "resources": quotas}]}]
        cluster.apply(
            manifest_of(KUEUE, "ResourceFlavor", node, spec={"nodeLabels": {f"example.com/{node}": "yes"}}),
            manifest_of(KUEUE, "ClusterQueue", team.name, spec={"namespaceSelector": {}, "resourceGroups": groups}),
        )

    def set_active(value):
        team.kubectl("patch", "workload", workload, "--type=merge", "-p", json.dumps({"spec": {"active": value}}))

    offer("node1")
    team.apply(manifest_of(KUEUE, "LocalQueue", "research", spec={"clusterQueue": team.name}))
    # It is admitted again while its pod is still stopping.
    slow_to_stop = UNTIL_GO.replace("'exit 1'", "'touch /volumes/models/stopping; sleep 4; exit 1'")
    team.apply(queued(slow_to_stop, "jobset", resources=SMALL))
    team.finish("demo", "Running")
    workload = workload_of(team)["metadata"]["name"]
    offer("node2")
    set_active(False)
    wait_for((outputs / "stopping").exists)
    set_active(True)
    (outputs / "go").touch()
    assert (reasons(team.finish("demo")), workload_of(team)["metadata"]["name"]) == (["Completed"], workload)
    assert [pod["spec"]["nodeSelector"] for pod in team.items("pods")] == [{"example.com/node2": "yes"}]


def test_what_keeps_a_jobset_from_its_pods_is_named(team):
    set_quota(team, {"count/jobs.batch": "1"})
    team.apply(merged(jobset(SLEEP, "pods"), {"spec": {"podTemplate": {"spec": {"hostPID": True}}}}))
    assert "violates PodSecurity" in team.wait("pods", lambda status: status["reason"] == "PodsRefused")["message"]
    team.apply(jobset(SLEEP, "job"))
    misshapen = jobset(SLEEP, "invalid")
    misshapen["spec"]["podTemplate"]["spec"]["containers"][0]["volumeMounts"] = [{"name": "typo", "mountPath": "/x"}]
    team.apply(misshapen)
    status = team.finish("invalid", "Failed")
    assert (status["reason"], 'Not found: "typo"' in status["message"]) == ("InvalidSpec", True)
    assert "exceeded quota" in team.wait("job", lambda status: status["reason"] == "PodsRefused")["message"]


def test_a_failed_jobset_keeps_the_log_of_its_pod_while_the_other_stops(cluster, team):
    slow_to_stop = "trap 'sleep 2; exit 1' TERM; sleep 600 & wait"
    script = f'[ "$PET_NODE_RANK" = 1 ] || {{ {slow_to_stop}; }}; sleep 2; echo last words; {say("BadData")}'
    team.apply(jobset(script, nodes=2))
    assert team.finish("demo", "Failed")["reason"] == "BadData"
    wait_for(lambda: len(team.items("pods")) < 2)
    assert "last words" in cluster.run(TRAINMASTER, "logs", "demo", "-n", team.name, "--node", "1").stdout
    team.kubectl("delete", "trainingjob", "demo")
    wait_for(lambda: not team.items("jobsets,jobs,services,pods"))


@pytest.mark.acceptance
def test_an_eviction_that_no_operator_saw_is_read_from_the_jobset(cluster, team):
    def scale(replicas):
        cluster.kubectl("-n", OPERATOR_NAMESPACE, "scale", "deploy/trainmaster", f"--replicas={replicas}")

    team.apply(jobset(ON_ATTEMPT_1 % (SLEEP, SUCCEED), nodes=2, backoffLimit=0))
    team.finish("demo", "Running")
    try:
        scale(0)
        wait_for(lambda: not cluster.get("-n", OPERATOR_NAMESPACE, "pods")["items"])
        team.evict(1)
        team.kubectl("wait", "--for=condition=Failed", "jobsets", "--all", "--timeout=60s")
        wait_for(lambda: not team.items("pods"))
    finally:
        scale(1)
    assert reasons(team.finish("demo")) == ["Preempted", "Completed"]


@pytest.mark.acceptance
@pytest.mark.skipif(not os.environ.get("CLUSTER_CONTROLLERS"), reason="Kueue's stand-in knows no topologies")
def test_a_jobs_pods_share_a_rack_or_wait_and_its_preparation_is_not_stranded(cluster, team):
    """Each node is a rack with two GPUs. One flavor of the queue has no topology, so Kueue implies none."""
    cluster.advertise_gpus(node1="any", node2="any")
    for node in ("node1", "node2"):
        cluster.kubectl("label", "--overwrite", "node", node, f"{RACK}=of-{node}")
    levels = [{"nodeLabel": RACK}, {"nodeLabel": "kubernetes.io/hostname"}]
    racks = {"topologyName": "racks", "nodeLabels": {"nvidia.com/gpu.product": "any"}}
    groups = [
        {
            "coveredResources": names,
            "flavors": [{"name": flavor, "resources": [{"name": name, "nominalQuota": "99G"} for name in names]}],
        }
        for flavor, names in (("racks", ["cpu", "memory", "nvidia.com/gpu"]), ("licences", ["example.com/licence"]))
    ]
    cluster.apply(
        manifest_of(KUEUE, "Topology", "racks", spec={"levels": levels}),
        manifest_of(KUEUE, "ResourceFlavor", "racks", spec=racks),
        manifest_of(KUEUE, "ResourceFlavor", "licences", spec={}),
        manifest_of(KUEUE, "ClusterQueue", team.name, spec={"namespaceSelector": {}, "resourceGroups": groups}),
    )
    team.apply(manifest_of(KUEUE, "LocalQueue", "default", spec={"clusterQueue": team.name}))

    def submit(name, launcher, script=SUCCEED, prepare="never", **nodes):
        resources = {"cpu": "100m", "memory": "64Mi", "gpu": {}} | nodes
        job = scripted_job(script, name, resources=resources, runPolicy={"launcher": launcher, "prepare": prepare})
        team.apply(merged(labelled(job, queue_name="default"), {"metadata": {"annotations": {TOPOLOGY: RACK}}}))

    def placed(name):
        pods = [pod for pod in team.items("pods") if pod["metadata"]["name"].startswith(f"{name}-")]
        return [pod["spec"]["nodeName"] for pod in pods if pod["metadata"]["annotations"].get(TOPOLOGY) == RACK]

    for launcher in LAUNCHERS:
        submit(f"two-{launcher}", launcher, f"sleep 3; {SUCCEED}", "always", nodes=2)
        assert team.finish(f"two-{launcher}")["preparation"]["queue"] == "default"
        assert placed(f"two-{launcher}") in (["node1"] * 2, ["node2"] * 2)
        (pod_set,) = workload_of(team, f"two-{launcher}")["spec"]["podSets"]
        assert pod_set["topologyRequest"]["podIndexLabel"].endswith("-index")
        submit(f"three-{launcher}", launcher, nodes=3)
        says(team, "2 out of 3", f"three-{launcher}")
        team.kubectl("delete", "trainingjob", f"three-{launcher}")
    submit("fewer", "auto", SLEEP, nodes=4, minNodes=1)
    assert team.finish("fewer", "Running")["attempts"][-1]["nodes"] == 2
    assert placed("fewer") in (["node1"] * 2, ["node2"] * 2)
