"""Images on CUDA."""

import json
import re

import pytest
import transformers

from tests.gpu_path.checks import assert_settled, assert_steady
from tests.support.architectures import write_empty_model
from tests.support.jobs import merged, write_rows
from tests.support.marks import sampled
from tests.support.training import grpo
from tests.support.vision import assistant, noise, save_vision_model, user
from trainmaster.planning.known_models import KNOWN_MODELS

pytestmark = pytest.mark.null_gpu


def rows_with_images(folder, count, words=1):
    """No two pictures have one size. Rows have none, one or two, and every other one is asked about again."""
    for number in range(count):
        noise(number, (8 + 4 * (number % 7), 8 + number)).save(folder / f"{number}.png")
    for number in range(count):
        images = [f"{(number // 2 * 2 + each) % count}.png" for each in range((1, 1, 1, 1, 2, 0)[number % 6])]
        question = user(*[None] * len(images), f"Question {number}." + " So?" * (words + number % 5))
        yield {"messages": [question, assistant("Some noise.")], "images": images}


def settings_for(source, rows, folder, **changes):
    data = {"train": [{"source": write_rows(folder / "rows.jsonl", list(rows))}], "validationFraction": 0.2}
    # The thread that keeps features waits for the GPU, which would be counted as a wait of the step.
    training = {"maxSteps": 9, "globalBatchSize": 8, "sequenceLength": 256, "imageCache": 0}
    base = {"model": {"source": str(source)}, "data": data, "training": training, "evaluation": {"everySteps": 4}}
    return merged(base, changes)


# SmolVLM's and Mistral's towers read sizes back from the GPU, which the null GPU gives as 0.
CASES = {
    "gemma3, with kernels": ("gemma3", {"lora": {}, "backend": "inductor"}),
    "qwen3_vl, two GPUs": ("qwen3_vl", {"gpus": 2}),
    "qwen2_vl, qlora": ("qwen2_vl", {"lora": {"quantize": "nf4"}}),
    "gemma3, tower trained": ("gemma3", {"gpus": 2, "training": {"vision": "train"}}),
    "llava, t4": ("llava", {"card": "t4"}),
}


@pytest.mark.parametrize("name", sampled(CASES, "gemma3, with kernels", "qwen3_vl, two GPUs"))
def test_images_of_new_sizes_compile_no_new_graph(on_gpus, tmp_path, name):
    kind, changes = CASES[name]
    source = save_vision_model(kind, tmp_path / kind)
    seen = on_gpus(**settings_for(source, rows_with_images(tmp_path, 90), tmp_path, **changes))
    assert seen.result.report.plan.compiled and not seen.result.report.warnings
    assert_settled(seen.ranks)


def test_the_sampler_takes_images(on_gpus, tmp_path):
    source, job = (
        save_vision_model("qwen3_vl", tmp_path / "model"),
        {"training": {"maxSteps": 2, "compile": False, "imageCache": "1Gi"}},
    )
    seen = on_gpus(
        also=[("unlike_answers",)],
        **merged(grpo(), settings_for(source, rows_with_images(tmp_path, 20), tmp_path, **job)),
    )
    assert seen.result.column("step") == [1, 2]


def save_gemma3_12b(folder):
    """Its weights are zeros in a sparse file, and its tokenizer is the tiny model's."""
    tiny = transformers.AutoConfig.from_pretrained(save_vision_model("gemma3", folder))
    sizes = next(each for pattern, each in KNOWN_MODELS.items() if re.fullmatch(pattern, "google/gemma-3-12b-it"))
    ids = {key: value for key, value in tiny.to_dict().items() if key.endswith("_token_index")}
    transformers.Gemma3ImageProcessorPil(size={"height": 896, "width": 896}).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 256}))
    return write_empty_model(folder, sizes | ids)


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_gemma3_12b_with_lora_stays_within_its_plan(on_gpus, tmp_path):
    job = {"lora": {}, "training": {"sequenceLength": 2048, "globalBatchSize": 16}, "backend": "inductor"}
    rows = rows_with_images(tmp_path, 180, words=200)
    seen = on_gpus(**settings_for(save_gemma3_12b(tmp_path / "model"), rows, tmp_path, **job))
    plan, last = seen.result.report.plan, seen.ranks[0][-1]
    estimate = sum(plan.memory_bytes.model_dump(exclude={"context"}).values())
    print(plan, {key: last[key] for key in ("graphs", "allocated", "reserved", "retries")}, estimate)
    assert (plan.steps_down or 0, plan.parameters // 10**9) == (0, 12)
    assert 0.8 * estimate < last["allocated"] < 1.03 * estimate
    assert_steady(seen.ranks, plan, layers=48)
