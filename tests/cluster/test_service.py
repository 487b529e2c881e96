"""Trainmaster as a platform team installs it, and as its users reach it."""

import json
import subprocess
import sys
import time
from urllib.parse import quote

import pytest
from ruamel.yaml import YAML

from tests.cluster.harness import HOME, HOST_MOUNTS, HOST_VOLUME, OPERATOR_NAMESPACE
from tests.cluster.jobs import SLEEP, endless_job, reasons, reporting, say, scripted_job, step_of
from tests.support.paths import ROOT, TRAINMASTER
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
SUCCEED = say("Completed", 0)
CHART = ROOT / "helm/trainmaster"


def may(cluster, user, *request):
    return cluster.run("kubectl", "auth", "can-i", "--as", user, *request, check=False).returncode == 0


@pytest.mark.acceptance
def test_an_upgrade_disturbs_no_job_and_prometheus_sees_it_train(cluster, team, tmp_path, reinstalled):
    team.apply(endless_job(data={"validationFraction": 0.1}, evaluation={"everySteps": 5}))
    # Only a GPU gives an MFU, so that one comes from a script.
    team.apply(scripted_job(reporting({"progress": {"step": 1, "maxSteps": 2, "mfu": 0.5}}), "other"))
    before, pods = team.reach_step("demo", 6), [pod["metadata"]["uid"] for pod in team.items("pods")]

    def active():
        return sorted("trainmaster_operator_active 1.0" in cluster.fetch(url) for url in cluster.operator_urls())

    cluster.helm_install(replicas=2, podAnnotations={"upgraded": "yes"})
    status = team.reach_step("demo", step_of(team.status("demo")) + 5)
    wait_for(lambda: active() == [False, True])
    assert (reasons(status), status["restarts"], step_of(status) > step_of(before)) == ([None], 0, True)
    assert [pod["metadata"]["uid"] for pod in team.items("pods")] == pods

    targets = [url.split("/")[2] for url in cluster.operator_urls()]
    scrape = {"job_name": "operator", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (tmp_path / "prometheus.json").write_text(json.dumps({"scrape_configs": [scrape]}))
    options = [f"--config.file={tmp_path}/prometheus.json", f"--storage.tsdb.path={tmp_path}/series"]
    server = cluster.spawn("prometheus", *options, "--web.listen-address=127.0.0.1:9099", stderr=subprocess.DEVNULL)

    def query(text):
        answer = cluster.fetch(f"http://127.0.0.1:9099/api/v1/query?query={quote(text)}", check=False)
        return json.loads(answer)["data"]["result"] if answer else []

    wait_for(lambda: query('changes(trainmaster_job_loss{name="demo"}[1m]) > 2'))
    for panel in json.loads((CHART / "files/dashboard.json").read_text())["panels"]:
        (target,) = panel["targets"]
        series = query(target["expr"].replace("$namespace", team.name).replace("$job", ".*"))
        assert [each for each in series if each["value"][1] != "NaN"], panel["title"]
    server.kill()
    trainer = next(pod["status"]["podIP"] for pod in team.items("pods") if pod["metadata"]["name"].startswith("demo"))
    for url in (*cluster.operator_urls(), f"http://{trainer}:9464/metrics"):
        cluster.run("promtool", "check", "metrics", stdin=cluster.fetch(url))


def test_each_alert_fires_when_it_should_and_not_before(cluster):
    assert "SUCCESS" in cluster.run("promtool", "test", "rules", "tests/cluster/alerts.yaml").stdout


def test_what_is_not_on_an_allow_list_is_refused(team):
    additions = {
        "volumeKinds": {"volumes": [{"name": "x", "hostPath": {"path": "/"}}]},
        "serviceAccounts": {"serviceAccountName": "admin"},
    }
    for key, addition in additions.items():
        job = scripted_job(SUCCEED, key.lower())
        job["spec"]["podTemplate"]["spec"] |= addition
        team.apply(job)
        status = team.finish(key.lower(), "Failed")
        assert (status["reason"], f"allow.{key}" in status["message"]) == ("NotAllowed", True)
    assert not team.items("pods")


def test_roles_give_no_more_than_is_needed(cluster, team):
    operator = f"system:serviceaccount:{OPERATOR_NAMESPACE}:trainmaster"
    for request in ("get secrets", "list secrets", "create pods", "update trainingjobs", "get configmaps"):
        assert not may(cluster, operator, *request.split(), "-n", team.name)
    for role in ("view", "edit"):
        team.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user=may-{role}")
    assert may(cluster, "may-view", "list", "trainingjobs", "-n", team.name)
    assert not may(cluster, "may-view", "create", "trainingjobs", "-n", team.name)
    assert may(cluster, "may-edit", "create", "trainingjobs", "-n", team.name)
    assert not may(cluster, "may-edit", "update", "trainingjobs", "--subresource=status", "-n", team.name)


def test_the_chart_checks_its_values_and_renders_all_its_options(cluster):
    assert "replicaCount" in cluster.run("helm", "template", CHART, "--set=replicaCount=2", check=False).stderr
    options = ["networkPolicy.enabled=true", "networkPolicy.trainingNamespaces={default}", "monitoring.dashboard=true"]
    rendered = cluster.run("helm", "template", "other", CHART, "--set", ",".join(options)).stdout
    created = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=rendered)
    assert (created.count("networkpolicy"), created.count("configmap")) == (2, 2)
    options = ["monitoring.serviceMonitor=true", "monitoring.alerts=true", "monitoring.labels.release=prom"]
    objects = YAML().load_all(cluster.run("helm", "template", CHART, "--set", ",".join(options)).stdout)
    rules, monitor = (each for each in objects if each and each["apiVersion"].startswith("monitoring"))
    assert (monitor["metadata"]["labels"]["release"], monitor["spec"]["endpoints"][0]["honorLabels"]) == ("prom", True)
    assert rules["spec"] == YAML().load(CHART / "files/alerts.yaml")


