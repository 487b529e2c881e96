import pytest

from tests.support.architectures import write_empty_model
from trainmaster.planning.presets import PRESETS

pytestmark = pytest.mark.null_gpu
HELD_OUT = {"validation": [{"source": "pvc://data/validation.jsonl"}]}


@pytest.fixture
def model(data, tmp_path):
    config = PRESETS["llama3.2-1b"].config | {"num_hidden_layers": 2, "vocab_size": 512}
    return {"source": str(write_empty_model(tmp_path / "source", config)), "tokenizer": str(data / "llama")}


def test_later_trials_compile_nothing_and_take_no_more_memory(on_gpus, model):
    sweep = {"parameters": {"optimizer.learningRate": [1e-4, 1e-3]}}
    observed = on_gpus(gpus=2, model=model, lora={}, data=HELD_OUT, sweep=sweep)
    assert observed.result.report.warnings is None
    for lines in observed.ranks:  # two steps of each trial, and two more of the winner
        assert (len(lines), lines[-1]["graphs"]) == (6, lines[1]["graphs"])
        assert lines[-1]["allocated"] <= 1.02 * lines[1]["allocated"]


def test_a_model_is_scored_sharded_and_without_an_optimizer(on_gpus, model):
    job = {"task": "evaluate", "data": HELD_OUT | {"train": None}, "parallelism": {"keepGathered": False}}
    report = on_gpus(gpus=2, model=model, base={}, **job).result.report
    parts = report.plan.memory_bytes
    assert (parts.optimizer, parts.gradients, parts.weights) == (0, 0, report.plan.parameters)
    assert "loss" in report.evaluation.after
