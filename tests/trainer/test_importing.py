"""An imported config trains as plain transformers does on the tokens that the other tool would build."""

import json
import re
from pathlib import Path

import pytest
import torch
import trl
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import reference
from tests.support.jobs import merged, write_rows
from trainmaster.api.documents import load_documents
from trainmaster.importing import templates
from trainmaster.importing.draft import Options
from trainmaster.importing.llama_factory.formats import FORMATS
from trainmaster.importing.llama_factory.v1.data import FAMILIES
from trainmaster.importing.translate import translate

EOS = "<|endoftext|>"
ROWS = [
    {"instruction": "Name a river.", "input": "", "output": "The Nile.", "system": "Neither tool reads this."},
    {"instruction": "Translate it. ", "input": "\nle chat", "output": "the cat", "system": ""},
    {"instruction": "Count", "input": "Count one, two", "output": "three", "system": ""},
]
RECIPE = {"learning_rate": "1e-2", "max_steps": 3, "gradient_accumulation_steps": 3, "bf16": False}


def imported(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    spec = load_documents(translate(folder / "config.json", Options()).manifest, "manifest")[0]["spec"]
    return {section: value for section, value in spec.items() if section != "output"}


def expected_losses(folder, texts):
    """With the defaults of transformers' Trainer, which both tools keep."""
    model, tokenizer = reference.load(folder)
    examples = [reference.labelled(tokenizer, {"prompt": prompt, "completion": answer}) for prompt, answer in texts]
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0), []
    for _ in range(3):
        (loss := reference.mean_loss(model, examples)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_axolotls_alpaca_rows(train, data, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    config = {"base_model": str(data / "llama"), "datasets": [{"path": "rows.jsonl", "type": "alpaca"}]}
    spec = imported(tmp_path, config | RECIPE | {"lr_scheduler": "constant"})

    def prompt(row):
        paired = ", paired with an input that provides further context" * bool(row["input"])
        given = f"### Input:\n{row['input']}\n\n" * bool(row["input"])
        return (
            f"Below is an instruction that describes a task{paired}. Write a response that appropriately completes "
            f"the request.\n\n### Instruction:\n{row['instruction']}\n\n{given}### Response:\n"
        )

    expected = expected_losses(data / "llama", [(prompt(row), row["output"]) for row in ROWS])
    assert train(base={}, **spec).losses == pytest.approx(expected, abs=1e-4)


def factory_config(folder, data, rows, entry, **keys):
    (folder / "data").mkdir()
    write_rows(folder / "data/rows.jsonl", rows)
    (folder / "data/dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl"} | entry}))
    config = {"model_name_or_path": str(data / "llama"), "dataset": "rows", "dataset_dir": str(folder / "data")}
    return imported(folder, config | {"template": "default", "cutoff_len": 256} | keys)


def asked(row):
    return "Human: " + "\n".join(filter(None, (row["instruction"], row["input"]))) + f"{EOS}\nAssistant:"


def test_llama_factorys_alpaca_rows_go_through_its_template(train, data, tmp_path):
    keys = {"finetuning_type": "full", "per_device_train_batch_size": 1, "lr_scheduler_type": "constant"}
    spec = factory_config(tmp_path, data, ROWS, {}, **RECIPE, **keys)
    expected = expected_losses(data / "llama", [(asked(row), row["output"]) for row in ROWS])
    assert train(base={}, **spec).losses == pytest.approx(expected, abs=1e-4)


def test_llama_factorys_alpaca_pairs_go_through_its_template(preview, data, tmp_path):
    columns = {"prompt": "instruction", "query": "input", "chosen": "output", "rejected": "worse"}
    rows = [ROWS[1] | {"worse": "a dog"}]
    spec = factory_config(tmp_path, data, rows, {"ranking": True, "columns": columns}, stage="dpo")
    assert {text for text, _ in preview(**spec).pairs} == {
        f"{asked(ROWS[1])}{said}{EOS}" for said in ("the cat", "a dog")
    }