def test_two_operators_have_a_budget_and_on_openshift_no_user_of_their_own(cluster):
    def rendered(*options):
        objects = YAML().load_all(cluster.run("helm", "template", CHART, *options).stdout)
        return {each["kind"]: each.get("spec") for each in objects if each}

    one = rendered("--set=replicas=1")
    two = rendered("--set=replicas=2,priorityClassName=high", "--api-versions=security.openshift.io/v1")
    assert "PodDisruptionBudget" not in one
    assert two["PodDisruptionBudget"]["selector"] == two["Deployment"]["selector"]
    pods = [each["Deployment"]["template"]["spec"] for each in (one, two)]
    assert [(pod.get("priorityClassName"), pod["securityContext"].get("runAsUser")) for pod in pods] == [
        (None, 1000),
        ("high", None),
    ]


@pytest.mark.acceptance
def test_nothing_is_stuck_after_an_uninstall_and_listed_namespaces_are_kept_to(cluster, team, lax_team, reinstalled):
    lax_team.apply(scripted_job(SLEEP))
    lax_team.finish("demo", "Running")
    cluster.run("helm", "uninstall", "trainmaster", "-n", OPERATOR_NAMESPACE, "--wait")
    assert lax_team.status("demo")["phase"] == "Running", "the CRD and its jobs outlive the chart"
    cluster.kubectl("delete", "namespace", lax_team.name, "--timeout=90s")

    cluster.helm_install(namespaces=[team.name])
    cluster.apply(scripted_job(SUCCEED))
    team.apply(scripted_job(SUCCEED))
    team.finish("demo")
    assert cluster.get("trainingjob", "demo")["status"] == {"observedGeneration": -1}
    assert not may(cluster, f"system:serviceaccount:{OPERATOR_NAMESPACE}:trainmaster", "list", "pods")
    cluster.kubectl("delete", "trainingjob", "demo")


SUBMIT = """
import json, sys
from trainmaster.client import Client, JobFailed, build_job
client = Client(sys.argv[1])
client.submit(build_job("demo", json.load(sys.stdin)))
try:
    print(client.wait("demo", timeout=100).reason)
except JobFailed as failure:
    print(failure.status.reason)
"""


