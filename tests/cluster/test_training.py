import re
import subprocess

import pytest

from tests.cluster.harness.stand_ins import UPSTREAM_CRD
from tests.cluster.jobs import reasons, tiny_job
from tests.support import reference, scratch
from tests.support.jobs import prompt_learning, read_rows, with_faults
from tests.support.marks import LAUNCHERS, every_launcher
from tests.support.paths import TRAINMASTER, require_external
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
LONG = {"maxSteps": 20}


@every_launcher("pytorchjob")
def test_two_nodes_train_through_each_launcher(cluster, team, train, outputs, launcher):
    held_out = {"validation": [{"source": "pvc://data/validation.jsonl"}]}
    policy = {"launcher": launcher, "restartsInPlace": 0}  # spare ranks would import torch on the cores that train
    slow = with_faults({"*": [["sleep_at", "training.trainer:Trainer.train_step", None, 0.2]]})
    team.apply(tiny_job(resources={"nodes": 2}, training=LONG, data=held_out, runPolicy=policy, env=slow))
    watch = cluster.spawn("kubectl", "-n", team.name, "get", "trainingjobs", "-w", stdout=subprocess.PIPE, text=True)
    status = team.finish("demo")
    watch.terminate()

    header, *rows = watch.communicate()[0].splitlines()
    assert header.split() == ["NAME", "PHASE", "STEP", "LOSS", "TOKENS/S", "GPUS", "ETA", "AGE"]
    assert len({match[1] for row in rows if (match := re.match(r"demo +Running +\d+ +(\d\.\d+)", row))}) >= 2
    assert reasons(status) == ["Completed"]
    assert status["model"] == "pvc://models/demo/model"
    assert status["progress"]["step"] == status["checkpoints"]["latest"]["step"] == 20
    assert {c["type"]: c["status"] for c in status["conditions"]} == {
        "Ready": "True",
        "Succeeded": "True",
        "Reconciling": "False",
        "Stalled": "False",
    }
    assert len(team.items(f"{launcher}s")) == 1
    assert {pod["spec"]["nodeName"] for pod in team.items("pods")} == {"node1", "node2"}
    # The operator writes the status first. Its events and its metrics follow.
    wait_for(lambda: {"AttemptCreated", "CheckpointSaved", "Completed"} <= {e["reason"] for e in team.items("events")})

    losses = [line["loss"] for line in read_rows(outputs / "demo/metrics.jsonl")]
    assert losses == pytest.approx(train(training=LONG).losses, abs=1e-4)
    reference.load(outputs / "demo/model")

    (url,) = cluster.operator_urls()
    wait_for(lambda: f'trainmaster_job_step{{name="demo",namespace="{team.name}"}} 20.0' in cluster.fetch(url))
    scores = status["evaluation"]
    series = f'trainmaster_job_score{{metric="loss",name="demo",namespace="{team.name}",when="after"}}'
    wait_for(lambda: f"{series} {scores['after']['loss']}" in cluster.fetch(url))
    assert scores["summary"] in team.kubectl("get", "trainingjob", "demo", "-o", "wide")
    team.kubectl("delete", "trainingjob", "demo")
    wait_for(lambda: team.name not in cluster.fetch(url) and not team.items("pods"))


def test_the_upstream_crd_accepts_what_render_prints(cluster):
    if not UPSTREAM_CRD.exists():
        pytest.skip(f"{UPSTREAM_CRD} is absent")
    for example in ("llama3-sft", "smollm2-squad"):
        for launcher in LAUNCHERS:
            rendered = cluster.run(TRAINMASTER, "render", f"examples/{example}.yaml", "--launcher", launcher).stdout
            assert "created" in cluster.kubectl(
                "create", "--dry-run=server", "--validate=strict", "-f", "-", stdin=rendered
            )


def test_a_wrong_data_path_fails_once_and_an_edit_revives_the_job(team):
    """It exits 1, as a broken collective does, but is not retried."""
    team.apply(tiny_job(data={"train": [{"source": "pvc://data/trian.jsonl"}]}))
    status = team.finish("demo", "Failed")
    assert reasons(status) == ["DataNotFound"]
    assert re.search(
        r"spec\.data\.train\[0\]\.source: pvc://data/trian.jsonl does not exist.*train.jsonl", status["message"]
    )

    team.apply(tiny_job())
    assert reasons(team.finish("demo")) == ["DataNotFound", "Completed"]


@pytest.mark.acceptance
def test_a_gpt_learns_shakespeare_from_scratch_on_two_megatron_stages(team, outputs):
    text = require_external("data/tinyshakespeare.txt")
    team.claim("corpus", text.parent)
    settings = scratch.settings("gpt-124m", "pvc://data/llama", f"pvc://corpus/{text.name}")
    team.apply(tiny_job(**settings, resources={"nodes": 2}, parallelism={"pipeline": 2}))
    status = team.finish("demo", seconds=400)
    assert status["plan"]["engine"] == "megatron"
    scratch.assert_beats_unigrams(outputs / "demo", text, status["progress"]["validationLoss"])


@pytest.mark.acceptance
def test_prompts_are_learned_on_two_nodes(team, train, outputs):
    team.apply(tiny_job(**prompt_learning(), resources={"nodes": 2}))
    assert team.finish("demo")["model"] == "pvc://models/demo/model"
    losses = [line["loss"] for line in read_rows(outputs / "demo/metrics.jsonl")]
    assert losses == pytest.approx(train(**prompt_learning()).losses, abs=1e-4)
