"""An export is prompted as it was trained and answers as it was scored, and an adapter keeps what it belongs to."""

import json
import shutil

import pytest
import torch
import transformers

from tests.support import reference
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.training import CLASSIFY, on_file, pretraining
from trainmaster.api.report import MountedInputs

pytestmark = pytest.mark.slow
ASKED = [{"role": "user", "content": "Why?"}]
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
WITH_A_TONE = "{{ tone | default('plain') }}" + TURNS + "{{ '[assistant]' if add_generation_prompt }}"


def chats(template, **more):
    return on_file("chats.jsonl") | {"chatTemplate": template} | more


def prompt_of(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True, **options)


def test_the_options_of_training_are_the_exports_defaults(train):
    folder = train(data=chats(WITH_A_TONE, formatOptions={"tone": "it's\n"})).folder / "model"
    assert [prompt_of(folder), prompt_of(folder, tone="own")] == [
        f"{tone}[user]Why?<|endoftext|>[assistant]" for tone in ("it's\n", "own")
    ]


def test_a_template_without_a_generation_prompt_gets_the_one_that_was_trained(train):
    assert prompt_of(train(data=chats(TURNS + "\n")).folder / "model") == "[user]Why?<|endoftext|>[assistant]"


def test_answers_are_scored_under_the_models_own_repetition_penalty(train, data, tmp_path):
    source = shutil.copytree(data / "llama", tmp_path / "source")
    transformers.GenerationConfig(eos_token_id=0, repetition_penalty=1.5).save_pretrained(source)
    held_out = {"validation": [{"source": "pvc://data/validation.jsonl"}]}
    result = train(model={"source": str(source)}, data=held_out, evaluation={"generate": {"maxNewTokens": 8}})
    model, tokenizer = reference.load(result.folder / "model")
    found = json.loads((result.folder / "evaluation.json").read_text())
    cut = 0
    for sample in found["samples"]:
        given = tokenizer(sample["prompt"], return_tensors="pt").input_ids
        written = model.generate(given, max_new_tokens=8)[0, given.shape[1] :]
        assert tokenizer.decode(written, skip_special_tokens=True).strip() == sample["after"]
        cut += int(written[-1] != 0)
    assert found["cutAnswers"]["after"] == cut
    assert "Context: CONTEXT Question: QUESTION Answer:" in (result.folder / "model/README.md").read_text()


def test_an_adapter_goes_on_under_its_own_template_and_only_on_its_own_base(train, preview, data, tmp_path):
    adapter = str(train(lora={}, data=chats(WITH_A_TONE, formatOptions={"tone": "OWN"})).folder / "adapter")
    assert preview(lora={"from": adapter}, data=on_file("chats.jsonl")).pairs[0][0].startswith("OWN[user]")

    copy, other = (shutil.copytree(data / "llama", tmp_path / name) for name in ("copy", "other/llama"))
    model = reference.load(other)[0]
    with torch.no_grad():
        model.model.norm.weight += 1
    model.save_pretrained(other)

    def prepared(base, expect, **lora):
        return train(
            "next",
            preparation=MountedInputs(),
            expect=expect,
            model={"source": str(base)},
            lora={"from": adapter} | lora,
        )

    assert "lora.allowOtherBase" in prepared(other, "InvalidSpec").message
    prepared(other, "Prepared", allowOtherBase=True)
    prepared(copy, "Prepared")


def test_a_classifiers_adapter_keeps_its_labels(train, data, tmp_path):
    adapter = str(train(**CLASSIFY, lora={}).folder / "adapter")
    rows = [row for row in read_rows(data / "topics.jsonl") if row["label"] != "a"]

    def going_on(rows, expect):
        sources = {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}]}
        return train(**merged(CLASSIFY, {"data": sources, "lora": {"from": adapter}}), expect=expect)

    assert json.loads((going_on(rows, "Completed").folder / "adapter/labels.json").read_text()) == ["a", "b", "c"]
    assert "a, b, c" in going_on([*rows, rows[0] | {"label": "d"}], "InvalidSpec").message


@pytest.mark.parametrize(("config", "is_on"), [({}, True), ({"output_router_logits": False}, False)])
def test_experts_that_start_from_random_weights_are_balanced_unless_the_spec_says_no(train, config, is_on):
    result = train(**pretraining("mixtral", model={"init": "random", "config": config}))
    assert bool(result.column("balancingLoss")) == is_on
    assert not json.loads((result.folder / "model/config.json").read_text())["output_router_logits"]
