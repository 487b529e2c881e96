import json
import math
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file
from torchao.quantization import to_nf4

from tests.support import hooks, reference
from tests.support.architectures import load, on_rows, plain_loss, save_tiny, token_rows
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.previews import generate
from tests.support.training import PREFERENCE
from trainmaster_trainer.adapters.lora import nf4

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "targets"), [("llama", None), ("gpt2", None), ("qwen2", ["q_proj", "mlp.up_proj"])])
def test_lora_on_two_ranks_equals_a_plain_peft_loop_and_its_merged_model(train, data, tmp_path, name, targets):
    rows = read_rows(data / "train.jsonl")[:4]
    settings = {
        "model": {"source": f"pvc://data/{name}"},
        "lora": {"rank": 3, "alpha": 5, "targetModules": targets, "merge": True},
        "data": {"train": [{"source": write_rows(tmp_path / "a.jsonl", rows)}]},
        "training": {"globalBatchSize": 4, "activationCheckpointing": "full"},
    }
    result = train(ranks=2, **settings)
    start = train(hook=partial(hooks.instead_of_training, hooks.nothing), **settings).folder
    model, tokenizer = reference.load(data / name)
    plain = peft.PeftModel.from_pretrained(model, start / "adapter", is_trainable=True)
    losses, _ = reference.train(plain, [reference.labelled(tokenizer, row) for row in rows], 4)
    assert result.losses == pytest.approx(losses, abs=1e-4)
    tokens = torch.arange(1, 20)[None]
    loaded = peft.PeftModel.from_pretrained(reference.load(data / name)[0], result.folder / "adapter")
    for ours in (loaded, reference.load(result.folder / "model")[0]):
        torch.testing.assert_close(ours(tokens).logits, plain(tokens).logits, atol=1e-3, rtol=0)


def test_a_frozen_base_in_bf16_follows_fp32_and_resumes_exactly(train):
    settings = {"ranks": 2, "lora": {"dropout": 0.1}, "training": {"precision": "bf16-mixed"}}
    train("run", hook=partial(hooks.stop_during_step, 2), expect="Preempted", **settings)
    resumed = train("run", **settings)
    assert resumed.losses == train(**settings).losses
    assert resumed.losses == pytest.approx(train(lora={}).losses, abs=0.05)
    assert {tensor.dtype for tensor in load_file(resumed.folder / "adapter/adapter_model.safetensors").values()} == {
        torch.float32
    }


def test_merging_can_be_asked_for_afterwards(train, data):
    first = train("run", lora={})
    assert (first.report.model, (first.folder / "model").exists()) == ("pvc://models/run/adapter", False)
    row = json.dumps({"context": "Oslo is a city.", "question": "What?"})
    answer = generate(first.folder, row, "--max-tokens=5", f"--volume=data={data}")
    assert train("run", lora={"merge": True}).report.model == "pvc://models/run/model"
    assert generate(first.folder, "Context: Oslo is a city. Question: What? Answer:", "--max-tokens=5") == answer
    assert "lora was" in train("run", lora={"rank": 2}, expect="OutputConflict").message


def test_a_misspelt_target_is_refused_even_beside_a_right_one(train):
    assert "v_porj is none of" in train(lora={"targetModules": ["q_proj", "v_porj"]}, expect="InvalidSpec").message


