"""Every engine and layout must give what FSDP2 gives on one rank, which other tests hold to plain transformers."""

import json
from functools import partial

import pytest
import torch
import transformers

from tests.support import hooks, inspection
from tests.support.jobs import merged
from tests.support.marks import in_acceptance
from tests.support.models import download
from tests.support.training import pretraining

pytestmark = pytest.mark.slow
MEGATRON = {"engine": "megatron"}
LAYOUTS = {
    "megatron": (1, MEGATRON),
    "data2": (2, MEGATRON),
    "tensor2": (2, MEGATRON | {"tensor": 2, "sequence": False}),
    "pipeline2": (2, {"pipeline": 2}),
    "tensor2-sequence-pipeline2": (4, {"tensor": 2, "pipeline": 2}),
    "virtual": (2, {"pipeline": 2, "virtualPipeline": 2}),
    "context2": (2, {"context": 2}),
    "fsdp2-tensor2": (2, {"tensor": 2}),
    "fsdp2-tensor2-data2": (4, {"tensor": 2}),
    "fsdp2-replicate2": (4, {"replicate": 2}),
}
CASES = [
    *(("llama", layout) for layout in LAYOUTS),
    *(
        in_acceptance(model, layout)
        for model in ("gpt2", "qwen2", "bert", "megatron-bert")
        for layout in ("tensor2-sequence-pipeline2", "fsdp2-tensor2")
    ),
    ("gpt2", "context2"),
    ("gpt2", "tensor2"),
    ("bert", "virtual"),
    in_acceptance("bert", "tensor2"),
]


def laid_out(layout):
    return dict(zip(("ranks", "parallelism"), LAYOUTS[layout], strict=True))


def assert_same_curve(result, expected):
    for key in ("loss", "validationLoss"):
        assert result.column(key) == pytest.approx(expected.column(key), abs=1e-4)
    assert result.column("gradNorm") == pytest.approx(expected.column("gradNorm"), rel=1e-3)
    # Attention ignores a key's bias, so its gradient is rounding noise, which Adam turns into whole steps.
    ours, theirs = (
        {
            name: value
            for name, value in run.weights.items()
            if not name.endswith(("key.bias", "c_attn.bias", "k_proj.bias"))
        }
        for run in (result, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_pretraining_gives_the_same_curve_and_weights(train, model, layout):
    """The vocabulary is padded inside Megatron, and not in what it exports."""
    assert_same_curve(train(**pretraining(model), **laid_out(layout)), train(**pretraining(model)))


@pytest.mark.parametrize(
    ("layout", "training"),
    [
        ("tensor2-sequence-pipeline2", {"activationCheckpointing": "full"}),
        ("virtual", {"activationCheckpointing": "selective", "microBatchSize": 1}),
        ("data2", {"packing": False}),
        ("context2", {}),
    ],
)
def test_fine_tuning_on_megatron_gives_the_same_curve(train, layout, training):
    assert_same_curve(train(training=training, **laid_out(layout)), train())


@pytest.mark.parametrize("model", ["gpt2", in_acceptance("bert")])
def test_random_weights_do_not_depend_on_the_engine(train, model):
    settings = pretraining(model, model={"init": "random"})
    assert_same_curve(train(**settings, **laid_out("tensor2")), train(**settings, ranks=2))


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        ("llama", "tensor2", "pipeline2"),
        in_acceptance("bert", "tensor2", "virtual"),
        ("gpt2", "pipeline2", "data2"),
        in_acceptance("llama", "fsdp2-tensor2-data2", "fsdp2-replicate2"),
    ],
)
def test_a_checkpoint_resumes_under_another_layout(train, model, before, after):
    settings = pretraining(model, evaluation={"everySteps": 2})
    train("run", **merged(settings, {"training": {"maxSteps": 2}}), **laid_out(before))
    assert_same_curve(train("run", **settings, **laid_out(after)), train(**settings))


def test_a_megatron_run_with_dropout_resumes_exactly(train):
    settings = pretraining(
        "gpt2", model={"config": {"resid_pdrop": 0.1, "attn_pdrop": 0.1}}, training={"precision": "bf16-mixed"}
    ) | laid_out("tensor2")
    train("run", hook=partial(hooks.stop_during_step, 2), expect="Preempted", **settings)
    resumed, unbroken = train("run", **settings), train(**settings)
    assert resumed.losses == unbroken.losses
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed"])
def test_megatron_in_mixed_precision_follows_fp32(train, precision):
    result, exact = train(training={"precision": precision}, **laid_out("pipeline2")), train()
    assert result.losses == pytest.approx(exact.losses, abs=0.03)
    assert result.column("gradNorm") == pytest.approx(exact.column("gradNorm"), rel=0.05)


def test_dtypes_decay_groups_and_train_mode_after_validation(train, tmp_path):
    hook = partial(hooks.instead_of_training, inspection.save_training_state, tmp_path / "facts")
    train(
        hook=hook,
        parallelism=MEGATRON,
        **pretraining("gpt2", training={"precision": "bf16-mixed", "microBatchSize": 8}),
    )
    facts = json.loads((tmp_path / "facts").read_text())
    assert (facts["parameters"], facts["gradients"], facts["masters"]) == (
        ["torch.bfloat16"],
        ["torch.float32"],
        ["torch.float32"],
    )
    assert facts["decay"] == {name: 0.0 if name.endswith("bias") or "norm" in name else 0.1 for name in facts["decay"]}
    assert facts["modes"] == [False, True]


@pytest.mark.parametrize(
    ("repository", "auto"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        in_acceptance("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM"),
        in_acceptance("google-bert/bert-base-uncased", "AutoModelForPreTraining"),
    ],
)
@torch.no_grad()
@pytest.mark.acceptance
def test_real_weights_give_the_same_logits_in_megatron_and_after_export(train, tmp_path, repository, auto):
    """GPT-2's vocabulary has 50,257 rows, which are padded for two tensor ranks."""
    folder = download(repository)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        "The quick brown fox jumps over the lazy dog."
    ).input_ids
    hook = partial(hooks.instead_of_training, inspection.save_logits, tokens, tmp_path / "logits")
    layout = laid_out("pipeline2" if "SmolLM2" in repository else "tensor2")  # SmolLM2 has nine heads
    result = train(hook=hook, **pretraining("", model={"source": folder}), **layout)

    def logits(source):
        return getattr(transformers, auto).from_pretrained(source, dtype=torch.float32)(torch.tensor([tokens]))[0][0]

    expected = logits(folder)
    torch.testing.assert_close(torch.load(tmp_path / "logits"), expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(logits(result.folder / "model"), expected, atol=1e-5, rtol=0)


def test_the_pre_norm_bert_exports_as_megatron_bert(train):
    folder = train(**pretraining("megatron-bert"), parallelism=MEGATRON).folder / "model"
    model, loading = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert model.config.architectures == ["MegatronBertForMaskedLM"]
    assert not any(loading.values())


def test_fp8_without_transformer_engine_is_refused_by_name():
    from trainmaster.api.reasons import Failure
    from trainmaster_trainer.engines.megatron.engine import check_available

    with pytest.raises(Failure, match=r"fp8-mixed.*Transformer Engine"):
        check_available("fp8-mixed", on_gpu=False)


@pytest.mark.parametrize("slow", [in_acceptance("tasks.pretraining:write_indexed"), "models.weights:save_file"])
def test_slow_work_on_one_rank_times_nobody_out(train, slow):
    assert train(ranks=2, hook=partial(hooks.delay, slow, 5, collective_timeout=3), **pretraining("llama")).report.model
