"""Training on images gives what plain transformers gives, with each family's own processor."""

import json
import signal
from functools import partial

import peft
import pytest
import torch
from PIL import Image

from tests.support import hooks
from tests.support.architectures import load
from tests.support.jobs import merged, write_rows
from tests.support.marks import sampled
from tests.support.training import grpo
from tests.support.vision import (
    VISION_FAMILIES,
    assistant,
    noise,
    plain_answer,
    plain_log_probs,
    processor_of,
    save_vision_model,
    user,
)
from tests.trainer.test_resume import assert_same_run

pytestmark = pytest.mark.slow
IMAGE = None
SIZES = {"a.png": (24, 16), "b.png": (24, 16), "c.png": (16, 40)}
ROWS = [
    {"messages": [user(IMAGE, "What is it?"), assistant("Some noise.")], "images": ["a.png"]},
    {"messages": [user(IMAGE, "What is it?"), assistant("Other noise.")], "images": ["b.png"]},
    {"messages": [user(IMAGE, "How wide is it?"), assistant("Wide.")], "images": ["a.png"]},
    {
        "messages": [user("Compare ", IMAGE, IMAGE, " with ", IMAGE), assistant("Alike.")],
        "images": ["a.png", "a.png", "c.png"],
    },
    # So long that on two ranks it is all that one of them gets.
    {"messages": [user("Is there no image? " * 24), assistant("None.")], "images": []},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    for seed, (name, size) in enumerate(SIZES.items()):
        noise(seed, size).save(folder / name)
    return folder


@pytest.fixture
def tiny(folder, tmp_path):
    def settings(kind, rows=ROWS, **changes):
        source = str(folder / kind) if (folder / kind).exists() else save_vision_model(kind, folder / kind)
        data = {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows), "imageFolder": str(folder)}]}
        training = {"maxSteps": 1, "globalBatchSize": len(rows), "sequenceLength": 384}
        return merged({"model": {"source": source}, "data": data, "training": training}, changes)

    return settings


def pictures(folder, row):
    return [Image.open(folder / name) for name in row["images"]]


def assert_plain_gradients(train, settings, folder, kind, ranks):
    hook = partial(hooks.instead_of_training, hooks.save_gradients, folder / "gradients")
    plan = train(ranks=ranks, hook=hook, **settings).report.plan
    (found,), model = torch.load(folder / "gradients"), load(settings["model"]["source"])
    processor = processor_of(kind, model.config)
    loss = -torch.cat(
        [plain_log_probs(model, processor, row["messages"], pictures(folder, row)) for row in ROWS]
    ).mean()
    loss.backward()
    expected = {
        name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()
    }
    assert found.pop("loss").item() == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=1e-5, rtol=0)
    return plan, expected.keys() - found.keys()


@pytest.mark.parametrize("kind", sampled(VISION_FAMILIES, "idefics3", "gemma3", "qwen3_vl", "mistral3", "llava"))
def test_with_its_tower_trained_on_two_ranks(train, tiny, folder, kind):
    plan, frozen = assert_plain_gradients(train, tiny(kind, training={"vision": "train"}), folder, kind, 2)
    assert (plan.images, plan.share_prefixes, frozen) == (3, not kind.startswith("qwen3_5"), set())


@pytest.mark.parametrize("kind", sampled(VISION_FAMILIES, "gemma3", "qwen3_5"))
def test_with_its_tower_frozen(train, tiny, folder, kind):
    frozen = assert_plain_gradients(train, tiny(kind), folder, kind, 1)[1]
    assert frozen and not any("language_model" in name or "text_model" in name for name in frozen)


OTHER_WAYS = {
    "gemma3, padded": ("gemma3", 1, {"training": {"packing": False}}),
    "gemma3, context": ("gemma3", 2, {"parallelism": {"context": 2}}),
    "qwen3_vl, unshared": ("qwen3_vl", 1, {"training": {"sharePrefixes": False, "activationCheckpointing": "full"}}),
    "qwen3_vl_moe, split": (
        "qwen3_vl_moe",
        2,
        {"parallelism": {"context": 2, "expert": 2}, "training": {"vision": "train"}},
    ),
}


@pytest.mark.parametrize("name", sampled(OTHER_WAYS, "gemma3, padded", "qwen3_vl_moe, split"))
def test_other_layouts(train, tiny, folder, name):
    kind, ranks, changes = OTHER_WAYS[name]
    assert_plain_gradients(train, tiny(kind, **changes), folder, kind, ranks)


