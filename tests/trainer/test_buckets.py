"""Jobs whose models, data and output are in buckets."""

import asyncio
import json
import math
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peft
import pytest
import torch
from typer.testing import CliRunner

from tests.support import hooks, reference
from tests.support.jobs import merged, write_rows
from tests.support.marks import in_acceptance
from tests.support.models import download
from tests.support.previews import generate
from tests.support.proxy import refused
from tests.support.stores import on_stores
from tests.support.training import EMBED, Trainer, downloaded, grpo, pretraining, reward
from tests.support.vision import noise, save_vision_model
from tests.support.waiting import wait_for
from trainmaster.cli.main import app
from trainmaster_trainer.data.indexed import write_indexed

pytestmark = pytest.mark.slow


@on_stores()
def test_a_lora_job_is_killed_resumes_and_equals_a_plain_peft_loop(train, store, tmp_path):
    files, variables = store.files, store.variables
    base = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [
        [{"role": "user", "content": ask}, {"role": "assistant", "content": said}]
        for ask, said in [("Capital of Peru?", "Lima."), ("Two and two?", "It makes four.")]
    ]
    files.put(f"{base}/", "test/base/", recursive=True)
    files.put_file(write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats]), "test/chats/a.jsonl")
    settings = {
        "model": {"source": store.url("base")},
        "lora": {"rank": 4, "merge": True},
        "data": {"train": [{"source": store.url("chats/*.jsonl")}]},
        "training": {"globalBatchSize": 2},
        "checkpoints": {"everySteps": 1},
        "output": {"location": store.url("lora")},
        "environment": variables,
    }
    train(
        hook=partial(hooks.signal_at, "training.trainer:Trainer.train_step", 3, signal.SIGKILL),
        expect="Killed",
        **settings,
    )
    assert train(ranks=2, **settings).report.model == store.url("lora/model")
    result = downloaded(store, "lora", tmp_path / "result")
    assert result.column("step") == [1, 2, 3, 4]
    assert result.checkpoints == ["step-00000003-w2", "step-00000004-w2"]
    assert sum(file.stat().st_size for file in result.folder.glob("checkpoints/*4-w2/*")) < 25e6, "the base is 540 MB"
    assert list(result.folder.glob("tensorboard/events*"))

    model, tokenizer = reference.load(base)
    tokens = torch.tensor([tokenizer.apply_chat_template(chats[0])["input_ids"]])
    with torch.no_grad():
        adapted = peft.PeftModel.from_pretrained(model, result.folder / "adapter")(tokens).logits
        torch.testing.assert_close(
            reference.load(result.folder / "model")[0](tokens).logits, adapted, atol=1e-3, rtol=0
        )

    untrained = merged(
        settings, {"model": {"source": base}, "lora": {"merge": False}, "output": {"location": "pvc://models/start"}}
    )
    start = train("start", hook=partial(hooks.instead_of_training, hooks.nothing), **untrained).folder
    plain = peft.PeftModel.from_pretrained(reference.load(base)[0], start / "adapter", is_trainable=True)
    examples = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(chat)["input_ids"][:-1]
        examples.append((torch.tensor([whole]), torch.tensor([[-100] * len(prompt) + whole[len(prompt) :]])))
    assert result.losses == pytest.approx(reference.train(plain, examples, 4)[0], abs=1e-3)


@on_stores("s3")
@pytest.mark.parametrize("parallelism", [{}, {"pipeline": 2}], ids=["fsdp2", "megatron"])
def test_two_nodes_pretrain_on_token_files_and_resume_through_a_bucket(train, store, tmp_path, parallelism):
    files, variables = store.files, store.variables
    write_indexed(tmp_path / "t", [(list(range(400)) * 5, True)], 401)
    for name in ("t.bin", "t.idx"):
        files.put_file(tmp_path / name, f"test/tokens/{name}")
    prefix = f"pretrained-{len(parallelism)}"
    local = pretraining("llama", data={"train": [{"source": f"{tmp_path}/t"}]}, parallelism=parallelism)
    remote = merged(
        local, {"data": {"train": [{"source": store.url("tokens/t")}]}, "output": {"location": store.url(f"{prefix}")}}
    )
    train(ranks=2, environment=variables, hook=partial(hooks.stop_during_step, 2), expect="Preempted", **remote)
    train(ranks=2, environment=variables, **remote)
    result, expected = downloaded(store, prefix, tmp_path / "result"), train(ranks=2, **local)
    assert result.losses == expected.losses
    assert generate(store.url(f"{prefix}"), "The", "--max-tokens=4") == generate(
        expected.folder, "The", "--max-tokens=4"
    )


