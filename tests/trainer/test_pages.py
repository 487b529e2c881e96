"""The report, the model card and comparisons."""

import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial

import pytest
import transformers
from huggingface_hub import ModelCard
from typer.testing import CliRunner

from tests.compatibility.releases import STORED
from tests.support import hooks
from tests.support.jobs import manifest, merged, prompt_learning, with_faults, write_rows
from tests.support.paths import ROOT
from tests.support.training import CLASSIFY, PREFERENCE, SHORT_RUN, on_file
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome, Report
from trainmaster.cli.main import app
from trainmaster_trainer.output.pages.facts import RunFacts
from trainmaster_trainer.output.pages.report import report_page
from trainmaster_trainer.storage.paths import StoragePath

pytestmark = pytest.mark.slow
HOSTILE = "</dd><script>document.title='ran'</script><img src=x>"
SECRET = "s3cr3t&<token>"


@pytest.fixture
def hostile(tmp_path):
    rows = [{"prompt": f"{HOSTILE} {number} {SECRET}", "completion": HOSTILE} for number in range(6)]
    source = [{"source": write_rows(tmp_path / "<b>rows|`.jsonl", rows)}]
    return {
        "data": {"train": source, "validation": source, "allowOverlap": True},
        "evaluation": {"generate": {"maxNewTokens": 4}},
    }


def test_the_report_is_self_contained_marks_restarts_and_keeps_text_as_text(train, hostile):
    train("run", hook=partial(hooks.stop_during_step, 2), expect="Preempted", **hostile)
    result = train("run", environment={"MY_TOKEN": SECRET}, **hostile)
    page = (result.folder / "report.html").read_text()
    assert result.report.report_page == "pvc://models/run/report.html"
    assert not re.search(r"<script|<img|<b>rows|<link|https?://|s3cr3t", page)
    expected = ("&lt;script&gt;", 'class="restart" d="M50.0', "It is unclear whether", "Training steps", "on rank 0")
    assert [text for text in expected if text not in page] == []


def run_command(tmp_path, data, /, **changes):
    file = tmp_path / "job.json"
    file.write_text(
        json.dumps(manifest(**merged(merged(SHORT_RUN, {"output": {"location": str(tmp_path / "run")}}), changes)))
    )
    return subprocess.run(
        [sys.executable, "-m", "trainmaster", "run", file, f"--volume=data={data}"], capture_output=True, text=True
    )


KILLED = {
    "env": with_faults({"*": [["signal_at", "training.trainer:Trainer.train_step", 3, 9]]}),
    "runPolicy": {"backoffLimit": 0, "restartsInPlace": 0},
}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [(KILLED, "Crashed"), ({"data": {"train": [{"source": "pvc://data/<i>"}]}}, "DataNotFound")],
    ids=["killed", "at the start"],
)
def test_a_failed_run_has_a_report_too(tmp_path, data, changes, reason):
    assert f"{tmp_path}/run/report.html" in run_command(tmp_path, data, **changes).stderr
    page = (tmp_path / "run/report.html").read_text()
    assert (f"It failed: {reason}" in page, "<polyline" in page, "<i>" in page) == (True, reason == "Crashed", False)


def test_a_long_runs_report_is_small_and_keeps_a_spike(tmp_path):
    keys = ("loss", "validationLoss", "gradNorm", "learningRate", "seconds", "accuracy", "rewardMargin")
    steps = [{"step": step} | dict.fromkeys(keys, 777.0 if step == 54_321 else 1 / step) for step in range(1, 100_001)]
    samples = [dict.fromkeys(("prompt", "expected", "before", "after"), "<" * 50_000)] * 500
    launches = [{"firstStep": step, "seconds": {"Training": 1}} for step in range(1, 100_000, 20)]
    run = RunFacts(StoragePath(str(tmp_path), "run"), {}, steps, {"samples": samples}, launches)
    page = report_page(run, Outcome.of(Reason.COMPLETED, ""), Report())
    assert (len(page.encode()) < 2e6, ">777<" in page) == (True, True)


@pytest.mark.parametrize(
    ("folder", "changes"),
    [
        ("model", {}),
        ("adapter", {"lora": {}, "model": {"addTokens": ["<a>"]}}),
        ("adapter", CLASSIFY | {"lora": {}}),
        ("model", prompt_learning()),
    ],
    ids=["model", "adapter", "classifier", "prompts"],
)
def test_the_cards_code_loads_the_result(train, data, folder, changes):
    result = train(**merged(changes, {"model": {"source": str(data / "llama")}}))
    card, names = ModelCard.load(result.folder / folder / "README.md"), {}
    exec(
        re.search(r"```python(.*?)```", card.text, re.DOTALL)[1].replace(
            "path/to/this/folder", str(result.folder / folder)
        ),
        names,
    )
    assert (names["model"] is not None, card.data.tags[0]) == (True, "trainmaster")
    assert "vllm serve" not in card.text, "it cannot load these as adapters"


