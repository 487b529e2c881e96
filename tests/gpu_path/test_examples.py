"""The examples at full size and compiled, from preparation to a scored export. Only their locations are replaced."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers
from safetensors import safe_open

from tests.null_gpu.cards import card
from tests.null_gpu.collectives import mismatches
from tests.null_gpu.observation import read_counts
from tests.support.architectures import write_empty_model
from tests.support.jobs import read_rows, with_faults, write_rows
from tests.support.paths import ROOT
from trainmaster.planning.presets import PRESETS

pytestmark = [pytest.mark.null_gpu, pytest.mark.acceptance, pytest.mark.timeout(1800)]
EXAMPLES = {
    "llama3-sft": ("llama3-8b", "train.jsonl", ("h100-sxm", 2), "model"),
    "llama3-lora-chat": ("llama3-8b", "chats.jsonl", ("l40s", 1), "model"),
    "qwen-dpo": ("qwen2.5-7b", "pairs.jsonl", ("h100-sxm", 2), "adapter"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_prepared_trained_exported_and_scored(name, data, tmp_path):
    (preset, rows, gpus, export), output = EXAMPLES[name], tmp_path / "output"
    # The real weights and tokenizers are gated. Any tokenizer with a chat template will do, if its ids fit.
    source = write_empty_model(tmp_path / "source", PRESETS[preset].config)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(source)
    held_out, *others = read_rows(data / rows)
    settings = {
        "model.source": source,
        "data.train": [{"source": write_rows(tmp_path / "rows.jsonl", others * (100 // len(others)))}],
        "output.location": output,
        "env": with_faults({"*": [["observe_gpu", str(tmp_path)]]}),
        "runPolicy.stallTimeout": "0s",
    }
    if name == "llama3-sft":  # whose checkpoint would be 96 GB
        settings |= {"training.maxSteps": 3, "checkpoints.enabled": "false"}
        settings["data.validation"] = [{"source": write_rows(tmp_path / "held-out.jsonl", [held_out])}]
    if name != "qwen-dpo":
        settings["evaluation.generate"] = {"maxExamples": 2, "maxNewTokens": 2}
    options = [f"--set={path}={value}" for path, value in settings.items()]
    for verb in ("prepare", "run"):
        command = [sys.executable, "-m", "trainmaster", verb, ROOT / f"examples/{name}.yaml", *options]
        subprocess.run(command, env=os.environ | card(*gpus), check=True)
        assert list(output.glob("cache/*"))

    record, scores = (json.loads((output / file).read_text()) for file in ("run.json", "evaluation.json"))
    assert (record["plan"]["compiled"], record.get("warnings", [])) == (True, [])
    assert scores["before"].keys() == scores["after"].keys() >= {"rewardAccuracy" if name == "qwen-dpo" else "f1"}
    stored = [key for file in (output / export).glob("*.safetensors") for key in list(safe_open(file, "pt").keys())]
    assert len(stored) == (2 * 7 * 28 if export == "adapter" else 9 * 32 + 3)
    for lines in read_counts(tmp_path):
        assert (lines[-1]["graph_runs"] > 0, lines[-1]["graph_breaks"], lines[-1]["cudnn_plans"]) == (True, [], 0)
    assert not mismatches(tmp_path.glob("nccl.*"))
    shutil.rmtree(output)