@on_stores("s3", "gs", "az")
def test_tokenize_writes_to_a_bucket(store, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["tokenize", f"{data}/text.txt", f"--tokenizer={data}/llama", f"--output={store.url('made/t')}"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert (store.files.ls("test/made"), list(tmp_path.iterdir())) == (["test/made/t.bin", "test/made/t.idx"], [])


@on_stores()
def test_a_sweep_scores_each_turns_own_weights_and_a_job_starts_from_its_checkpoint(train, store):
    job = {
        "data": {"validation": [{"source": "pvc://data/validation.jsonl"}]},
        "evaluation": {"generate": {"maxNewTokens": 4, "functions": [reward("token_sum")["function"]]}},
        "sweep": {"parameters": {"optimizer.learningRate": [1e-3, 1e-2]}, "metric": "token_sum"},
    }
    in_bucket, on_disk = (
        train(output={"location": store.url("sweep")}, environment=store.variables, **job),
        train(**job),
    )
    assert (in_bucket.report.evaluation, in_bucket.report.commits) == (
        on_disk.report.evaluation,
        on_disk.report.commits,
    )
    start = {"source": in_bucket.report.checkpoints.latest.location}
    later = train(model=start, output={"location": store.url("later")}, environment=store.variables)
    assert later.report.progress.loss == train(model={"source": str(on_disk.folder / "model")}).report.progress.loss


@on_stores("s3")
def test_an_embedding_models_subfolder_is_written_replaced_and_read(train, store):
    files, variables = store.files, store.variables
    for steps in (1, 2):
        train(environment=variables, output={"location": store.url("embedder")}, training={"maxSteps": steps}, **EMBED)
    files.invalidate_cache()
    assert json.loads(files.cat("test/embedder/model/1_Pooling/config.json"))["pooling_mode_lasttoken"]
    result = train(environment=variables, model={"source": store.url("embedder/model")}, **EMBED)
    assert json.loads((result.folder / "run.json").read_text())["fingerprint"]["the model's pooling"] == "lasttoken"


@on_stores("s3")
@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_a_save_downloads_no_shard(train, store, engine):
    def forbid_reading(method, path, *_):
        is_details = store.scheme == "gs" and "alt=media" not in path
        if method == "GET" and path.partition("?")[0].endswith(".distcp") and not is_details:
            return refused(403, "AccessDenied")
        return None

    settings = {"parallelism": {"engine": engine}, "output": {"location": store.url(f"unread-{engine}")}}
    with store.behind(forbid_reading) as variables:
        assert train(environment=variables, **settings).report.checkpoints.latest.step == 4


def assert_same_run(result, expected):
    assert result.losses == expected.losses
    torch.testing.assert_close(result.weights, expected.weights, atol=0, rtol=0)


@on_stores("gs", "az")
@pytest.mark.parametrize(
    ("target", "call"),
    [
        ("output.checkpoints:commit", 1),
        in_acceptance("storage.uploads:_Upload.write", 40),  # within a shard
        in_acceptance("storage.uploads:WholeUploads.rename", 1),
        in_acceptance("output.replacing:commit", 1),
        in_acceptance("storage.buckets:BucketPath.move_to", 3),  # with half of the new model in place
        in_acceptance("output.replacing:write_versioned", 1),
    ],
)
def test_a_kill_leaves_a_model_that_loads_and_costs_no_step(train, store, tmp_path, target, call):
    """A finished run is made longer, so that it has a checkpoint and a model to lose."""
    name = f"killed-{target.replace(':', '.')}"
    settings = {"environment": store.variables, "output": {"location": store.url(name)}, "checkpoints": {"keepLast": 1}}
    train(training={"maxSteps": 2}, **settings)
    train(hook=partial(hooks.signal_at, target, call, signal.SIGKILL), expect="Killed", **settings)
    reference.load(downloaded(store, name, tmp_path / "killed").folder / "model")
    assert not train(**settings).report.warnings
    assert_same_run(result := downloaded(store, name, tmp_path / "result"), train())
    assert (len(result.checkpoints), list(result.folder.glob(".next*"))) == (1, [])


def without_waits():
    """Between the retries of the clouds' libraries."""
    sleep = asyncio.sleep
    asyncio.sleep = lambda *_: sleep(0)


@on_stores()
def test_an_outage_at_any_moment_is_named_and_loses_nothing(train, store, tmp_path):
    """At eight moments, evenly spread over the requests of a run that resumes, saves and replaces its model."""
    plan = {}

    def outage(*_):
        plan["seen"] += 1
        return plan["seen"] > plan["answered"] and refused(503, "SlowDown")

    def run(name, answered=math.inf, **changes):
        plan.update(seen=0, answered=answered)
        settings = {"output": {"location": store.url(name)}, "checkpoints": {"keepLast": 1}}
        return train(environment=variables, hook=without_waits, **settings, **changes)

    with store.behind(outage) as variables:
        run("unbroken", training={"maxSteps": 2})
        run("unbroken")
        for answered in [plan["seen"] * number // 9 for number in range(1, 9)]:
            run(name := f"outage-{answered}", training={"maxSteps": 2})
            run(name, answered, expect="StorageUnreachable")
            reference.load(downloaded(store, name, tmp_path / f"cut-{name}").folder / "model")
            run(name)
            assert_same_run(downloaded(store, name, tmp_path / name), train())


@on_stores()
def test_a_second_job_is_refused_while_the_first_writes_and_a_replaced_writer_commits_nothing(train, store, tmp_path):
    settings = {"environment": store.variables, "output": {"location": store.url("two")}}
    train(training={"maxSteps": 2}, **settings)
    stalled = partial(hooks.wait_for_file_at, "training.trainer:Trainer.train_step", tmp_path / "go")
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(train, hook=stalled, expect="OutputConflict", **settings)
        try:
            wait_for(lambda: store.files.exists("test/two/writers/2"))
            rival = Trainer(train.data, train.outputs)(uid="rival", expect="OutputConflict", **settings)
            train(training={"maxSteps": 3}, **settings)  # a later attempt of the first job
        finally:
            (tmp_path / "go").touch()
        first.result()
    assert "Another job" in rival.message
    assert_same_run(result := downloaded(store, "two", tmp_path / "result"), train(training={"maxSteps": 3}))
    assert not list(result.folder.glob("checkpoints/*-w2/trainmaster.json"))


@on_stores()
def test_images_a_function_and_an_adapter_are_read_from_a_bucket(train, store, tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    for number in range(2):
        noise(number).save(folder / f"{number} #1.png")
    rows = [{"image": f"{number} #1.png", "prompt": "What?", "completion": "Noise."} for number in range(2)]
    write_rows(folder / "rows.jsonl", rows)
    shutil.copy(reward("token_sum")["function"].partition(":")[0], folder)
    store.files.put(f"{folder}/", "test/inputs/", recursive=True)
    model = {"source": save_vision_model("llava", tmp_path / "llava")}

    def losses(inputs, output):
        settings = {"environment": store.variables, "training": {"maxSteps": 1}}
        seeing = train(model=model, data={"train": [{"source": f"{inputs}/rows.jsonl"}]}, **settings)
        train(lora={}, output={"location": output}, **settings)
        rewarded = train(
            lora={"from": f"{output}/adapter"}, **grpo({"function": f"{inputs}/rewards.py:token_sum"}), **settings
        )
        return seeing.losses, rewarded.column("reward"), rewarded.column("gradNorm")

    assert losses(store.url("inputs"), store.url("adapted")) == losses(folder, str(tmp_path / "adapted"))


@on_stores("s3")
def test_a_missing_file_is_named_with_what_is_there(train, store):
    store.files.pipe_file("test/typo/rows.jsonl", b"{}")
    source = store.url("typo/row.jsonl")
    message = train(data={"train": [{"source": source}]}, environment=store.variables, expect="DataNotFound").message
    assert f"{source} does not exist. {store.url('typo')} holds: rows.jsonl" in message
