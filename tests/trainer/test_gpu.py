"""What only a GPU can show: `pytest -m gpu`."""

import pickle

import pytest
import torch

from tests.support.jobs import merged
from tests.support.training import pretraining

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
GPU = {"gpu": {"perNode": 1}}


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed"])
def test_the_fast_path_follows_the_plain_path_on_cpu(train, name, precision):
    model = {"source": f"pvc://data/{name}"}
    fast = train(model=model, resources=GPU, training={"precision": precision})
    assert not fast.report.warnings
    assert fast.losses == pytest.approx(train(model=model, training={"packing": False}).losses, abs=0.03)


@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "eager"])
def test_a_gpu_run_resumes(train, compiled):
    settings = {"resources": GPU, "training": {"compile": compiled}}
    train("run", **merged(settings, {"training": {"maxSteps": 2}}))
    assert train("run", **settings).losses == pytest.approx(train(**settings).losses, abs=0.01)


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
@pytest.mark.parametrize("preset", ["gpt-124m", "bert-110m"])
def test_full_size_models_train_in_bf16(train, engine, preset):
    settings = {"task": "pretrain", "model": {"source": None, "preset": preset}, "data": {"mock": True, "train": None}}
    settings["training"] = {"sequenceLength": 512, "maxSteps": 10}
    result = train(resources=GPU, parallelism={"engine": engine}, **settings)
    assert result.report.plan.precision == "bf16-mixed"
    assert len(result.losses) == 10


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "megatron-bert"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp8-mixed"])
def test_transformer_engine_follows_fp32_on_cpu_and_resumes(train, name, precision):
    pytest.importorskip("transformer_engine")
    if precision == "fp8-mixed" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    settings = pretraining(name, resources=GPU, parallelism={"engine": "megatron"}, training={"precision": precision})
    train("run", **merged(settings, {"training": {"maxSteps": 2}}))
    assert train("run", **settings).losses == pytest.approx(train(**pretraining(name)).losses, rel=0.02)


def test_the_tuned_path_follows_the_plain_path_within_bf16_rounding(train):
    plain = {"maxSteps": 20, "compile": False, "packing": False, "microBatchSize": 1}
    expected = train(resources=GPU, training=plain, parallelism={"keepGathered": False})
    assert train(resources=GPU, training={"maxSteps": 20}).losses == pytest.approx(expected.losses, rel=2**-7)


def test_a_memory_snapshot_is_written(train):
    settings = {"profiling": {"startStep": 2, "memorySnapshot": True}, "training": {"compile": False}}
    folder = train(resources=GPU, **settings).folder
    assert pickle.loads((folder / "profiles/memory-step-3.pickle").read_bytes())["device_traces"][0]
