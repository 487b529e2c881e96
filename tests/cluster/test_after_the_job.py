"""What a job leaves for later: its log, its cost, and a model to serve."""

import re

import pytest

from tests.cluster.jobs import manifest_of, tiny_job
from tests.support.jobs import manifest, with_faults
from tests.support.paths import TRAINMASTER, require_external
from tests.support.waiting import wait_for
from trainmaster.api.documents import dump_documents, load_documents

pytestmark = pytest.mark.cluster
GPU = {"resources": {"gpu": {"type": "h100-sxm"}}}
JOBS = {
    "model": {},
    "adapter": GPU | {"lora": {}, "model": {"source": "hf://meta-llama/Llama-3.1-70B"}},
    "bucket": GPU | {"lora": {}, "output": {"location": "gs://bucket/run"}, "envFrom": [{"secretRef": {"name": "a"}}]},
    "embeddings": {"task": "embed"},
}


def deployed(cluster, tmp_path, name, *options):
    (tmp_path / "job.yaml").write_text(dump_documents([manifest(name, **JOBS[name])]))
    return cluster.run(TRAINMASTER, "deploy", tmp_path / "job.yaml", *options).stdout


def dry_run(team, text):
    done = team.cluster.run(
        "kubectl", "-n", team.name, "apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=text
    )
    assert not done.stderr  # where Pod Security warns of a Deployment


def test_deploys_objects_and_their_pods_pass_a_restricted_namespace(cluster, team, tmp_path):
    printed = {name: deployed(cluster, tmp_path, name) for name in JOBS}
    templates = {name: load_documents(text, name)[0]["spec"]["template"] for name, text in printed.items()}
    pods = [manifest_of("v1", "Pod", name, spec=template["spec"]) for name, template in templates.items()]
    wait_for(lambda: team.items("serviceaccounts"))
    dry_run(team, "---\n".join(printed.values()) + dump_documents(pods))


@pytest.mark.acceptance
def test_kserves_own_schema_takes_the_inference_services(cluster, team, tmp_path):
    cluster.kubectl("apply", "--server-side", "-f", require_external("crds/serving.kserve.io_inferenceservices.yaml"))
    cluster.wait_for_crds()
    dry_run(team, "---\n".join(deployed(cluster, tmp_path, name, "--kserve") for name in JOBS))


def test_the_log_of_a_job_that_ran_out_of_memory_outlives_its_pods(cluster, team, outputs):
    faults = with_faults({"*": [["exhaust_memory_at", "training.trainer:Trainer.train_step", 3]]})
    policy = {"ttlAfterFinished": "0s", "backoffLimit": 0}
    team.apply(tiny_job(env=faults, resources={"memory": "1Gi"}, runPolicy=policy))
    assert team.finish("demo", "Failed")["reason"] == "HostOutOfMemory"
    wait_for(lambda: not team.items("pods"))
    through_a_pod = cluster.run(TRAINMASTER, "logs", "demo", "-n", team.name).stdout
    assert re.search(r"(?s)--- Attempt 1\n.*step 2/4.*--- Attempt 1 ended. HostOutOfMemory", through_a_pod), (
        through_a_pod
    )
    assert (
        cluster.run(TRAINMASTER, "logs", "demo", "-n", team.name, f"--volume=models={outputs}").stdout == through_a_pod
    )
    wait_for(lambda: not team.items("pods"))
