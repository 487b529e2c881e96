import json
import shutil

import pytest

from tests.support.hub import Hub
from tests.support.jobs import write_rows

pytestmark = pytest.mark.slow
SHORT = {"prompt": "Say", "completion": " yes"}
LONG_PROMPT = {"prompt": " the" * 300, "completion": " yes"}


def source(file):
    return {"train": [{"source": str(file)}]}


@pytest.fixture
def hub(tmp_path, data):
    hub = Hub()
    hub.publish("org/llama", data / "llama")
    hub.variables = hub.environment(tmp_path / "hf")
    yield hub
    hub.close()


def test_rows_without_room_for_a_target_are_counted(train, tmp_path):
    rows = [SHORT, LONG_PROMPT, {"prompt": "Say", "completion": " the" * 300}]
    report = train(data=source(write_rows(tmp_path / "some.jsonl", rows)) | {"overlong": "truncate"}).report
    assert report.data.train.to_json() == {"kept": 2, "truncated": 1, "dropped": 1}
    assert "1 were dropped" in report.warnings[0]
    assert (
        "sequenceLength"
        in train(data=source(write_rows(tmp_path / "none.jsonl", [LONG_PROMPT])), expect="BadData").message
    )


@pytest.mark.parametrize(
    ("changes", "reason", "advice"),
    [
        ({"model": {"source": "org/llama"}}, "ModelNotFound", "hf://org/name"),
        ({"model": {"source": "pvc://data"}}, "ModelNotFound", "no config.json"),
        ({"model": {"config": {"num_hiden_layers": 2}}}, "InvalidSpec", "Is it num_hidden_layers"),
        ({"model": {"config": {"intermediate_size": 48}}}, "UnsupportedModel", "cannot change the size"),
        ({"model": {"config": {"num_hidden_layers": 5}}}, "UnsupportedModel", "hold no model.layers.4"),
        ({"training": {"sequenceLength": 9999}}, "InvalidSpec", "512 positions"),
        ({"model": {"source": "pvc://data/bloom"}, "training": {"packing": True}}, "InvalidSpec", "training.packing"),
        ({"output": {"location": "pvc://data/train.jsonl/x"}}, "OutputNotWritable", "spec.output.location"),
        ({"resources": {"gpu": {"perNode": 1}}}, "InvalidSpec", "sees 0"),
    ],
)
def test_what_cannot_work_is_named(train, changes, reason, advice):
    assert advice in train(expect=reason, environment={"CUDA_VISIBLE_DEVICES": ""}, **changes).message


def test_a_gated_model_needs_a_token_which_then_stays_secret(train, hub):
    hub.gated["org/llama"] = token = "hf_a-test-token"
    settings = {"model": {"source": "hf://org/llama"}}
    refused = train(ranks=2, environment=hub.variables, expect="BadCredentials", **settings)
    assert "gated" in refused.message
    assert "HF_TOKEN" in refused.message
    result = train(
        environment=hub.variables | {"HF_TOKEN": token}, env=[{"name": "HF_TOKEN", "value": token}], **settings
    )
    assert token not in (result.folder / "run.json").read_text()


@pytest.mark.acceptance
def test_a_missing_repository_or_revision_is_named(train, hub):
    for model in ({"source": "hf://org/lama"}, {"source": "hf://org/llama", "revision": "v9"}):
        assert model["source"] in train(model=model, environment=hub.variables, expect="ModelNotFound").message
    assert "org/none" in train(data=source("hf://org/none"), environment=hub.variables, expect="DataNotFound").message


@pytest.mark.acceptance
def test_a_run_keeps_its_commit_when_the_branch_moves(train, hub, data):
    settings = {"model": {"source": "hf://org/llama"}, "environment": hub.variables}
    train("run", training={"maxSteps": 2}, **settings)
    hub.publish("org/llama", data / "gpt2")
    assert train("run", **settings).losses == train().losses


@pytest.mark.acceptance
def test_a_hub_data_set_trains_as_the_same_file_does(train, hub, data, tmp_path):
    (tmp_path / "set").mkdir()
    for name in ("train.jsonl", "validation.jsonl"):
        shutil.copy(data / name, tmp_path / "set")
    commit = hub.publish("org/set", tmp_path / "set")
    sources = source("hf://org/set") | {"validation": [{"source": "hf://org/set", "split": "validation[:2]"}]}
    result = train(data=sources, environment=hub.variables)
    assert result.losses == train().losses
    assert result.report.data.validation.kept == 2
    assert commit in json.loads((result.folder / "run.json").read_text())["pins"].values()
    wrong = {"train": [{"source": "hf://org/set", "split": "tarin"}]}
    assert "tarin" in train(data=wrong, environment=hub.variables, expect="DataNotFound").message
