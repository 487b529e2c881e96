"""Expert and context parallelism change a result only by rounding, and checkpoints move between them."""

from functools import partial

import pytest
import torch

from tests.support import hooks
from tests.support.architectures import load, on_rows, plain_loss, save_tiny, token_rows
from tests.support.jobs import merged, prompt_learning, write_rows
from tests.support.marks import sampled
from tests.support.training import CLASSIFY, DISTILL, PREFERENCE, grpo, pretraining
from tests.trainer.test_resume import assert_same_run

pytestmark = pytest.mark.slow
# The last row has one target, so that some rank gets none. With three rows in a step, a fourth rank gets no row.
ROWS = [*token_rows((40, 12, 25, 33, 21)), *token_rows((5,))]
BALANCED = {"model": {"config": {"output_router_logits": True, "router_aux_loss_coef": 0.1}}}
ON_EXPERTS = {"lora": {"rank": 4, "targetModules": ["all-linear", "experts"]}}
QUANTIZED = merged(ON_EXPERTS, {"lora": {"quantize": "nf4"}})
STARVED = ("starve_experts", 0, 1)  # all of the first rank's, if there are two ranks or four
CHUNKED = ("set_constant", "engines.fsdp2.offloading", "FEWEST_CHUNKED_TOKENS", 8)


def recomputed(mode, **more):
    return {"training": {"activationCheckpointing": mode} | more}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    rows = write_rows(folder / "rows.jsonl", ROWS)

    def settings(kind):
        source = str(folder / kind) if (folder / kind).exists() else save_tiny(kind, folder / kind)
        return merged(on_rows(source, rows, 2), {"training": {"globalBatchSize": 3}})

    return settings


@pytest.fixture
def gradients(train, tmp_path):
    def run(ranks, settings, also=()):
        hook = partial(hooks.several, *also, ("instead_of_training", hooks.save_gradients, tmp_path / "gradients"))
        train(ranks=ranks, hook=hook, **settings)
        return torch.load(tmp_path / "gradients")

    return run


# The model, the ranks, their layout, other settings, and hooks.
OF_ROWS = {
    "qwen3, 2": ("qwen3_moe", 2, {"expert": 2}, merged(BALANCED, recomputed("full")), [STARVED]),
    "qwen3, 4": ("qwen3_moe", 4, {"expert": 4}, BALANCED, [STARVED]),
    "qwen3, 2 of 4": (
        "qwen3_moe",
        4,
        {"expert": 2, "keepGathered": False},
        recomputed("selective", microBatchSize=1),
        [],
    ),
    "qwen3, qlora": ("qwen3_moe", 4, {"expert": 2}, merged(QUANTIZED, recomputed("full")), [STARVED]),
    "qwen3, with context": ("qwen3_moe", 4, {"expert": 4, "context": 2}, BALANCED, []),
    "mixtral, 2": ("mixtral", 2, {"expert": 2}, BALANCED, [STARVED]),
    "mixtral, replicated": ("mixtral", 4, {"expert": 2, "replicate": 2}, BALANCED, [STARVED]),
    "gpt-oss, 2, lora": ("gpt_oss", 2, {"expert": 2}, ON_EXPERTS, [STARVED]),
    "gpt-oss, 2 of 4": ("gpt_oss", 4, {"expert": 2}, recomputed("full"), [STARVED]),
    "deepseek, 2": ("deepseek_v3", 2, {"expert": 2}, {"lora": {}}, []),
    "deepseek, 2 of 4": ("deepseek_v3", 4, {"expert": 2}, recomputed("offloaded"), [STARVED]),
    "context, window": ("mistral", 2, {"context": 2}, recomputed("offloaded"), [CHUNKED]),
    "context, more ranks than keys": ("llama", 4, {"context": 4}, {"training": {"sharePrefixes": False}}, []),
    "context, 2 of 4": ("gemma3", 4, {"context": 2}, merged({"lora": {}}, recomputed("full")), []),
    "context, tensor": ("qwen2", 4, {"context": 2, "tensor": 2}, {}, []),
    "context, latent keys": ("deepseek_v3", 2, {"context": 2}, {}, []),
}
IN_MAKE_TEST = (
    "qwen3, 2",
    "qwen3, with context",
    "qwen3, qlora",
    "mixtral, replicated",
    "gpt-oss, 2, lora",
    "context, window",
    "context, more ranks than keys",
)