@pytest.mark.parametrize("kind", sampled(VISION_FAMILIES, "gemma3", "qwen3_vl", "qwen3_5"))
def test_the_answers_are_those_of_plain_transformers_with_the_adapter(train, tiny, folder, kind):
    settings = tiny(kind, lora={}, training={"maxSteps": 3, "vision": "train"}, optimizer={"learningRate": 0.02})
    held_out = {"validation": settings["data"]["train"], "allowOverlap": True}
    result = train(**merged(settings, {"data": held_out, "evaluation": {"generate": {"maxNewTokens": 6}}}))
    model = peft.PeftModel.from_pretrained(load(settings["model"]["source"]), result.folder / "adapter")
    assert any("lora_B" in name and "vis" in name and each.any() for name, each in model.named_parameters())
    processor, samples = (
        processor_of(kind, model.config),
        json.loads((result.folder / "evaluation.json").read_text())["samples"],
    )
    expected = {
        row["messages"][1]["content"][0]["text"]: plain_answer(
            model, processor, row["messages"][:1], pictures(folder, row), 6
        )
        for row in ROWS
    }
    assert {each["expected"]: each["after"] for each in samples} == expected
    assert sorted(len(each["images"]) for each in samples) == [0, 1, 1, 1, 3]

    scored = {"model": settings["model"], "lora": {"from": str(result.folder / "adapter")}}
    again = train(base={}, task="evaluate", data=held_out | {"train": None}, **scored).report.evaluation.after["loss"]
    assert again == pytest.approx(result.column("validationLoss")[-1], abs=1e-4)


def test_pairs_get_dpos_loss_from_plain_transformers(train, tiny, folder):
    sides = {"chosen": [assistant("Some noise.")], "rejected": [assistant("A cat.")]}
    rows = [{"prompt": row["messages"][:1], "images": row["images"]} | sides for row in ROWS]
    settings = tiny("gemma3", rows, task="preference", preference={"beta": 1}, optimizer={"learningRate": 1e-4})
    trained, losses = (
        load(train(**settings).folder / "model"),
        train(ranks=2, **merged(settings, {"training": {"maxSteps": 2}})).losses,
    )
    start, processor = load(settings["model"]["source"]), processor_of("gemma3", trained.config)

    def lead(model, row):
        chosen, rejected = (
            plain_log_probs(model, processor, row["prompt"] + row[side], pictures(folder, row)).sum() for side in sides
        )
        return chosen - rejected

    expected = -torch.nn.functional.logsigmoid(
        torch.stack([lead(trained, row) - lead(start, row) for row in rows])
    ).mean()
    assert losses == pytest.approx([0.693147, expected.item()], abs=1e-4)


def test_grpo_samples_with_the_probabilities_that_it_trains_on(train, tiny):
    job = merged(grpo(beta=0.1), tiny("qwen3_vl", lora={"quantize": "nf4"}, training={"maxSteps": 2}))
    one, two = train(**job), train(ranks=2, **merged(job, {"training": {"imageCache": 0, "sharePrefixes": False}}))
    for key in ("reward", "gradNorm", "entropy"):
        assert two.column(key) == pytest.approx(one.column(key), rel=1e-4), key


def test_grpo_keeps_no_features_of_a_tower_whose_adapter_goes_on_training(train, tiny):
    adapter = train(**tiny("idefics3", lora={}, training={"vision": "train"})).folder / "adapter"
    settings = tiny("idefics3", lora={"from": str(adapter)}, training={"maxSteps": 3}, optimizer={"learningRate": 0.02})
    kept, anew = (train(**merged(grpo() | settings, {"training": {"imageCache": size}})) for size in ("1Gi", 0))
    assert kept.column("entropy") == anew.column("entropy")


def test_the_tower_runs_once_for_each_image_and_a_killed_run_resumes_to_the_same_weights(train, tiny, tmp_path):
    settings = tiny("idefics3", training={"maxSteps": 6, "globalBatchSize": 2}, checkpoints={"everySteps": 2})
    count = partial(hooks.count_calls, "models.families.vision:Vision.image_features", tmp_path / "calls")
    expected = train(hook=count, **settings)
    assert len((tmp_path / "calls").read_text()) == len(SIZES)
    train(
        "run",
        hook=partial(hooks.signal_at, "training.trainer:Trainer.train_step", 4, signal.SIGKILL),
        expect="Killed",
        **settings,
    )
    assert_same_run(train("run", **settings), expected)
