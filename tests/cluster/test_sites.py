"""Namespaces with quotas and rules, an admin's settings, and parts of the cluster that are late or broken."""

import json
import time

import pytest

from tests.cluster.harness import OPERATOR_NAMESPACE
from tests.cluster.harness.stand_ins import schemaless_crd
from tests.cluster.jobs import SLEEP, manifest_of, reasons, say, scripted_job, tiny_job
from tests.support.jobs import merged
from tests.support.marks import every_launcher
from tests.support.waiting import wait_for
from trainmaster import kube as api

pytestmark = pytest.mark.cluster
SUCCEED = say("Completed", 0)


def set_quota(team, hard):
    team.apply(manifest_of("v1", "ResourceQuota", "q", spec={"hard": hard}))
    wait_for(lambda: team.items("resourcequotas")[0]["status"].get("hard") == hard)


def all_pods(team, count):
    wait_for(lambda: len(team.items("pods")) == count)
    return team.items("pods")


@pytest.mark.acceptance
def test_a_first_node_that_starts_late_is_waited_for(team, launcher):
    """Longer than the stand-in's workers would wait for a Master."""
    job = tiny_job(resources={"nodes": 2}, runPolicy={"launcher": launcher, "backoffLimit": 0})
    job["spec"]["podTemplate"]["spec"]["schedulingGates"] = [{"name": "example.com/late"}]
    team.apply(job)
    first, second = sorted(pod["metadata"]["name"] for pod in all_pods(team, 2))
    for pod, delay in ((second, 25), (first, 0)):
        team.kubectl("patch", "pod", pod, "--type=merge", "-p", '{"spec": {"schedulingGates": null}}')
        time.sleep(delay)
    status = team.finish("demo")
    assert (reasons(status), status["restarts"]) == (["Completed"], 0)


def test_a_model_of_unknown_size_meets_a_limit_range_and_a_quota_on_limits(team, launcher):
    limit = {"type": "Container", "min": {"cpu": "300m"}, "max": {"memory": "3Gi"}, "default": {"memory": "64Mi"}}
    team.apply(manifest_of("v1", "LimitRange", "r", spec={"limits": [limit]}))
    set_quota(team, {"limits.cpu": "8", "limits.memory": "8Gi"})
    team.apply(scripted_job(SUCCEED, runPolicy={"launcher": launcher, "startTimeout": "30s"}))
    team.finish("demo")
    (pod,) = team.items("pods")
    assert pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "300m", "memory": "1Gi"},
        "limits": {"cpu": "1500m", "memory": "3Gi"},
    }


@every_launcher("job")
def test_half_a_job_lets_go_and_starts_whole_once_there_is_room(team, launcher):
    set_quota(team, {"pods": "1"})
    policy = {"launcher": launcher, "backoffLimit": 0, "partialStartTimeout": "4s"}
    team.apply(scripted_job(SLEEP, resources={"nodes": 2}, runPolicy=policy))
    status = team.wait("demo", lambda status: "PartialStart" in reasons(status))
    assert "exceeded quota" in status["attempts"][0]["message"]
    wait_for(lambda: "1" not in [pod["metadata"]["labels"]["trainmaster.dev/attempt"] for pod in team.items("pods")])
    set_quota(team, {"pods": "2"})
    status = team.finish("demo", "Running")
    assert (status["failures"], status["restarts"]) == (0, 0)


