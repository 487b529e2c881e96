"""Today's model families train as plain transformers and PEFT train them."""

from functools import partial

import peft
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import hooks, reference
from tests.support.architectures import FAMILIES, load, on_rows, plain_loss, save_tiny, token_rows
from tests.support.jobs import merged, write_rows
from tests.support.marks import sampled

pytestmark = pytest.mark.slow
ROWS = token_rows()
TOKENS = torch.tensor([ROWS[0]["input_ids"]])
PACKED = {
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma3",
    "gemma4",
    "mistral",
    "mistral3",
    "mixtral",
    "deepseek_v3",
    "olmo3",
    "granite",
}


@pytest.fixture
def tiny(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    return lambda kind, **changes: on_rows(save_tiny(kind, tmp_path / kind, **changes), rows)


def assert_same_logits(model, expected, tolerance=2e-3):
    torch.testing.assert_close(
        model.eval()(input_ids=TOKENS).logits, expected.eval()(input_ids=TOKENS).logits, atol=tolerance, rtol=0
    )


def test_a_window_that_only_a_mask_applies_is_padded(train, tiny):
    result = train(**merged(tiny("phimoe"), {"training": {"maxSteps": 1}}))
    assert any("packed examples would get other logits" in text for text in result.report.warnings)


@pytest.mark.parametrize(
    "kind",
    sampled(
        [*FAMILIES.values(), "qwen2_moe"],
        "gemma2",
        "gemma4",
        "granite",
        "qwen3_moe",
        "olmo3",
        "phi3",
        "qwen3_5",
        "mistral3",
    ),
)
def test_full_training(train, tiny, kind):
    settings = tiny(kind)
    one, two = train(**settings), train(ranks=2, **merged(settings, {"training": {"activationCheckpointing": "full"}}))
    assert (one.report.plan.checked, one.report.plan.share_prefixes) == (True, kind in PACKED)
    plain = load(settings["model"]["source"])
    assert one.report.plan.parameters == plain.num_parameters()
    losses, _ = reference.train(plain, ROWS, 3, loss_of=plain_loss)
    assert one.losses == pytest.approx(losses, abs=1e-4)
    assert two.losses == pytest.approx(one.losses, abs=1e-4)
    assert_same_logits(load(two.folder / "model"), plain, 1e-2)


def assert_follows_peft(train, settings, ranks=2):
    source = settings["model"]["source"]
    start = train(hook=partial(hooks.instead_of_training, hooks.nothing), **settings).folder
    plain = peft.PeftModel.from_pretrained(load(source), start / "adapter", is_trainable=True)
    result = train(ranks=ranks, **settings)
    assert result.losses == pytest.approx(reference.train(plain, ROWS, 3, loss_of=plain_loss)[0], abs=1e-4)
    assert_same_logits(loaded := peft.PeftModel.from_pretrained(load(source), result.folder / "adapter"), plain)
    assert_same_logits(load(result.folder / "model"), loaded)
    return result, [name for name, value in plain.named_parameters() if value.requires_grad]


@pytest.mark.parametrize("kind", sampled(FAMILIES.values(), "gemma3", "gpt_oss", "deepseek_v3", "nemotron_h"))
def test_lora(train, tiny, kind):
    settings = tiny(kind) | {"lora": {"rank": 4, "merge": True}}
    two, trained = assert_follows_peft(train, settings)
    assert train(**settings).losses == pytest.approx(two.losses, abs=1e-4)
    assert not [
        name for name in trained if any(part in name for part in (".experts.", "vision", "visual", "projector"))
    ]
    has_experts = "expertLoad" in two.metrics[0]
    assert has_experts == any("experts stay frozen" in text for text in two.report.warnings or ())


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt_oss", ["all-linear", "experts"]),
        ("deepseek_v3", ["gate_proj", "up_proj"]),
        ("qwen3_moe", ["experts.down_proj"]),
    ],
)
def test_lora_on_experts(train, tiny, kind, targets):
    _, trained = assert_follows_peft(train, tiny(kind) | {"lora": {"rank": 4, "merge": True, "targetModules": targets}})
    assert any(".experts." in name for name in trained)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_the_balancing_loss_is_that_of_each_example_alone_whatever_the_batching(train, tiny, kind):
    def with_balancing(model, rows):
        tokens = [torch.tensor([row["input_ids"][:-1]]) for row in rows]
        balance = sum(model(each, output_router_logits=True).aux_loss * each.numel() for each in tokens)
        return plain_loss(model, rows) + 0.5 * balance / sum(each.numel() for each in tokens)

    settings = tiny(kind, router_aux_loss_coef=0.5)
    assert not train(**settings).column("balancingLoss")
    settings["model"]["config"] = {"output_router_logits": True}
    losses, norms = reference.train(load(settings["model"]["source"]), ROWS, 3, loss_of=with_balancing)
    small = {"training": {"microBatchSize": 1, "activationCheckpointing": "full"}}
    results = train(**settings), train(ranks=2, **merged(settings, small))
    for result in results:
        assert (result.losses, result.column("gradNorm")) == (
            pytest.approx(losses, abs=1e-4),
            pytest.approx(norms, rel=1e-3),
        )
    load_of_each = results[0].metrics[0]["expertLoad"]
    assert (len(load_of_each), sum(load_of_each)) == (4, pytest.approx(1, abs=1e-4))
    assert results[1].metrics[0]["expertLoad"] == load_of_each


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_causal_architecture_trains_at_the_right_loss_or_is_refused_by_name(train, tiny, kind):
    transformers.logging.set_verbosity_error()
    try:
        settings = tiny(kind)
        model = load(settings["model"]["source"]).train()
        expected = [plain_loss(model, ROWS) for _ in range(2)]
        expected[0].backward()
        assert expected[0].isfinite()
    except Exception as error:
        pytest.skip(f"it cannot be built tiny: {type(error).__name__}")
    result = train(expect=None, **merged(settings, {"training": {"maxSteps": 1}}))
    print(f"{kind}: {result.reason}: {result.message}")
    if result.reason == "Completed":
        assert result.losses[0] == pytest.approx(expected[0].item(), abs=1e-4 if expected[0] == expected[1] else 0.3)
    else:
        assert result.reason in ("UnsupportedModel", "InvalidSpec"), result.message