@pytest.mark.parametrize(("thinks", "trained"), [(True, "<think>\n\n</think>\n\nb"), (False, "b")])
def test_an_empty_reasoning_is_trained_on_only_if_thinking_is_on(preview, data, tmp_path, thinks, trained):
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}] * 2
    keys = {"template": "qwen3", "enable_thinking": thinks, "finetuning_type": "full", "add_tokens": "<|im_end|>"}
    shown = preview(**factory_config(tmp_path, data, [{"conversations": turns}], {"formatting": "sharegpt"}, **keys))
    assert shown.turns == [f"{trained}<|im_end|>"] * 2


@pytest.mark.parametrize("name", FORMATS)
def test_each_template_trains_on_the_answers_through_their_stop_tokens(preview, data, tmp_path, name):
    form = FORMATS[name]
    answer = form.assistant.replace("{eos}", EOS).rstrip("\n")
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}] * 2
    keys = {"template": name, "finetuning_type": "full", "add_tokens": answer.partition("{}")[2]}
    spec = factory_config(tmp_path, data, [{"conversations": turns}], {"formatting": "sharegpt"}, **keys)
    shown = preview(**merged(spec, {"training": {"sequenceLength": 512}}))
    assert [turn.removeprefix("<think>\n\n</think>\n\n") for turn in shown.turns] == [answer.format("b")] * 2


def test_v1s_alpaca_rows_go_through_the_given_template(preview, data, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{key: row[key] for key in ("instruction", "input", "output")} for row in ROWS])
    (tmp_path / "sets.yaml").write_text("rows: {path: rows.jsonl, source: local, converter: alpaca}")
    config = {"model": str(data / "llama"), "train_dataset": "sets.yaml", "cutoff_len": 256}
    spec = imported(tmp_path, config | {"custom_chat_template": templates.jinja(FORMATS["default"])})
    assert {text for text, _ in preview(**spec).pairs} == {
        f"Human: {row['instruction']}{row['input']}{EOS}\nAssistant:{row['output']}{EOS}" for row in ROWS
    }


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("Qwen2.5-7B-Instruct", "qwen2_5"),
        ("Qwen3-0.6B", "qwen3"),
        ("Qwen3-4B-Instruct-2507", "qwen3_instruct_2507"),
        ("Qwen3.5-0.8B", "qwen3_5_nothink"),
        ("Qwen3.5-35B-A3B", "qwen3_5_think"),
    ],
)
def test_a_known_family_gives_the_text_of_its_publishers_template(model, published):
    (form,) = (form for names, form in FAMILIES.items() if re.fullmatch(names, f"Qwen/{model}"))
    theirs = (Path(trl.__file__).parent / "chat_templates" / f"{published}.jinja").read_text()
    chat = [{"role": "user", "content": " Name a\nriver. "}, {"role": "assistant", "content": "The Nile. "}]
    for turns, asks in ((chat, False), (chat[:1], True)):
        ours, expected = (
            render_jinja_template([turns], chat_template=text, add_generation_prompt=asks, enable_thinking=False)[0]
            for text in (templates.jinja(form, thinking=False), theirs)
        )
        assert ours == expected


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_axolotls_rated_answers_get_its_format(preview, data, tmp_path, system):
    rows = [{"question": "a", "completion": said, "label": said == "b", "system": system} for said in "bc"]
    write_rows(tmp_path / "rows.jsonl", rows)
    config = {"base_model": str(data / "llama"), "rl": "kto", "tokens": ["<|im_end|>"]}
    spec = imported(tmp_path, config | RECIPE | {"datasets": [{"path": "rows.jsonl", "type": "chatml.intel"}]})
    prompt = f"<|im_start|>system\n{system}<|im_end|>\n" * bool(system) + "<|im_start|>user\na<|im_end|>\n"
    assert {text for text, _ in preview(**spec).pairs} == {
        f"{prompt}<|im_start|>assistant\n{said}<|im_end|>" for said in "bc"
    }