@every_launcher("job")
def test_a_dead_webhook_shows_in_status_and_the_job_starts_when_it_is_gone(cluster, team, launcher):
    hook = {
        "name": "dead.example.com",
        "clientConfig": {"url": "https://127.0.0.1:1/validate"},
        "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": [f"{launcher}s"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": team.name}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    cluster.apply(
        manifest_of("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", team.name, webhooks=[hook])
    )
    time.sleep(1)  # until the API server has taken it up
    team.apply(scripted_job(SUCCEED, runPolicy={"launcher": launcher}))
    assert "dead.example.com" in team.wait("demo", lambda status: status["reason"] == "ChildRefused")["message"]
    cluster.kubectl("delete", "validatingwebhookconfiguration", team.name)
    assert reasons(team.finish("demo")) == ["Completed"]


def test_mig_slices_and_dra_claims_make_gpu_jobs_and_a_network_claim_does_not(team, launcher):
    def claiming(name, device_class, count, **resources):
        request = {"name": "r", "exactly": {"deviceClassName": device_class, "count": count}}
        team.apply(
            manifest_of(
                "resource.k8s.io/v1", "ResourceClaimTemplate", name, spec={"spec": {"devices": {"requests": [request]}}}
            )
        )
        job = scripted_job(SLEEP, name, runPolicy={"launcher": launcher}, resources=resources)
        pod = job["spec"]["podTemplate"]["spec"]
        pod["resourceClaims"] = [{"name": "c", "resourceClaimTemplateName": name}]
        pod["containers"][0]["resources"] = {"claims": [{"name": "c"}]}
        return job

    team.apply(claiming("cards", "gpu.nvidia.com", 2))
    team.apply(claiming("fabric", "compute-domain-default-channel.nvidia.com", 1, gpu={"perNode": 4}))
    team.apply(
        scripted_job(
            SLEEP, "slice", runPolicy={"launcher": launcher}, resources={"extra": {"nvidia.com/mig-3g.40gb": 1}}
        )
    )
    pods = all_pods(team, 3)
    containers = [pod["spec"]["containers"][0] for pod in pods]
    assert [each["resources"].get("limits", {}) for each in containers] == [
        {},
        {"nvidia.com/gpu": "4"},
        {"nvidia.com/mig-3g.40gb": "1"},
    ]
    assert "NVIDIA_VISIBLE_DEVICES" not in json.dumps(containers)
    assert [team.status(name)["plan"]["gpus"] for name in ("cards", "fabric", "slice")] == [2, 4, 1]


@every_launcher("job")
def test_a_job_trains_as_the_user_that_its_namespace_assigns_and_warns_of_too_little_locked_memory(
    cluster, team, launcher
):
    """The policy plays OpenShift, which fills in a UID of the namespace's range."""
    cluster.kubectl("annotate", "namespace", team.name, "openshift.io/sa.scc.uid-range=1000680000/10000")
    patch = "[JSONPatch{op: 'add', path: '/spec/securityContext/runAsUser', value: 1000680000}]"
    policy = {
        "matchConstraints": {
            "resourceRules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
            ],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": team.name}},
        },
        "matchConditions": [{"name": "unset", "expression": "!has(object.spec.securityContext.runAsUser)"}],
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
        "reinvocationPolicy": "Never",
    }
    version = "admissionregistration.k8s.io/v1beta1"
    cluster.apply(
        manifest_of(version, "MutatingAdmissionPolicy", team.name, spec=policy),
        manifest_of(version, "MutatingAdmissionPolicyBinding", team.name, spec={"policyName": team.name}),
    )
    capacity = json.dumps({"status": {"capacity": {"rdma/ib": "8"}}})
    cluster.kubectl("patch", "node", "node2", "--subresource=status", "--type=merge", "-p", capacity)
    time.sleep(2)
    job = tiny_job(runPolicy={"launcher": launcher}, resources={"extra": {"rdma/ib": 1}})
    job["spec"]["podTemplate"]["spec"]["containers"][0]["command"] = [
        "sh",
        "-c",
        "ulimit -l 64; exec trainmaster-trainer",
    ]
    team.apply(job)
    assert "asks for rdma/ib, but its pods may lock only" in team.finish("demo")["warnings"][0]
    (pod,) = team.items("pods")
    assert (pod["spec"]["securityContext"]["runAsUser"], "fsGroup" in pod["spec"]["securityContext"]) == (
        1000680000,
        False,
    )


def test_an_admins_settings_reach_jobs_pods_and_metrics(cluster, team, lax_team, reinstalled):
    cluster.apply(schemaless_crd(api.resource_of("scheduling.volcano.sh/v1beta1", "PodGroup")))
    everywhere = {"launcher": "job", "labels": ["team"], "maxGpus": 2, "activeDeadline": "3s"}
    everywhere["podTemplate"] = {"metadata": {"annotations": {"note": "$(HOME) {{ stays }}"}}}
    cluster.helm_install(jobs=everywhere, namespaceJobs={lax_team.name: {"requireQueue": True}})
    team.apply(merged(scripted_job(SLEEP), {"metadata": {"labels": {"team": "speech", "other": "x"}}}))
    team.apply(scripted_job(SLEEP, "large", resources={"gpu": {"perNode": 4}}))
    lax_team.apply(scripted_job(SLEEP))
    (pod,) = wait_for(lambda: team.items("pods"))
    assert (pod["metadata"]["labels"]["team"], "other" in pod["metadata"]["labels"]) == ("speech", False)
    assert pod["metadata"]["annotations"]["note"] == "$(HOME) {{ stays }}"
    status = team.finish("demo", "Failed")
    assert (status["reason"], status["attempts"][0]["launcher"]) == ("DeadlineExceeded", "job")
    assert "jobs.maxGpus" in team.finish("large", "Failed")["message"]
    assert lax_team.finish("demo", "Pending")["reason"] == "QueueRequired"
    (url,) = cluster.operator_urls()
    series = f'trainmaster_job_labels{{label_team="speech",name="demo",namespace="{team.name}"}} 1.0'
    wait_for(lambda: series in cluster.fetch(url))
    for port, path in ((9090, "metrics"), (8080, "healthz")):
        ask = f"import urllib.request as r; print(r.urlopen('http://[::1]:{port}/{path}').status)"
        assert (
            cluster.kubectl("-n", OPERATOR_NAMESPACE, "exec", "deploy/trainmaster", "--", "python", "-c", ask)
            == "200\n"
        )

    job = scripted_job(SLEEP, "gang", resources={"nodes": 2})
    job["spec"]["podTemplate"]["spec"]["schedulerName"] = "volcano"
    team.apply(job)
    (group,) = wait_for(lambda: team.items("podgroups"))
    assert group["spec"] == {"minMember": 2}
    team.patch("gang", runPolicy={"suspend": True})
    wait_for(lambda: not team.items("podgroups"))
