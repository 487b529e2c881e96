"""examples/llama3-sft.yaml at full size. Its checkpoint would be 96 GB, so it is stopped before its last step."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.gpu_path.checks import assert_steady
from tests.null_gpu.cards import card
from tests.null_gpu.collectives import mismatches
from tests.null_gpu.observation import read_counts
from tests.support.jobs import read_rows, with_faults, write_rows
from tests.support.marks import sampled
from tests.support.paths import ROOT

pytestmark = [pytest.mark.null_gpu, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("gpus", sampled([2, 8], 2))
def test_it_trains_and_validates_on_h100s(data, tmp_path, gpus):
    # Inductor has one graph for packs below 1,280 tokens at this width, and one for those above. These are all above.
    rows = enumerate(read_rows(data / "train.jsonl"))
    longer = [row | {"context": f"{number}." + " and so on" * (110 + number % 30)} for number, row in rows]
    settings = {
        # Llama's weights and tokenizer are gated. Any tokenizer whose ids fit will do for random weights.
        "model": {"preset": "llama3-8b", "tokenizer": "hf://openai-community/gpt2"},
        "data.train": [{"source": write_rows(tmp_path / "rows.jsonl", longer)}],
        "data.validation": [{"source": str(data / "validation.jsonl")}],
        "resources.gpu.perNode": gpus,
        "evaluation.everySteps": 4,
        "checkpoints.enabled": "false",
        "output.location": tmp_path / "output",
        "env": with_faults({"*": [["observe_gpu", str(tmp_path)]]}),
        "runPolicy.stallTimeout": "0s",
    }
    options = [f"--set={path}={value}" for path, value in settings.items()]
    command = [sys.executable, "-m", "trainmaster", "run", ROOT / "examples/llama3-sft.yaml", *options]
    with subprocess.Popen(command, env=os.environ | card("h100-sxm", gpus), stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            print(line, end="")
            assert not line.startswith("Warning")
            if line.startswith("step 13/"):
                run.terminate()
    ranks = read_counts(tmp_path)
    assert [sum(line["event"] == "validation" for line in lines) for lines in ranks] == [3] * gpus
    assert_steady(ranks, SimpleNamespace(compiled=True, engine="fsdp2"), layers=32)
    assert not mismatches(tmp_path.glob("nccl.*"))
    print({key: ranks[0][-1][key] for key in ("graphs", "cudnn_plans", "allocated", "reserved", "retries")})