@pytest.mark.parametrize("shape", [(64, 256), (96, 10), (3, 32, 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_weights_unpack_as_torchaos_do(shape, dtype):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed, group = nf4.quantize(weight), math.gcd(shape[-2] * shape[-1] // 64, 256)
    expected = torch.stack([to_nf4(each, 64, group).get_original_weight() for each in weight.view(-1, *shape[-2:])])
    assert len(packed) == nf4.packed_length(shape)
    torch.testing.assert_close(nf4.dequantize(packed, shape, dtype, False), expected.view(shape).to(dtype))


@pytest.mark.parametrize(("kind", "targets"), [("llama", None), ("gpt2", None), ("gpt_oss", ["q_proj", "experts"])])
def test_qlora_is_lora_on_the_dequantized_model_on_any_number_of_ranks(train, tmp_path, kind, targets):
    source = save_tiny(kind, tmp_path / "source")
    settings = on_rows(source, write_rows(tmp_path / "rows.jsonl", token_rows()))
    settings["lora"] = {"quantize": "nf4", "merge": True, "targetModules": targets}
    start = train(hook=partial(hooks.instead_of_training, hooks.nothing), **settings).folder
    exact, rounded = load(source).state_dict(), load(start / "model").state_dict()
    errors = [float((rounded[name] - value).norm() / value.norm()) for name, value in exact.items() if value.ndim > 1]
    assert 0.05 < max(errors) < 0.15
    plain = peft.PeftModel.from_pretrained(load(start / "model"), start / "adapter", is_trainable=True)
    losses, _ = reference.train(plain, token_rows(), 3, loss_of=plain_loss)
    train("run", hook=partial(hooks.stop_during_step, 1), expect="Preempted", **settings)
    result = train("run", ranks=3, **merged(settings, {"training": {"activationCheckpointing": "selective"}}))
    assert result.losses == pytest.approx(losses, abs=1e-4)
    tokens = torch.arange(1, 20)[None]
    torch.testing.assert_close(load(result.folder / "model")(tokens).logits, plain(tokens).logits, atol=2e-3, rtol=0)


def test_qlora_with_dropout_takes_pefts_own_path_to_the_same_losses(train):
    plain, dropped = (train(lora={"quantize": "nf4", "dropout": share}) for share in (0.0, 1e-9))
    assert dropped.losses == pytest.approx(plain.losses, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_that_peft_wrote_is_trained_on(train, tmp_path, kind, options):
    source = save_tiny(kind, tmp_path / "source")
    plain = peft.get_peft_model(load(source), peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **options))
    plain.save_pretrained(tmp_path / "adapter")
    settings = on_rows(source, write_rows(tmp_path / "rows.jsonl", token_rows()))
    result = train(ranks=2, lora={"from": str(tmp_path / "adapter")}, **settings)
    assert result.losses == pytest.approx(reference.train(plain, token_rows(), 3, loss_of=plain_loss)[0], abs=1e-4)
    loaded, tokens = peft.PeftModel.from_pretrained(load(source), result.folder / "adapter"), torch.arange(1, 20)[None]
    torch.testing.assert_close(loaded(tokens).logits, plain(tokens).logits, atol=2e-3, rtol=0)


def test_preference_tuning_from_an_adapter_measures_against_that_adapter(train):
    earlier = train(lora={}, optimizer={"learningRate": 0.05}).folder / "adapter"
    result = train(lora={"from": str(earlier), "quantize": "nf4"}, **PREFERENCE)
    assert result.losses[0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"lora": {"rank": 4}}, "its rank is 16, not 4"),
        ({"lora": {"targetModules": ["q_proj"]}}, "other layers"),
        ({"lora": {"alsoTrain": ["lm_haed"]}}, "lm_haed is none of"),
        ({"model": {"source": "pvc://data/gpt2"}}, "is another model"),
        ({"model": {"source": "pvc://data/gpt2"}, "lora": {"allowOtherBase": True}}, "no layer of this model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(train, changes, text):
    start = {"lora": {"from": str(train(lora={}).folder / "adapter")}}
    assert text in train(expect="InvalidSpec", **merged(start, changes)).message


def test_modules_named_in_also_train_are_trained_whole_and_load_in_peft(train, data):
    result = train(ranks=2, lora={"alsoTrain": ["embed_tokens", "norm"], "merge": True})
    before, after = reference.load(data / "llama")[0], reference.load(result.folder / "model")[0]
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)
    assert not torch.equal(before.model.norm.weight, after.model.norm.weight)
    loaded, tokens = peft.PeftModel.from_pretrained(before, result.folder / "adapter"), torch.arange(1, 20)[None]
    torch.testing.assert_close(loaded(tokens).logits, after(tokens).logits, atol=1e-4, rtol=0)
