import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from tests.support import hooks, reference
from tests.support.jobs import merged, write_rows
from tests.support.models import download
from tests.support.previews import generate
from tests.support.s3 import R2, SECRET, Google, behaving_like, s3_server
from tests.support.training import EMBED, Result, pretraining, reward
from trainmaster.cli.main import app
from trainmaster_trainer.data.indexed import write_indexed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def downloaded(files, prefix, folder):
    files.get(f"test/{prefix}/", f"{folder}/", recursive=True)
    return Result(folder, "", "", None)


@pytest.mark.acceptance
def test_a_lora_job_on_s3_is_killed_resumes_and_equals_a_plain_peft_loop(train, s3, tmp_path):
    files, variables = s3
    base = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [
        [{"role": "user", "content": ask}, {"role": "assistant", "content": said}]
        for ask, said in [("Capital of Peru?", "Lima."), ("Two and two?", "It makes four.")]
    ]
    files.put(f"{base}/", "test/base/", recursive=True)
    files.put_file(write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats]), "test/chats/a.jsonl")
    settings = {
        "model": {"source": "s3://test/base"},
        "lora": {"rank": 4, "merge": True},
        "data": {"train": [{"source": "s3://test/chats/*.jsonl"}]},
        "training": {"globalBatchSize": 2},
        "checkpoints": {"everySteps": 1},
        "output": {"location": "s3://test/lora"},
        "environment": variables,
    }
    train(
        hook=partial(hooks.signal_at, "training.trainer:Trainer.train_step", 3, signal.SIGKILL),
        expect="Killed",
        **settings,
    )
    assert train(ranks=2, **settings).report.model == "s3://test/lora/model"
    result = downloaded(files, "lora", tmp_path / "result")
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


@pytest.mark.parametrize("parallelism", [{}, {"pipeline": 2}], ids=["fsdp2", "megatron"])
def test_two_nodes_pretrain_on_token_files_and_resume_through_s3(train, s3, tmp_path, parallelism):
    files, variables = s3
    write_indexed(tmp_path / "t", [(list(range(400)) * 5, True)], 401)
    for name in ("t.bin", "t.idx"):
        files.put_file(tmp_path / name, f"test/tokens/{name}")
    prefix = f"pretrained-{len(parallelism)}"
    local = pretraining("llama", data={"train": [{"source": f"{tmp_path}/t"}]}, parallelism=parallelism)
    remote = merged(
        local, {"data": {"train": [{"source": "s3://test/tokens/t"}]}, "output": {"location": f"s3://test/{prefix}"}}
    )
    train(ranks=2, environment=variables, hook=partial(hooks.stop_during_step, 2), expect="Preempted", **remote)
    train(ranks=2, environment=variables, **remote)
    result, expected = downloaded(files, prefix, tmp_path / "result"), train(ranks=2, **local)
    assert result.losses == expected.losses
    assert generate(f"s3://test/{prefix}", "The", "--max-tokens=4") == generate(
        expected.folder, "The", "--max-tokens=4"
    )


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_a_save_downloads_no_shard(train, s3, engine):
    downloads = partial(hooks.forbid_reading, ".distcp")
    settings = {"parallelism": {"engine": engine}, "output": {"location": f"s3://test/unread-{engine}"}}
    assert train(environment=s3[1], hook=downloads, **settings).report.checkpoints.latest.step == 4


