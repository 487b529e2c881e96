"""`trainmaster deploy`. The cluster's tests give its output to an API server."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.support.jobs import manifest, prompt_learning
from trainmaster.api.documents import load_documents
from trainmaster.cli.main import app

LLAMA = {"model": {"source": "hf://meta-llama/Llama-3.1-8B-Instruct"}}
SECRETS = {
    "envFrom": [{"secretRef": {"name": "keys"}}],
    "env": [{"name": "HF_ENDPOINT", "value": "http://hub"}, {"name": "WANDB_API_KEY", "value": "secret"}],
}


@pytest.fixture
def deploy(tmp_path):
    def invoke(*options, code=0, **changes):
        (tmp_path / "job.yaml").write_text(json.dumps(manifest(**changes)))
        done = CliRunner().invoke(app, ["deploy", str(tmp_path / "job.yaml"), *options], catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done.stderr if code else load_documents(done.stdout, "deploy")

    return invoke


def pod_of(objects):
    return objects[0]["spec"]["template"]["spec"]


def test_a_model_is_served_from_its_claim_without_the_jobs_secrets(deploy):
    deployment, service = deploy(**SECRETS, podTemplate={"spec": {"serviceAccountName": "trainer"}})
    pod = deployment["spec"]["template"]["spec"]
    assert pod["containers"][0]["args"][:2] == ["/volumes/models/demo/model", "--served-model-name=demo"]
    claims = [each["persistentVolumeClaim"] for each in pod["volumes"][2:]]
    assert claims == [{"claimName": "models", "readOnly": True}]
    assert not any(word in json.dumps(pod) for word in ("keys", "WANDB", "serviceAccountName"))
    assert service["spec"]["type"] == "ClusterIP"
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]


def test_an_adapter_is_served_on_the_commit_and_with_the_rank_that_it_has(deploy, tmp_path):
    (server,) = pod_of(deploy(**LLAMA, **SECRETS, lora={}))["containers"]
    (tmp_path / "adapter_config.json").write_text('{"r": 8, "rank_pattern": {"q": 24}, "revision": "abc"}')
    _, *script, folder, _, _ = server["command"]
    started = subprocess.check_output([sys.executable, *script, tmp_path, "echo", *server["args"]], text=True)
    assert started.startswith("meta-llama/Llama-3.1-8B-Instruct --served-model-name=demo-base")
    assert started.endswith(f"--tokenizer={folder} --generation-config={folder} --max-lora-rank=32 --revision=abc\n")
    assert (server["envFrom"], server["env"][-1]) == (SECRETS["envFrom"], SECRETS["env"][0])


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_only_the_container_that_copies_from_a_bucket_has_its_keys(deploy, scheme):
    template = {"metadata": {"labels": {"azure.workload.identity/use": "true"}}, "spec": {"serviceAccountName": "a"}}
    key = {"name": "key", "mountPath": "/keys"}
    template["spec"]["volumes"] = [{"name": "key", "secret": {"secretName": "key"}}]
    template["spec"]["containers"] = [{"name": "pytorch", "volumeMounts": [key]}]
    objects = deploy(**SECRETS, output={"location": f"{scheme}://bucket/run"}, podTemplate=template)
    (download,), (server,) = pod_of(objects)["initContainers"], pod_of(objects)["containers"]
    assert download["command"][-2:] == [f"{scheme}://bucket/run/model", server["args"][0]]
    assert ("envFrom" in download, "envFrom" in server, pod_of(objects)["serviceAccountName"]) == (True, False, "a")
    assert (key in download["volumeMounts"], key in server["volumeMounts"]) == (True, False)
    assert template["spec"]["volumes"][0] in pod_of(objects)["volumes"]
    assert "azure.workload.identity/use" in objects[0]["spec"]["template"]["metadata"]["labels"]


@pytest.mark.parametrize(
    ("size", "card", "gpus"), [("8B", "h100-sxm", 1), ("8B", "t4", 2), ("70B", "h100-sxm", 4), ("70B", "b200", 1)]
)
def test_it_takes_the_fewest_gpus_that_hold_the_weights(deploy, size, card, gpus):
    job = {"model": {"source": f"hf://meta-llama/Llama-3.1-{size}"}, "resources": {"gpu": {"type": card, "perNode": 8}}}
    pod = pod_of(deploy(**job))
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": gpus}
    assert (f"--tensor-parallel-size={gpus}" in pod["containers"][0]["args"], "affinity" in pod) == (gpus > 1, True)


def test_a_job_without_gpus_is_served_on_cpu_unless_asked(deploy):
    on_cpu, on_gpu = (pod_of(deploy(*options))["containers"][0] for options in ((), ("--gpus=1",)))
    assert ("-cpu:" in on_cpu["image"], "limits" in on_cpu["resources"]) == (True, False)
    assert ("-cpu:" in on_gpu["image"], on_gpu["resources"]["limits"]) == (False, {"nvidia.com/gpu": 1})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lora": {"quantize": "nf4"}}, "lora.quantize"),
        ({"lora": {"variant": "dora"}}, "lora.variant"),
        ({"lora": {"alsoTrain": ["lm_head"]}}, "lora.alsoTrain"),
        ({"lora": {"targetModules": ["experts"]}}, "lora.targetModules"),
        ({"lora": {}, "model": {"addTokens": ["<a>"]}}, "model.addTokens"),
        ({"lora": {}, "model": {"source": "pvc://models/a/checkpoints/step-00000003-w1"}}, "model.source"),
    ],
)
def test_an_adapter_that_vllm_would_not_serve_as_it_was_trained_must_be_merged(deploy, changes, words):
    refusal = deploy(code=2, **changes)
    assert (refusal.startswith(f"spec.{words}"), "Set lora.merge: true" in refusal) == (True, True)
    assert pod_of(deploy("--set=lora.merge=true", **changes))["containers"][0]["args"][0].endswith("/demo/model")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (prompt_learning(), "cannot serve learned prompts"),
        ({"output": {"location": "runs/demo"}}, "--set output.location=pvc://CLAIM/PATH"),
        ({"lora": {}, "model": {"source": "job://other"}}, "not in this file"),
    ],
)
def test_what_no_pod_could_serve_is_refused(deploy, changes, words):
    assert words in deploy(code=2, **changes)


def test_names_and_paths_stay_text(deploy):
    name = "1.very-" + "long" * 30
    deployment, service = deploy(name=name, output={"location": "pvc://models/$(HF_TOKEN) a=b"})
    assert (len(service["metadata"]["name"]) <= 63, service["metadata"]["name"][:8]) == (True, "t1-very-")
    assert pod_of([deployment])["containers"][0]["args"][0] == "/volumes/models/$$(HF_TOKEN) a=b/model"


def test_kserve_is_told_to_make_no_ingress(deploy):
    (service,) = deploy("--kserve")
    assert list(service["metadata"]["labels"].values()) == ["cluster-local"] * 2
    assert service["spec"]["predictor"]["containers"][0]["name"] == "kserve-container"
