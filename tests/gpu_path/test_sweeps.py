import pytest

from tests.null_gpu import cards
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
    for lines in observed.ranks:
        first_turn = lines[: len(lines) // 3]  # of three
        assert lines[-1]["graphs"] == first_turn[-1]["graphs"] > 0
        assert lines[-1]["allocated"] <= 1.02 * max(each["allocated"] for each in first_turn)


def test_a_model_is_scored_sharded_and_without_an_optimizer(train, model):
    job = {"task": "evaluate", "data": HELD_OUT | {"train": None}, "parallelism": {"keepGathered": False}}
    gpus = {"resources": {"gpu": {"type": "h100-sxm", "perNode": 2}}, "environment": cards.card("h100-sxm", 2)}
    report = train(model=model, base={}, **gpus, **job).report
    parts = report.plan.memory_bytes
    assert (parts.optimizer, parts.gradients, parts.weights) == (0, 0, report.plan.parameters)
    assert "loss" in report.evaluation.after
