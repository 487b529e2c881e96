"""The values that the GPU's branches compute, on CPU kernels that behave as CUDA's do."""

import json
import math
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import cuda_on_cpu, hooks
from tests.support.architectures import PUBLISHED_HEADS, load, on_rows, plain_loss, save_tiny, token_rows
from tests.support.jobs import merged, write_rows
from tests.support.training import PREFERENCE
from trainmaster_trainer.adapters.lora.experts import take_over
from trainmaster_trainer.data.trees import Forest
from trainmaster_trainer.engines.attention import Pack, attend
from trainmaster_trainer.models.description import ModelDescription

CPU = torch.device("cpu")
# Heads, key-value heads, the sizes of a query and a value, and the window.
SHAPES = {
    "llama 3": (4, 1, 128, 128, None),
    "gemma 3": (2, 1, 256, 256, 512),
    "gemma 4": (2, 1, 512, 512, None),
    "deepseek-v3": (2, 2, 192, 128, None),
    "unaligned": (2, 2, 36, 36, 128),
}
LIMIT = 640


def examples_in(layout):
    rolls = np.random.default_rng(0)
    lengths = {"even": (LIMIT, LIMIT), "uneven": (600, 1, 40, 5), "forest": (620, 600, 560, 9)}[layout]
    examples = [np.concatenate([[number], rolls.integers(99, size=size - 1)]) for number, size in enumerate(lengths)]
    if layout == "forest":
        examples[1][:550], examples[2][:20] = examples[0][:550], examples[0][:20]
    return examples


def packed(examples, layout, kernel):
    """The pack, and where each example's tokens are in it."""
    if layout != "forest":
        lengths = tuple(map(len, examples))
        return Pack.of(lengths, LIMIT, CPU, kernel), torch.arange(sum(lengths)).split(lengths)
    forest = Forest.of(examples)
    keys = tuple(map(len, forest.branches)), torch.from_numpy(np.concatenate(forest.branches))
    return Pack.of(tuple(forest.lengths), LIMIT, CPU, kernel).as_forest(*keys), list(map(torch.tensor, forest.paths))


def plain_attention(query, key, value, window):
    behind = torch.arange(query.shape[2])[:, None] - torch.arange(query.shape[2])
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    scores = (query @ key.mT / math.sqrt(query.shape[-1])).masked_fill(
        (behind < 0) | (behind >= (window or LIMIT)), -torch.inf
    )
    return (scores.softmax(-1) @ value).transpose(1, 2)


@pytest.mark.parametrize("layout", ["even", "uneven", "forest"])
@pytest.mark.parametrize(("kernel", "dtype"), [("flash", torch.bfloat16), ("efficient", torch.float32)], ids=str)
@pytest.mark.parametrize("family", SHAPES)
def test_one_fused_call_gives_plain_attention_and_its_gradients(family, kernel, dtype, layout):
    heads, key_heads, size, value_size, window = SHAPES[family]
    pack, paths = packed(examples_in(layout), layout, kernel)
    rolls, tokens = torch.Generator().manual_seed(0), sum(pack.lengths)
    shapes = (heads, size), (key_heads, size), (key_heads, value_size)
    inputs = [torch.randn(1, count, tokens, width, generator=rolls).to(dtype) for count, width in shapes]
    outer = torch.randn(1, tokens, heads, value_size, generator=rolls)

    def with_gradients(compute, tensors):
        output = torch.cat(compute(*(each.requires_grad_() for each in tensors)), dim=1).float()
        return output, *torch.autograd.grad(output, tensors, outer[:, torch.cat(paths)])

    expected = with_gradients(
        lambda *given: [plain_attention(*(each[:, :, path] for each in given), window) for path in paths],
        [each.float().clone() for each in inputs],
    )
    with cuda_on_cpu.attention_kernels() as calls:
        found = with_gradients(
            lambda *given: [attend(*given, pack, True, window, 0.0, None)[:, torch.cat(paths)]], inputs
        )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 1e-2) * theirs.norm()
    is_left_to_torch = (family, layout) == ("llama 3", "even")
    assert sum("backward" not in name for name, _ in calls) == (not is_left_to_torch)


def test_one_long_row_among_short_ones_does_not_swell_the_workspace():
    lengths = (20,) * 30 + (1024,) + (20,) * 30
    inputs = [torch.randn(1, 1, sum(lengths), 8, requires_grad=True) for _ in range(3)]
    with cuda_on_cpu.attention_kernels() as calls:
        attend(*inputs, Pack.of(lengths, 2048, CPU, "efficient"), True, None, 0.0, None).sum().backward()
    assert 1024 <= max(rows for _, rows in calls) <= 2 * sum(lengths)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "kernel", "used"),
    [
        ("gemma3_text", "efficient", ["efficient", "efficient backward"]),
        ("gemma4_text", "flash", ["efficient", "efficient backward", "flash"]),
        ("deepseek_v3", "flash", ["flash"]),
    ],
)
def test_a_family_with_its_published_heads_gets_the_gradients_of_transformers(train, tmp_path, kind, kernel, used):
    source, rows = save_tiny(kind, tmp_path / "source", **PUBLISHED_HEADS[kind]), token_rows((600, 12, 530, 33))
    settings = merged(
        on_rows(source, write_rows(tmp_path / "a.jsonl", rows), 1), {"training": {"sequenceLength": 1024}}
    )
    kernels = ("use_attention_kernel", kernel, tmp_path / "kernels")
    hook = partial(hooks.several, kernels, ("instead_of_training", hooks.save_gradients, tmp_path / "found"))
    report = train(hook=hook, **settings).report
    assert (report.plan.share_prefixes, json.loads((tmp_path / "kernels").read_text())) == (True, used)
    (found,), model = torch.load(tmp_path / "found"), load(source)
    (loss := plain_loss(model, rows)).backward()
    assert found.pop("loss").item() == pytest.approx(loss.item(), abs=1e-5)
    for name, gradient in found.items():
        assert (gradient - (expected := model.get_parameter(name).grad)).norm() <= 1e-3 * expected.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed"])
