"""Any kept checkpoint can be exported, talked to, and be the start of a job."""

import shutil

import pytest

from tests.support.jobs import prompt_learning
from tests.support.marks import in_acceptance
from tests.support.previews import generate
from tests.support.training import CLASSIFY, EMBED, REWARD, on_file, pretraining
from trainmaster.api.reasons import Failure
from trainmaster_trainer.tools.export import export

pytestmark = pytest.mark.slow
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
MEGATRON = {"parallelism": {"engine": "megatron", "tensor": 2}, "ranks": 2}


@pytest.mark.parametrize(
    "job",
    [
        {"data": on_file("chats.jsonl") | {"chatTemplate": TEMPLATE}, "lora": {"quantize": "nf4", "merge": True}},
        MEGATRON,
        CLASSIFY,
        EMBED | {"model": {"source": "pvc://data/bert"}},
        REWARD | {"lora": {"variant": "dora", "merge": True}},
        in_acceptance({"ranks": 2, "training": {"precision": "bf16-mixed"}}),
        in_acceptance({"lora": {"alsoTrain": ["lm_head"]}}),
        in_acceptance(prompt_learning()),
        in_acceptance(pretraining("gpt2") | MEGATRON),
        in_acceptance(pretraining("bert") | MEGATRON),
    ],
)
def test_the_last_checkpoint_gives_the_jobs_own_result(train, data, tmp_path, job):
    from safetensors.torch import load_file

    result = train(**job)
    export(str(result.folder), 4, str(tmp_path / "export"), False, {"data": str(data)})
    own = result.folder / result.report.model.rpartition("/")[2]
    for file in (each for each in own.rglob("*.*") if each.name not in ("README.md", "trainmaster.json")):
        if file.suffix == ".safetensors":
            ours, theirs = load_file(tmp_path / "export" / file.name), load_file(file)
            assert ours.keys() == theirs.keys()
            assert all(ours[name].allclose(theirs[name], atol=1e-7) for name in ours)
        elif file.name not in ("adapter_config.json", "tokenizer_config.json" * ("promptLearning" in job)):
            assert (tmp_path / "export" / file.relative_to(own)).read_bytes() == file.read_bytes(), file.name


def test_a_job_starts_from_an_earlier_step_and_outlives_that_checkpoint(train, data, tmp_path):
    first = train("first", checkpoints={"everySteps": 2})
    short, volumes = train(training={"maxSteps": 2}), {"data": str(data)}
    asked = ("The", "--max-tokens=4", f"--volume=data={data}")
    assert generate(first.folder, *asked, "--step=2") == generate(short.folder, *asked)
    for step, target, words in ((3, tmp_path / "new", "It keeps step-00000002-w1"), (2, first.folder, "not empty")):
        with pytest.raises(Failure, match=words):
            export(str(first.folder), step, str(target), False, volumes)
    source = {"source": "pvc://models/first/checkpoints/step-00000002-w1"}
    train("second", model=source, training={"globalBatchSize": 3, "maxSteps": 2})
    shutil.rmtree(first.folder)
    second = train("second", model=source, training={"globalBatchSize": 3})
    assert second.losses == train(model={"source": str(short.folder / "model")}, training={"globalBatchSize": 3}).losses
    assert "| `pvc://models/first` | `sft` | `pvc://data/llama` |" in (second.folder / "model/README.md").read_text()
