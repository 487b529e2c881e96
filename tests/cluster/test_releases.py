"""Installing over an earlier release, or beside what one has left."""

import subprocess

import pytest

from tests.cluster.harness import HOST_MOUNTS, OPERATOR_NAMESPACE
from tests.cluster.jobs import reasons, say, scripted_job, step_of, tiny_job
from tests.compatibility.releases import LAST_RELEASE, STORED
from tests.support.marks import in_acceptance
from tests.support.paths import ROOT

pytestmark = pytest.mark.cluster
CRD = "trainingjobs.trainmaster.dev"
RELEASES = sorted(folder.name for folder in STORED.iterdir())
RANK_MODULES = {"2309f00": "trainmaster_trainer.rank", "5061f2c": "trainmaster_trainer.startup.rank"}


def mounts_of_release(commit, folder):
    """They put its code in the place of the checkout's. Its chart is unpacked too."""
    archive = subprocess.run(
        ["git", "archive", commit, "helm", "operator", "trainer_image"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"This checkout's history does not have {commit}")
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return [
        {"name": "host", "mountPath": str(ROOT / name), "subPath": f"{folder}/{name}".lstrip("/"), "readOnly": True}
        for name in ("operator", "trainer_image")
    ]


@pytest.mark.parametrize("commit", RELEASES)
def test_the_image_of_an_earlier_release_is_refused_at_once(team, tmp_path, commit):
    job = tiny_job()
    job["spec"]["podTemplate"]["spec"]["containers"][0]["volumeMounts"] += mounts_of_release(commit, tmp_path)
    team.apply(job)
    status = team.finish("demo", "Failed")
    assert (reasons(status), "older than the operator" in status["message"]) == (["InvalidSpec"], True)


def test_the_chart_is_installed_again_under_another_name(cluster, team, reinstalled):
    cluster.run("helm", "uninstall", "trainmaster", "-n", OPERATOR_NAMESPACE, "--wait")
    cluster.helm_install("other")
    try:
        team.apply(scripted_job(say("Completed", 0)))
        team.finish("demo")
        cluster.kubectl("annotate", "crd", CRD, "--overwrite", "trainmaster.dev/digest=older")
        with pytest.raises(
            AssertionError, match=f"kubectl annotate crd {CRD} --overwrite meta.helm.sh/release-name=other"
        ):
            cluster.helm_install("other")
    finally:
        cluster.kubectl("annotate", "crd", CRD, "trainmaster.dev/digest-")
        cluster.run("helm", "uninstall", "other", "-n", OPERATOR_NAMESPACE, "--wait")


@pytest.mark.parametrize(
    ("commit", "launchers"),
    [(LAST_RELEASE, ["job"]), *(in_acceptance(commit, ["job", "pytorchjob"]) for commit in RELEASES)],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_jobs_that_run_under_an_earlier_operator_finish_under_this_one(
    cluster, lax_team, outputs, tmp_path, commit, launchers, reinstalled
):
    """That release's own chart, operator and trainer, taken from git."""
    in_its_place = mounts_of_release(commit, tmp_path)
    cluster.helm_install(chart=tmp_path / "helm/trainmaster", extraVolumeMounts=[*HOST_MOUNTS, *in_its_place])
    for launcher in launchers:
        job = tiny_job(launcher, resources={"nodes": 2}, runPolicy={"launcher": launcher})
        job["spec"]["podTemplate"]["spec"]["containers"][0]["volumeMounts"] += in_its_place
        job["spec"]["training"]["maxSteps"] = 80
        job["spec"]["output"] = {"location": f"pvc://models/{launcher}"}
        lax_team.apply(job)
        lax_team.reach_step(launcher, 1)
        for rank in (ranks := cluster.processes(RANK_MODULES[commit])):  # so that they do not finish first
            rank.suspend()
    try:
        pods = sorted(pod["metadata"]["uid"] for pod in lax_team.items("pods"))
        assert len(pods) == 2 * len(launchers)
        cluster.helm_install()
        for launcher in launchers:
            lax_team.wait(launcher, lambda status: "acceptedSpec" in status and status["phase"] == "Running")
    finally:
        for rank in ranks:
            rank.resume()
    for launcher in launchers:
        status = lax_team.finish(launcher)
        assert (reasons(status), status["restarts"], step_of(status)) == (["Completed"], 0, 80)
    assert sorted(pod["metadata"]["uid"] for pod in lax_team.items("pods")) == pods
