"""What needs no GPU: the checks, tokenizing on many processes, and the model cache."""

import json
import shutil
import subprocess
from functools import partial

import pytest
import transformers

from tests.support import hooks
from tests.support.hub import Hub
from tests.support.jobs import manifest, merged, write_rows
from tests.support.paths import TRAINMASTER
from tests.support.training import CLASSIFY, PREFERENCE, PRETRAINING, SHORT_RUN, on_file
from trainmaster.api.report import MODEL_CACHE_VARIABLE, MountedInputs
from trainmaster_trainer.data.tokenizing import encode

pytestmark = pytest.mark.slow
ON_GPUS = {"resources": {"gpu": {"type": "h100-sxm", "perNode": 8}}}
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SMALL_BLOCKS = partial(hooks.small_blocks, 3, 2)


@pytest.fixture
def prepare(train):
    return partial(train, expect="Prepared", preparation=MountedInputs())


def contents(entry):
    files = {file.name: file.read_bytes() for file in entry.iterdir()}
    return files | {"trainmaster.json": json.loads(files["trainmaster.json"])["result"]}


def test_the_command_leaves_rows_that_training_does_not_tokenize_again(train, data, outputs, tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        json.dumps(manifest(**SHORT_RUN, **ON_GPUS, parallelism={"engine": "fsdp2"}))
    )
    volumes = [f"--volume=data={data}", f"--volume=models={outputs}"]
    said = subprocess.run([TRAINMASTER, "prepare", file, *volumes], capture_output=True, text=True, check=True).stdout
    assert "rows are tokenized" in said
    assert "Plan: fsdp2" in said
    assert {each.name for each in (outputs / "demo").iterdir()} == {"cache", "writers"}
    assert train("demo").losses == train().losses
    assert [each.name[-3:] for each in (outputs / "demo/cache").glob("*-w*")] == ["-w1"]


def test_it_plans_for_the_stated_card_with_the_real_config_and_never_reads_the_weights(prepare, data, tmp_path):
    model = shutil.copytree(data / "llama", tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"not weights")
    plan = prepare(model={"source": str(model)}, **ON_GPUS).report.plan
    assert (plan.checked, plan.gpus, plan.precision, plan.host_memory is None) == (True, 8, "bf16-mixed", False)
    (model / "model.safetensors").unlink()
    assert "has no model.safetensors" in prepare(model={"source": str(model)}, expect="ModelNotFound").message


def test_what_is_out_of_reach_is_left_alone(prepare, outputs):
    assert prepare("a", preparation=MountedInputs(output=False)).report.data.train.kept
    assert prepare(
        "b", preparation=MountedInputs(data=False, output=False), data=on_file("absent.jsonl")
    ).report.plan.checked
    assert not list(outputs.iterdir())


@pytest.mark.parametrize(
    "changes",
    [{}, {"data": on_file("chats.jsonl") | {"chatTemplate": PLAIN_TEMPLATE}}, PREFERENCE, CLASSIFY, PRETRAINING],
    ids=["squad", "chats", "pairs", "labels", "text"],
)
def test_many_processes_and_nodes_store_what_one_process_does(train, prepare, changes, tmp_path):
    if changes is PRETRAINING:
        rows = [{"text": "to be " * (number % 7), "id": number} for number in range(90)]
        changes = merged(changes, {"data": {"train": [{"source": write_rows(tmp_path / "texts.jsonl", rows)}]}})
    alone = prepare(**changes)
    shared = train(ranks=2, hook=SMALL_BLOCKS, **merged(changes, {"training": {"maxSteps": 1}}))
    (entry,) = alone.folder.glob("cache/*-w1")
    assert contents(shared.folder / "cache" / entry.name) == contents(entry)


@pytest.mark.parametrize("ranks", [1, 2])
def test_of_several_broken_rows_the_first_is_named(train, tmp_path, ranks):
    rows = [{"prompt": "a", "completion": ["b"] if number in (40, 44) else "b"} for number in range(60)]
    with open(file := write_rows(tmp_path / "rows.jsonl", rows), "a") as lines:
        lines.write("{broken")
    assert (
        "line 41:"
        in train(ranks=ranks, hook=SMALL_BLOCKS, expect="BadData", data={"train": [{"source": file}]}).message
    )


def test_a_cached_model_is_not_downloaded_again_nor_given_without_a_token_nor_trusted_if_cut_short(
    train, prepare, data, tmp_path
):
    def pod(name, token="hf_opens_it_0123"):
        hub.downloads.clear()
        variables = hub.environment(tmp_path / name) | {
            MODEL_CACHE_VARIABLE: str(tmp_path / "cache"),
            "HF_TOKEN": token,
        }
        return {"environment": variables, "model": {"source": "hf://org/gated"}}

    hub = Hub()
    hub.publish("org/gated", data / "llama")
    hub.gated["org/gated"] = "hf_opens_it_0123"
    uncached = prepare(environment=pod("none")["environment"] | {MODEL_CACHE_VARIABLE: ""}, model=pod("none")["model"])
    assert uncached.report.plan.download_bytes == (data / "llama/model.safetensors").stat().st_size
    assert prepare(**pod("first")).report.plan.download_bytes == 0
    (weights,) = tmp_path.glob("cache/org/gated/*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:1000])
    prepare(**pod("second"))
    assert hub.downloads == ["model.safetensors"]
    assert (train(**pod("third")).losses, hub.downloads) == (train().losses, [])
    assert "gated" in train(expect="BadCredentials", **pod("stranger", token="")).message
    hub.close()


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "CodeLlamaTokenizer"])
def test_the_quick_way_to_the_tokenizer_gives_its_own_tokens_whatever_it_was_asked_before(data, kind):
    tokenizer = getattr(transformers, kind).from_pretrained(data / "llama", unk_token="a")
    texts = ["one two three", "", "a <FILL_ME> é\n  b", f"x{tokenizer.eos_token}y"]
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    tokenizer(texts, truncation=True, max_length=4)
    assert encode(tokenizer, texts) == expected
