"""Loading ends with the weights that from_pretrained gives, and says where files and model differ."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import hooks
from tests.support.architectures import load, on_rows, plain_loss, save_tiny, token_rows
from tests.support.jobs import merged, write_rows
from trainmaster.api.inputs import Model
from trainmaster_trainer.models.config import load_config

pytestmark = pytest.mark.slow
ROWS = token_rows()


class Source:
    def __init__(self, folder, kind, **changes):
        self.folder = Path(save_tiny(kind, folder / kind, **changes))
        self.settings = on_rows(str(self.folder), write_rows(folder / "rows.jsonl", ROWS))
        self.tensors = {name: tensor.clone() for name, tensor in load_file(self.folder / "model.safetensors").items()}

    def rewrite(self, **config):
        (self.folder / "model.safetensors").unlink()
        save_file(self.tensors, self.folder / "model.safetensors", metadata={"format": "pt"})
        file = self.folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | config))

    def loss(self):
        return pytest.approx(plain_loss(load(self.folder), ROWS).item(), abs=1e-4)


@pytest.mark.parametrize("lora", [None, {"merge": True}], ids=["full", "lora"])
def test_a_stored_head_is_used_though_the_config_ties_it(train, tmp_path, lora):
    source = Source(tmp_path, "llama")
    source.rewrite(tie_word_embeddings=True)
    train("run", hook=partial(hooks.stop_during_step, 1), expect="Preempted", lora=lora, **source.settings)
    result = train("run", lora=lora, **source.settings)
    assert (result.losses[0], result.losses) == (source.loss(), train(lora=lora, **source.settings).losses)
    assert load(result.folder / "model").config.tie_word_embeddings is False


def test_unused_tensors_are_named_and_those_that_a_server_uses_outlive_a_restart(train, tmp_path):
    source = Source(tmp_path, "qwen3_next")
    source.tensors |= {"mtp.fc.weight": torch.ones(2, 2), "value_head.weight": torch.ones(3)}
    source.rewrite()
    train("run", hook=partial(hooks.stop_during_step, 1), expect="Preempted", **source.settings)
    result = train("run", **source.settings)
    assert all(name in " ".join(result.report.warnings) for name in ("no place for value_head.weight", "mtp.fc.weight"))
    assert result.weights.keys() == source.tensors.keys() - {"value_head.weight"}


def test_towers_reach_the_export_unchanged_after_a_restart_on_other_ranks(train, tmp_path):
    source = Source(tmp_path, "qwen3_5")
    train("run", hook=partial(hooks.stop_during_step, 1), expect="Preempted", **source.settings)
    exported = train("run", ranks=2, **source.settings).weights
    changed = {name for name, tensor in source.tensors.items() if not torch.equal(tensor, exported[name])}
    assert changed == {name for name in source.tensors if "visual" not in name}


@pytest.mark.parametrize("lora", [None, {"merge": True}], ids=["full", "lora"])
def test_a_run_in_a_multimodal_models_text_only_class_resumes_in_its_own(train, tmp_path, lora):
    """The first release trained and exported Qwen3.5 so."""
    source = Source(tmp_path, "qwen3_5")
    old = partial(hooks.set_constant, "models.families.multimodal:Multimodal", "auto_class", "AutoModelForCausalLM")
    unbroken = train(hook=old, lora=lora, **source.settings)
    hook = partial(hooks.several, ("set_constant", *old.args), ("stop_during_step", 1))
    train("run", hook=hook, expect="Preempted", lora=lora, **source.settings)
    assert train("run", lora=lora, **source.settings).losses == pytest.approx(unbroken.losses, abs=1e-5)
    again = train(**merged(source.settings, {"model": {"source": str(unbroken.folder / "model")}}))
    assert again.losses[0] < unbroken.losses[-1]


def test_an_expert_that_is_missing_is_refused(train, tmp_path):
    source = Source(tmp_path, "qwen3_moe")
    del source.tensors["model.layers.1.mlp.experts.2.down_proj.weight"]
    source.rewrite()
    assert "layers.1.mlp.experts.down_proj" in train(expect="UnsupportedModel", **source.settings).message


@pytest.mark.parametrize(
    ("ending", "block", "settings"),
    [
        ("_scale_inv", (12, 12), {"quant_method": "fp8", "weight_block_size": [12, 12]}),  # the last blocks are short
        ("_scale", (1, 999), {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    ],
)
def test_fp8_weights_are_dequantized(train, tmp_path, ending, block, settings):
    source, quantized = Source(tmp_path, "deepseek_v3"), {}
    for name in [name for name in source.tensors if name.endswith("proj.weight")]:
        weight = source.tensors[name]
        rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
        scale = 0.002 + 0.01 * torch.rand(rows[-1] + 1, columns[-1] + 1)
        values = (weight / scale[rows][:, columns]).to(torch.float8_e4m3fn)
        quantized |= {name: values, name + ending: scale}
        source.tensors[name] = values.float() * scale[rows][:, columns]
    source.rewrite()
    expected, source.tensors = source.loss(), source.tensors | quantized
    source.rewrite(quantization_config=settings)
    result = train(ranks=2, **source.settings)
    assert result.losses[0] == expected
    assert not hasattr(load(result.folder / "model").config, "quantization_config")


def test_mxfp4_experts_are_dequantized_as_transformers_does(train, tmp_path):
    source = Source(tmp_path, "gpt_oss")
    for name in [name for name in source.tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = source.tensors.pop(name).shape
        source.tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        source.tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    source.rewrite(quantization_config={"quant_method": "mxfp4"})
    options = {"dtype": torch.float32, "quantization_config": transformers.Mxfp4Config(dequantize=True)}
    plain = transformers.AutoModelForCausalLM.from_pretrained(source.folder, **options).float()
    assert train(lora={}, **source.settings).losses[0] == pytest.approx(plain_loss(plain, ROWS).item(), abs=1e-4)


def test_other_quantized_models_and_adapters_are_refused_with_the_way_out(train, tmp_path):
    source = Source(tmp_path, "llama")
    source.rewrite(quantization_config={"quant_method": "bitsandbytes"})
    assert "lora.quantize" in train(expect="UnsupportedModel", **source.settings).message
    assert (
        "lora.from" in train(expect="ModelNotFound", model={"source": str(train(lora={}).folder / "adapter")}).message
    )


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [{"rope_theta": 5e5, "rope_scaling": None}, {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}],
)
def test_scaling_rope_keeps_its_base_in_either_spelling(tmp_path, stored, key):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | stored))
    config, content = load_config(Model(source=str(tmp_path), config={key: YARN}), tmp_path)
    assert config.rope_parameters == YARN | {"rope_theta": 5e5}
    assert content.keys() == {"model_type", *stored}