def test_tokenize_writes_to_s3(s3, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["tokenize", f"{data}/text.txt", f"--tokenizer={data}/llama", "--output=s3://test/made/t"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert (s3[0].ls("test/made"), list(tmp_path.iterdir())) == (["test/made/t.bin", "test/made/t.idx"], [])


def test_only_one_writer_gets_a_number(s3):
    from trainmaster_trainer.storage.locations import locate

    claim = locate("s3://test/claims/1", {})
    claim.create_exclusively(json.dumps({"job": "first"}).encode())
    with pytest.raises(FileExistsError):
        claim.create_exclusively(b"{}")
    assert claim.read_json() == {"job": "first"}


def small_parts():
    """So that a checkpoint of megabytes is uploaded in parts, as a real one is."""
    import s3fs

    s3fs.S3FileSystem.default_block_size = 5 << 20


def test_r2_gets_a_checkpoint_in_parts_of_one_size(train, s3, data, tmp_path):
    config = transformers.AutoConfig.from_pretrained(data / "llama", intermediate_size=4096)
    config.save_pretrained(tmp_path / "wide")
    model = {"source": str(tmp_path / "wide"), "init": "random", "tokenizer": str(data / "llama")}
    with behaving_like(store := R2(), s3[1]) as variables:
        settings = {"model": model, "training": {"maxSteps": 1}, "output": {"location": "s3://test/r2"}}
        assert train(environment=variables, hook=small_parts, **settings).report.checkpoints.latest.step == 1
    assert max(map(len, store.uploads.values())) > 2


def as_if_large():
    """s3fs then copies every file in parts."""
    import s3fs.core

    s3fs.core.MANAGED_COPY_THRESHOLD = 1000


def test_googles_endpoint_takes_a_run_that_resumes_and_replaces_its_model(train, s3, tmp_path):
    with behaving_like(Google(), s3[1]) as variables:
        settings = {"environment": variables, "hook": as_if_large, "output": {"location": "s3://test/google"}}
        train(training={"maxSteps": 2}, **settings)
        train(**settings)
    result, expected = downloaded(s3[0], "google", tmp_path / "result"), train()
    assert result.losses == expected.losses
    torch.testing.assert_close(result.weights, expected.weights)


_RIVALS = """
import threading
from concurrent.futures import ThreadPoolExecutor
from trainmaster_trainer.storage.locations import locate

claim, together = locate("s3://test/rivals/1", {}), threading.Barrier(4)
(claim.parent / "absent").remove()

def take(name):
    together.wait()
    try:
        return claim.create_exclusively(name.encode()) or name
    except FileExistsError:
        return ""

print("".join(ThreadPoolExecutor(4).map(take, "abcd")), claim.fs.cat_file(claim.path).decode())
"""


class SlowGoogle(Google):
    """The first write of the number arrives seconds after it was sent."""

    def __init__(self):
        self.delays = [4]

    def refusal(self, method, path, headers, body, exists):
        if method == "PUT" and path.endswith("/1") and self.delays:
            time.sleep(self.delays.pop())
        return super().refusal(method, path, headers, body, exists)


def test_the_ticket_of_a_killed_writer_holds_nobody_up_for_good(s3, monkeypatch):
    from trainmaster_trainer.storage.locations import locate

    monkeypatch.setattr("trainmaster_trainer.storage.s3._ABANDONED_SECONDS", 0.5)
    s3[0].pipe_file("test/left/.1.ticket-old", b"")
    locate("s3://test/left/1", {}).create_exclusively(b"mine")
    assert (s3[0].ls("test/left"), s3[0].cat("test/left/1")) == (["test/left/.1.ticket-old", "test/left/1"], b"mine")


def test_only_one_writer_gets_a_number_on_googles_endpoint_which_ignores_the_condition(s3):
    with behaving_like(SlowGoogle(), s3[1]) as variables:
        said = subprocess.check_output([sys.executable, "-c", _RIVALS], env=os.environ | variables, text=True)
    winners, stored = said.split()
    assert winners == stored


@pytest.mark.parametrize(
    ("source", "changed", "reason", "advice"),
    [
        ("s3://test/none.jsonl", {}, "DataNotFound", "s3://test/none.jsonl does not exist"),
        ("s3://nobucket/a.jsonl", {}, "DataNotFound", "nobucket"),
        ("s3://test/a.jsonl", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"}, "BadCredentials", "AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_faults_are_named(train, s3, source, changed, reason, advice):
    message = train(data={"train": [{"source": source}]}, environment=s3[1] | changed, expect=reason).message
    assert advice in message
    assert SECRET not in message


@pytest.mark.acceptance
def test_a_sweep_on_s3_scores_each_turns_own_weights_and_a_job_starts_from_its_checkpoint(train, s3):
    job = {
        "data": {"validation": [{"source": "pvc://data/validation.jsonl"}]},
        "evaluation": {"generate": {"maxNewTokens": 4, "functions": [reward("token_sum")["function"]]}},
        "sweep": {"parameters": {"optimizer.learningRate": [1e-3, 1e-2]}, "metric": "token_sum"},
    }
    on_s3, on_disk = train(output={"location": "s3://test/sweep"}, environment=s3[1], **job), train(**job)
    assert (on_s3.report.evaluation, on_s3.report.commits) == (on_disk.report.evaluation, on_disk.report.commits)
    start = {"source": on_s3.report.checkpoints.latest.location}
    later = train(model=start, output={"location": "s3://test/later"}, environment=s3[1])
    assert later.report.progress.loss == train(model={"source": str(on_disk.folder / "model")}).report.progress.loss


def test_an_embedding_models_subfolder_is_written_replaced_and_read(train, s3):
    files, variables = s3
    for steps in (1, 2):
        train(environment=variables, output={"location": "s3://test/embedder"}, training={"maxSteps": steps}, **EMBED)
    files.invalidate_cache()
    assert json.loads(files.cat("test/embedder/model/1_Pooling/config.json"))["pooling_mode_lasttoken"]
    result = train(environment=variables, model={"source": "s3://test/embedder/model"}, **EMBED)
    assert json.loads((result.folder / "run.json").read_text())["fingerprint"]["the model's pooling"] == "lasttoken"
