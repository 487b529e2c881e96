"""Rollouts from a vLLM server."""

import os

import psutil
import pytest
import transformers

from tests.support.jobs import merged
from tests.support.models import roughened
from tests.support.paths import path_with_vllm
from tests.support.training import grpo
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def with_vllm(train, data, tmp_path):
    """The model's heads have a size that vLLM has kernels for."""
    config = transformers.AutoConfig.from_pretrained(data / "qwen2", hidden_size=128)
    transformers.set_seed(0)
    roughened(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(data / "qwen2").save_pretrained(tmp_path / "model")

    def run(lag, faults=(), path=None, **changes):
        (tmp_path / "faults").write_text("\n".join(faults))
        job = grpo(temperature=0.7, rollouts={"engine": "vllm", "maxLag": lag})
        job |= {"model": {"source": str(tmp_path / "model")}, "optimizer": {"learningRate": 0.01}}
        variables = {"PATH": path or path_with_vllm(), "STAND_IN_FAULTS": str(tmp_path / "faults")}
        return train(environment=variables, **merged(job, changes))

    return run


def servers(tmp_path):
    mark = str(tmp_path / "faults")
    return [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("STAND_IN_FAULTS") == mark
    ]


@pytest.mark.parametrize("method", [{}, {"lora": {}}], ids=["whole", "adapter"])
def test_each_steps_answers_come_from_that_steps_weights(with_vllm, tmp_path, method):
    """With any other weights or temperature the ratios would not be 1, and even this narrow a range would clip."""
    held_out = {"data": {"validation": [{"source": "pvc://data/validation.jsonl"}]}, "evaluation": {"everySteps": 1}}
    result = with_vllm(0, grpo={"clip": 0.001}, **method, **held_out)
    assert result.column("rolloutVersion") == [0, 1, 2, 3]
    assert result.column("clipFraction") == [0] * 4
    assert len({result.report.evaluation.before["reward"], *result.column("validationReward")}) > 2, (
        "greedy answers change"
    )
    wait_for(lambda: not servers(tmp_path), 10)


def test_answers_that_trail_are_corrected_for_and_a_dead_or_hung_server_costs_no_step(with_vllm):
    faults = [] if os.environ.get("TRAINMASTER_TEST_VLLM") else ["die 8", "hang 8"]
    result = with_vllm(1, faults, runPolicy={"stallTimeout": "20s" if faults else "10m"}, grpo={"clip": 0.001})
    assert (result.column("rolloutVersion"), result.column("rolloutLag")) == ([0, 0, 1, 2], [0, 1, 1, 1])
    assert [share > 0.2 for share in result.column("clipFraction")] == [False, True, True, True]
    if faults:
        died, hung = result.report.warnings
        assert "On node 0, vLLM ended with status 1 (RuntimeError: Engine core died.)" in died
        assert "vLLM hung: it wrote no token in 10s" in hung


def test_without_vllm_the_job_says_so(with_vllm):
    result = with_vllm(1, path="/usr/bin:/bin", expect="RolloutServerFailed")
    assert "vllm: not found" in result.message