def test_qloras_gathered_weights_are_those_of_one_rank_bit_for_bit(train, tmp_path, precision):
    hook = partial(cuda_on_cpu.save_quantized_weights_as_used, tmp_path)
    for ranks in (1, 2):
        train(ranks=ranks, hook=hook, lora={"quantize": "nf4"}, training={"precision": precision, "maxSteps": 1})
    alone, *sharded = (torch.load(tmp_path / name) for name in ("0-of-1", "0-of-2", "1-of-2"))
    assert len(alone) == 28
    assert [all(map(torch.equal, alone, gathered)) for gathered in sharded] == [True, True]


def layer_of_experts(dtype, hidden=256):
    """Built as the trainer builds it, with transformers' first weights."""
    sizes = {"hidden_size": hidden, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=8, **sizes)
    model = ModelDescription(config, None, None, 64).skeleton(dtype).to_empty(device=CPU)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape).mul(0.02).bfloat16())
    return model, model.model.layers[0].mlp


def routed(tokens, experts=4, hidden=256):
    rolls = torch.Generator().manual_seed(1)
    weights, chosen = torch.rand(tokens, experts, generator=rolls).softmax(-1).topk(2)
    return torch.randn(tokens, hidden, generator=rolls).bfloat16(), chosen, weights.bfloat16()


def test_a_tiny_update_of_the_experts_survives_in_bf16():
    """PEFT in fp32 says what the update is. Rounding adds noise to it, so the share that is kept is a projection."""
    hidden, chosen, weights = routed(4096)

    def update(dtype, is_ours):
        model, layer = layer_of_experts(dtype)
        experts, names = layer.experts, ["experts.gate_up_proj", "experts.down_proj"]
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=names), model
        )
        take_over(layer.experts, experts, {}) if is_ours else model.set_experts_implementation("eager")
        outputs = []
        for size in (0, 1e-5):
            torch.manual_seed(2)
            for name, parameter in model.named_parameters():
                if ".lora_" in name:
                    drawn = torch.randn(parameter.shape) * (size if "lora_B" in name else 0.04)
                    parameter.data.copy_(drawn.bfloat16())
            with torch.no_grad():
                outputs.append(layer.experts(hidden.to(dtype), chosen, weights.to(dtype)).double())
        return outputs[1] - outputs[0]

    expected = update(torch.float32, False)
    kept = (update(torch.bfloat16, True) * expected).sum() / expected.square().sum()
    print(f"kept: {kept:.4f}")
    assert kept == pytest.approx(1, abs=0.01)


class AsOnCuda(TorchDispatchMode):
    """cuBLAS rounds differently for each number of rows, and a B200 writes no gradient for an idle expert."""

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function.namespace == "trainmaster":
            with self:
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments)
        output = function(*arguments, **named or {})
        if function.overloadpacket is torch.ops.aten.mm:
            output *= 1 + len(output) / 256
        elif function.overloadpacket is torch.ops.aten._grouped_mm:
            counts = arguments[2].diff(prepend=torch.zeros(1, dtype=torch.int32))
            if output.ndim == 3:
                output[counts == 0] = torch.nan
            else:
                output *= 1 + counts.repeat_interleave(counts)[:, None] / 256
        return output


def test_an_idle_expert_gets_a_gradient_of_zero_on_a_b200(monkeypatch):
    _, layer = layer_of_experts(torch.bfloat16)
    monkeypatch.setattr("trainmaster_trainer.models.grouped.kernel_for", lambda *_: "blackwell")
    with AsOnCuda():
        layer.experts(*routed(8, experts=3)).sum().backward()
    for parameter in layer.experts.parameters():
        assert [bool(each.any()) for each in parameter.grad] == [True, True, True, False]


def test_among_the_probes_few_tokens_none_is_rounded_by_where_the_others_go():
    (_, layer), (hidden, chosen, weights) = layer_of_experts(torch.bfloat16), routed(12)
    elsewhere = torch.cat([torch.tensor([[0, 1]] * 6), chosen[6:]])
    with AsOnCuda(), torch.no_grad():
        assert layer.experts(hidden, chosen, weights)[6:].equal(layer.experts(hidden, elsewhere, weights)[6:])


@pytest.mark.slow
def test_fp8_preference_tuning_starts_level_with_its_reference(train):
    settings = merged(PREFERENCE, {"training": {"precision": "bf16-mixed", "maxSteps": 1}, "preference": {"beta": 1}})
    assert train(hook=hooks.plan_fp8, **settings).column("rewardMargin") == pytest.approx([0], abs=1e-3)


@pytest.mark.slow
def test_with_transformer_engines_adam_a_save_before_any_update_resumes(train):
    settings = {"parallelism": {"engine": "megatron"}}
    skipped = ("set_constant", "engines.megatron.engine:MegatronEngine", "apply_update", hooks.nothing)
    train("run", hook=partial(hooks.several, ("use_fused_adam",), skipped), training={"maxSteps": 1}, **settings)
    resumed = train("run", hook=cuda_on_cpu.use_fused_adam, **settings)
    assert resumed.column("step") == [1, 2, 3, 4]
    assert resumed.losses[3] < resumed.losses[0]
