"""DoRA and rsLoRA are PEFT's, to start and to go on with."""

import peft
import pytest
import torch
import transformers

from tests.support import reference
from tests.support.gradients import LAYOUTS, assert_same_step, first_step
from tests.support.jobs import merged, read_rows
from tests.support.marks import in_acceptance
from tests.support.training import on_file

pytestmark = pytest.mark.slow
load = transformers.AutoModelForCausalLM.from_pretrained
ONE, TWO = LAYOUTS


def examples_of(data, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(data / name)
    return [reference.labelled(tokenizer, row) for row in read_rows(data / "six.jsonl")]


@pytest.mark.parametrize(
    ("name", "variant", "layout"),
    [("qwen2", "dora", TWO), ("gpt2", "dora", ONE), ("llama", "rslora", ONE), in_acceptance("llama", "rslora", TWO)],
)
def test_going_on_with_pefts_adapter_gives_its_gradients(train, data, tmp_path, name, variant, layout):
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **{f"use_{variant}": True})
    model = peft.get_peft_model(load(data / name), config)
    for key, parameter in model.named_parameters():
        if "lora_B" in key or "magnitude" in key:
            parameter.data = torch.full_like(parameter, 0.01) if "lora_B" in key else parameter.data * 1.1
    model.save_pretrained(tmp_path / "adapter")
    settings = {
        "model": {"source": f"pvc://data/{name}"},
        "lora": {"from": str(tmp_path / "adapter")},
        "data": on_file("six.jsonl"),
    }
    found = first_step(train, tmp_path, **merged(settings, LAYOUTS[layout]))
    assert_same_step(found, reference.mean_loss(model, examples_of(data, name)), model, "base_model.model.")


@pytest.mark.parametrize(
    "lora", [{"variant": "dora"}, {"variant": "rslora"}, {"variant": "dora", "quantize": "nf4"}], ids=str
)
def test_a_new_one_starts_as_the_model_and_ends_as_peft_loads_it(train, data, lora):
    rows, examples = on_file("six.jsonl"), examples_of(data, "llama")
    result = train(lora=lora | {"merge": True}, data=rows | {"validation": rows["train"], "allowOverlap": True})
    assert result.losses[0] == pytest.approx(
        train(lora={"quantize": lora.get("quantize")}, data=rows).losses[0], abs=1e-5
    )
    adapted = peft.PeftModel.from_pretrained(load(data / "llama"), result.folder / "adapter")
    assert getattr(adapted.peft_config["default"], f"use_{lora['variant']}")
    for model in (load(result.folder / "model"), adapted)[: 1 if "quantize" in lora else 2]:
        assert reference.mean_loss(model, examples).item() == pytest.approx(
            result.column("validationLoss")[-1], abs=1e-5
        )