@pytest.mark.parametrize("name", sampled(OF_ROWS, *IN_MAKE_TEST))
def test_losses_and_gradients_equal_one_ranks(gradients, tiny, name):
    kind, ranks, layout, changes, also = OF_ROWS[name]
    settings = merged(tiny(kind), changes)
    expected = gradients(1, merged(settings, recomputed("none")), also)
    torch.testing.assert_close(gradients(ranks, settings | {"parallelism": layout}, also), expected, atol=1e-5, rtol=0)
    if STARVED in also and "lora" not in changes:
        of_experts = next(value for key, value in expected[0].items() if key.endswith("experts.down_proj"))
        assert [bool(each.any()) for each in of_experts[:3]] == [False, False, True]


OF_TASKS = {
    "pretrain": (4, pretraining("llama", training={"sequenceLength": 31})),
    "preference": (4, PREFERENCE),
    "distill": (2, DISTILL),
    "classify": (2, CLASSIFY),
    "prompts": (2, prompt_learning()),
    "grpo": (2, grpo(beta=0.1)),
}


@pytest.mark.parametrize("task", sampled(OF_TASKS, "pretrain", "preference", "distill"))
def test_each_task_takes_context_parallelism(train, tmp_path, task):
    def run(ranks, **more):
        settings = merged({"data": {"validationFraction": 0.3}, "training": {"maxSteps": 2}}, OF_TASKS[task][1])
        result = train(ranks=ranks, hook=partial(hooks.note_gradients, tmp_path / "noted"), **settings, **more)
        return result, torch.load(tmp_path / "noted")[0]

    (one, expected), (split, found) = run(1), run(OF_TASKS[task][0], parallelism={"context": 2})
    assert (split.report.plan.engine, split.report.plan.share_prefixes) == ("fsdp2", one.report.plan.share_prefixes)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    for key in ("loss", "validationLoss", "tokens"):
        assert split.column(key) == pytest.approx(one.column(key), abs=1e-5), key


def test_a_run_goes_on_under_any_layout_and_exports_what_plain_transformers_scores_alike(train, tiny):
    settings = merged(tiny("qwen3_moe"), {"training": {"maxSteps": 5, "globalBatchSize": 6}})
    layouts = [(4, {"expert": 2}), (2, {"context": 2}), (3, {}), (2, {"expert": 2})]
    for step, (ranks, layout) in enumerate(layouts, 1):
        result = train("moving", ranks, **merged(settings, {"training": {"maxSteps": step}, "parallelism": layout}))
    expected = train(**settings)
    assert result.losses == pytest.approx(expected.losses[:4], abs=1e-5)
    assert plain_loss(load(result.folder / "model"), ROWS).item() == pytest.approx(expected.losses[4], abs=1e-4)


@pytest.mark.acceptance
def test_under_the_same_layout_it_is_bit_identical(train, tiny):
    settings = merged(tiny("mixtral"), {"training": {"maxSteps": 4}, "parallelism": {"expert": 2, "context": 2}})
    train("run", 4, hook=partial(hooks.stop_during_step, 2), expect="Preempted", **settings)
    assert_same_run(train("run", 4, **settings), train(ranks=4, **settings))


def test_a_model_that_cannot_be_split_is_refused(train, tiny):
    message = train(ranks=2, parallelism={"context": 2}, expect="InvalidSpec", **tiny("phimoe")).message
    assert "cannot be split, because packed examples would get other logits" in message
