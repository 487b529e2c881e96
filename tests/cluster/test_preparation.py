"""GPU jobs on nodes that advertise GPUs and have none. Only a trainer that starts finds that out."""

import json
import shutil
import sys
from datetime import datetime

import pytest

from tests.cluster.jobs import reasons, tiny_job
from tests.support.jobs import with_faults, write_rows
from tests.support.marks import in_acceptance
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
ON_A_GPU = {"resources": {"gpu": {"type": "l4"}}}


@pytest.fixture(autouse=True)
def gpus(cluster):
    cluster.advertise_gpus(node1="NVIDIA-L4", node2="NVIDIA-L4")


@pytest.mark.parametrize(
    "cases", [("token", "large"), in_acceptance(("path", "row", "tools", "conflict"))], ids="-".join
)
def test_what_cannot_work_fails_by_name_and_no_pod_asks_for_a_gpu(cluster, team, train, data, outputs, cases):
    hub = cluster.spawn(
        sys.executable, "-m", "tests.support.hub", "10.200.0.1", 8099, "org/gated", data / "llama", "hf_right"
    )
    token = {
        "HF_ENDPOINT": "http://10.200.0.1:8099",
        "HF_TOKEN": "hf_wrong_0123456789",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    (outputs / "broken.jsonl").write_text((data / "train.jsonl").read_text() + '{"context": ')
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    write_rows(
        outputs / "tools.jsonl", [{"messages": chat, "tools": [{"type": "function", "function": {"name": "lookup"}}]}]
    )
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    large = shutil.copytree(data / "llama", outputs / "large")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 40, "num_attention_heads": 64}
    (large / "config.json").write_text(json.dumps({"model_type": "olmo2", "vocab_size": 100_000} | sizes))
    train("conflict", training={"seed": 5})
    jobs = {
        "token": (
            "BadCredentials",
            {
                "model": {"source": "hf://org/gated"},
                "env": [{"name": key, "value": text} for key, text in token.items()],
            },
        ),
        "path": ("DataNotFound", {"data": {"train": [{"source": "pvc://data/trian.jsonl"}]}}),
        "row": ("BadData", {"data": {"train": [{"source": "pvc://models/broken.jsonl"}]}}),
        "tools": ("BadData", {"data": {"train": [{"source": "pvc://models/tools.jsonl"}], "chatTemplate": plain}}),
        "conflict": ("OutputConflict", {}),
        "large": ("DoesNotFit", {"model": {"source": "pvc://models/large"}}),
    }
    jobs = {name: jobs[name] for name in cases}
    for name, (_, changes) in jobs.items():
        job = tiny_job(name, **ON_A_GPU, **changes, output={"location": f"pvc://models/{name}"})
        job["spec"]["podTemplate"]["spec"] |= {"runtimeClassName": "nvidia", "nodeSelector": {"pool": "not-yet-up"}}
        team.apply(job)
    statuses = {name: team.finish(name, "Failed") for name in jobs}
    hub.kill()
    assert {name: (status["reason"], reasons(status)) for name, status in statuses.items()} == {
        name: (reason, []) for name, (reason, _) in jobs.items()
    }
    assert "tools" not in cases or "leaves out the tool" in statuses["tools"]["message"]
    assert "nvidia.com/gpu" not in json.dumps([pod["spec"]["containers"] for pod in team.items("pods")])


@pytest.mark.acceptance
def test_a_preparation_that_meets_everything_ends_well_and_health_is_right_throughout(cluster, team, outputs):
    def preparing(number):
        def reached(status):
            true = {each["type"] for each in status["conditions"] if each["status"] == "True"}
            assert true == {"Reconciling"}, status
            return status.get("preparation", {}).get("number") == number and status["reason"] == "Preparing"

        return team.wait("demo", reached)

    held = with_faults({"*": [["wait_for_file_at", "run.prepare:load_data", "/volumes/models/go"]]})
    team.apply(tiny_job(**ON_A_GPU, env=held, runPolicy={"backoffLimit": 0}))
    preparing(1)
    (pod,) = team.items("pods")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
    path = f"/api/v1/namespaces/{team.name}/pods/{pod['metadata']['name']}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))
    preparing(2)
    team.patch("demo", runPolicy={"suspend": True})
    team.finish("demo", "Suspended")
    team.patch("demo", runPolicy={"suspend": False})
    preparing(3)
    team.patch("demo", training={"sequenceLength": 200})
    preparing(4)
    team.patch("demo", training={"maxSteps": 9})
    cluster.restart_operator()
    preparing(4)
    (outputs / "go").touch()

    status = team.wait("demo", lambda status: reasons(status))
    assert (status["preparation"]["number"], status["preparation"]["reason"], status["failures"]) == (4, "Prepared", 0)
    assert (status["plan"]["checked"], len(list(outputs.glob("demo/cache/*/trainmaster.json")))) == (True, 1)
    (pod,) = wait_for(team.pods_after_preparation)
    requests = pod["spec"]["containers"][0]["resources"]["requests"]
    assert (requests["nvidia.com/gpu"], requests["memory"] != "4Gi") == ("1", True)


@pytest.mark.acceptance
def test_a_cached_model_is_read_only_and_all_seconds_held_are_in_a_stage(cluster, team, data, tmp_path, reinstalled):
    hub = cluster.spawn(
        sys.executable, "-m", "tests.support.hub", "10.200.0.1", 8099, "org/gated", data / "llama", "hf_right"
    )
    (cache := tmp_path / "cache").mkdir()
    cache.chmod(0o777)
    team.claim("hub-models", cache)
    cluster.helm_install(jobs={"modelCache": "hub-models"})
    faults = {
        "*": [["cpu_for_a_gpu"], ["sleep_at", "engines.fsdp2.engine:Fsdp2Engine.step", None, 1]],
        "1.0": [["signal_at", "training.trainer:Trainer.train_step", 6, 9]],
    }
    variables = {"HF_ENDPOINT": "http://10.200.0.1:8099", "HF_TOKEN": "hf_right", "HF_HUB_DISABLE_TELEMETRY": "1"}
    job = tiny_job(
        **ON_A_GPU,
        model={"source": "hf://org/gated"},
        training={"maxSteps": 8, "precision": "fp32", "compile": False},
        checkpoints={"everySteps": 3, "background": False},
        env=[*with_faults(faults), *({"name": key, "value": text} for key, text in variables.items())],
    )
    team.apply(job)
    status = team.finish("demo")
    hub.kill()
    assert len(list(cache.glob(f"{team.name}/org/gated/*/model.safetensors"))) == 1
    (pod,) = team.pods_after_preparation()
    assert [
        each["readOnly"] for each in pod["spec"]["containers"][0]["volumeMounts"] if each["name"] == "model-cache"
    ] == [True]

    stages, ran = status["gpuSecondsByStage"], pod["status"]["containerStatuses"][0]["state"]["terminated"]
    held = datetime.fromisoformat(ran["finishedAt"]) - datetime.fromisoformat(ran["startedAt"])
    print(stages, held.total_seconds())
    assert sum(stages.values()) == status["gpuSeconds"] == pytest.approx(held.total_seconds(), abs=3)
    assert (stages["training"] >= 8, stages["redone"] >= 2, stages["starting"] > 0, stages["compiling"]) == (
        True,
        True,
        True,
        0,
    )
    series = (
        f'trainmaster_job_stage_gpu_seconds{{name="demo",namespace="{team.name}",stage="redone"}} {stages["redone"]}.0'
    )
    wait_for(lambda: series in cluster.fetch(cluster.operator_urls()[0]))
