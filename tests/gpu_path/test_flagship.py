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
from tests.support.jobs import with_faults
from tests.support.paths import ROOT, require_external

pytestmark = [pytest.mark.null_gpu, pytest.mark.acceptance, pytest.mark.timeout(1800)]


def test_it_trains_and_validates_on_eight_h100s(tmp_path):
    settings = {
        # Llama's weights and tokenizer are gated. Any tokenizer whose ids fit will do for random weights.
        "model": {"preset": "llama3-8b", "tokenizer": "hf://openai-community/gpt2"},
        "data.train": [{"source": str(require_external("data/squad-train.jsonl"))}],
        "data.validation": [{"source": str(require_external("data/squad-validation.jsonl"))}],
        "resources.gpu.perNode": 8,
        "evaluation.everySteps": 4,
        "checkpoints.enabled": "false",
        "output.location": tmp_path / "output",
        "env": with_faults({"*": [["observe_gpu", str(tmp_path)]]}),
        "runPolicy.stallTimeout": "0s",
    }
    options = [f"--set={path}={value}" for path, value in settings.items()]
    command = [sys.executable, "-m", "trainmaster", "run", ROOT / "examples/llama3-sft.yaml", *options]
    with subprocess.Popen(command, env=os.environ | card("h100-sxm", 8), stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            print(line, end="")
            assert not line.startswith("Warning")
            if line.startswith("step 13/"):
                run.terminate()
    ranks = read_counts(tmp_path)
    assert [sum(line["event"] == "validation" for line in lines) for lines in ranks] == [3] * 8
    assert_steady(ranks, SimpleNamespace(compiled=True, engine="fsdp2"), layers=32)
    assert not mismatches(tmp_path.glob("nccl.*"))
    print({key: ranks[0][-1][key] for key in ("graphs", "cudnn_plans", "allocated", "reserved", "retries")})