def test_the_client_watch_and_logs_follow_a_job_and_leave_no_drift(cluster, team, outputs):
    first = f"echo one; until [ -e /volumes/models/go ]; do sleep 0.2; done; {say('Crashed')}"
    script = f"""case "$TRAINMASTER_ASSIGNMENT" in *'"attempt": 1,'*) {first};; *) echo two; {SUCCEED};; esac"""
    job = scripted_job(script)
    team.apply(job)
    follow = cluster.spawn(TRAINMASTER, "logs", "demo", "-f", "-n", team.name, stdout=subprocess.PIPE, text=True)
    assert [follow.stdout.readline() for _ in range(2)] == ["--- Attempt 1\n", "one\n"]
    (outputs / "go").touch()
    screen = cluster.run(TRAINMASTER, "watch", "demo", "-n", team.name).stdout
    assert all(words in screen for words in ("demo: Succeeded", "Said Crashed.", "AttemptCreated"))
    assert follow.stdout.read().splitlines() == [
        "--- Attempt 1 ended. Crashed: Said Crashed.",
        *("--- Attempt 2", "two", "--- Attempt 2 ended. Completed: Said Completed."),
    ]
    assert team.kubectl("diff", "-f", "-", stdin=json.dumps(job)) == ""
    assert team.items("trainingjobs")[0]["spec"] == job["spec"]
    missing = cluster.run(TRAINMASTER, "logs", "dmeo", "-n", team.name, check=False)
    assert (missing.returncode, missing.stderr) == (1, f"There is no TrainingJob dmeo in namespace {team.name}.\n")

    edited = json.dumps(scripted_job(say("BadData"))["spec"])
    assert cluster.run(sys.executable, "-c", SUBMIT, team.name, stdin=edited).stdout == "BadData\n"


@pytest.mark.acceptance
@pytest.mark.timeout(900)
def test_new_jobs_are_handled_after_the_api_was_away_and_the_token_rotated(cluster, team, tmp_path, reinstalled):
    """The token lies in a folder of the test's, and is bound to a Secret, with which it dies."""
    home = cluster.namespace(OPERATOR_NAMESPACE)
    (folder := tmp_path / "account").mkdir(mode=0o755)
    (folder / "ca.crt").write_bytes((HOME / "state/pki/ca.crt").read_bytes())

    def issue_token(secret):
        home.kubectl("create", "secret", "generic", secret)
        bound = ["--bound-object-kind=Secret", f"--bound-object-name={secret}"]
        (folder / "token").write_text(home.kubectl("create", "token", "trainmaster", *bound).strip())

    issue_token("first")
    home.claim("account", folder)
    cluster.helm_install(
        extraVolumes=[HOST_VOLUME, {"name": "account", "persistentVolumeClaim": {"claimName": "account"}}],
        extraVolumeMounts=[
            *HOST_MOUNTS,
            {"name": "account", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"},
        ],
    )
    team.apply(scripted_job(SUCCEED, "before"))
    team.finish("before")
    with cluster.paused("kube-apiserver"):
        time.sleep(180)
    wait_for(lambda: cluster.run("kubectl", "get", "--raw", "/readyz", check=False).returncode == 0)
    issue_token("second")
    home.kubectl("delete", "secret", "first")
    time.sleep(15)  # the API server remembers a good token for ten seconds
    team.apply(scripted_job(SUCCEED, "after"))
    assert reasons(team.finish("after", seconds=400))[-1] == "Completed"


UPDATE = """
import sys
from trainmaster import kube
client, job = kube.Kube(), None
for step in range(int(sys.argv[2])):
    job = job or client.get(kube.TRAINING_JOBS, sys.argv[1], "demo")
    job = client.replace_status(kube.TRAINING_JOBS, job, job["status"] | {"progress": {"step": step, "maxSteps": 1}})
"""


@pytest.mark.acceptance
def test_ten_thousand_status_updates_leave_memory_flat(cluster, team):
    team.apply(scripted_job(SLEEP))
    team.finish("demo", "Running")
    (operator,), sizes = cluster.processes("trainmaster", "operator"), []
    for count in (1000, 10_000):
        cluster.run(sys.executable, "-c", UPDATE, team.name, count)
        sizes.append(operator.memory_info().rss)
    print(f"The operator held {sizes[0] / 1e6:.1f} MB before and {sizes[1] / 1e6:.1f} MB after")
    assert step_of(team.status("demo")) == 9999
    assert sizes[1] - sizes[0] < 5e6