def vllm_settings(text, places):
    """The stop tokens and the largest rank that vLLM takes from the text's command for an adapter."""
    command = next(each for each in re.findall(r"```sh(.*?)```", text, re.DOTALL) if "--enable-lora" in each)
    words = [places.get(word, word) for word in shlex.split(command.replace("\\\n", ""))]
    flags, base = dict(itertools.pairwise(words)), words[2]
    stops = transformers.GenerationConfig.from_pretrained(flags.get("--generation-config", base)).eos_token_id
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.get("--tokenizer", base))
    tokens = {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}
    return set(tokenizer.convert_ids_to_tokens(list(tokens))), int(flags["--max-lora-rank"])


def test_vllm_stops_at_the_token_that_an_adapter_was_taught_by_the_docs_command_and_the_cards(train, data, tmp_path):
    base, tokenizer = tmp_path / "base", transformers.AutoTokenizer.from_pretrained(data / "llama")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|done|>"]})
    model = transformers.AutoModelForCausalLM.from_pretrained(data / "llama")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|done|>{% endfor %}"
    chats = on_file("chats.jsonl") | {"chatTemplate": template + "{{ 'assistant:' if add_generation_prompt }}"}
    adapter = train(model={"source": str(base)}, lora={"rank": 24}, data=chats).folder / "adapter"
    places = {"BASE": base, "runs/tuned/adapter": adapter, "path/to/this/folder": adapter}
    assert "<|done|>" in vllm_settings((ROOT / "docs/serving.md").read_text(), places)[0]
    assert vllm_settings((adapter / "README.md").read_text(), places) == ({"<|endoftext|>", "<|done|>"}, 32)


def test_the_card_has_the_scores_and_no_row_or_secret(train, hostile):
    config = {"model": {"config": {"hidden_act": "quick_gelu"}}}
    card = (train(environment={"MY_TOKEN": "quick_gelu"}, **hostile | config).folder / "model/README.md").read_text()
    assert re.search(r"\| f1 \| [\d.]+ \| [\d.]+ \|", card)
    assert not re.search("script|s3cr3t|quick_gelu", card)


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


def test_a_comparison_has_the_scores_and_only_the_settings_that_differ(train, hostile, tmp_path):
    runs = [
        train(name, optimizer={"learningRate": rate}, **hostile).folder
        for name, rate in (("[red]slow", 1e-5), ("<i>fast", 1e-2))
    ]
    found = json.loads(compare(*runs, "-o", "json").stdout)
    assert found["settings"] == {"optimizer.learningRate": [1e-5, 1e-2]}
    assert found["runs"][1]["after"]["loss"] < found["runs"][0]["after"]["loss"] < found["runs"][0]["before"]["loss"]
    text = compare(*runs, "--html", tmp_path / "page.html").stdout
    assert ("[red]slow" in text, "globalBatchSize" in text, bool(re.search(r"\nloss .*\) \*", text))) == (
        True,
        False,
        True,
    )
    assert "&lt;i&gt;fast" in (tmp_path / "page.html").read_text()


def test_stored_runs_can_be_compared_and_a_folder_without_one_is_named(tmp_path):
    assert "unfinished" in compare(*sorted(STORED.glob("*/models/lora-*"))).stdout
    assert "holds no run.json" in compare(tmp_path).stderr


@pytest.mark.acceptance
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("kind", ["sft", "preference", "failed"])
def test_a_browser_without_a_network_shows_the_report(tmp_path, data, hostile, kind):
    pairs = merged(PREFERENCE, {"data": {"validation": PREFERENCE["data"]["train"], "allowOverlap": True}})
    run_command(tmp_path, data, **{"sft": hostile, "preference": pairs, "failed": hostile | KILLED}[kind])
    browser = ["unshare", "--net", "chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile"]
    page = (tmp_path / "run/report.html").as_uri()
    for width in (1280, 500):
        subprocess.run(
            [*browser, f"--window-size={width},2000", f"--screenshot={tmp_path}/{width}.png", page], check=True
        )
    shown = subprocess.check_output([*browser, "--dump-dom", page], text=True)
    assert ("<title>run: report</title>" in shown, "<script" in shown, "&lt;script&gt;" in shown) == (
        True,
        False,
        kind != "preference",
    )
