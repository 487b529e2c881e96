import json
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support import hooks, reference
from tests.support.jobs import merged, prompt_learning, read_rows, write_rows
from tests.support.previews import generate
from trainmaster.api.reasons import Failure
from trainmaster_trainer.prompts import PromptedModel

pytestmark = pytest.mark.slow
LEADING = {"template": "<|VIRTUAL_PROMPT_0|>{question} Say: {label}", "virtualTokenSplits": [5]}
ROW = {"question": "What is the capital of Peru?"}


def vectors(result):
    return load_file(result.folder / "model/prompts.safetensors")


def with_rows(folder, rows, **task):
    return merged(prompt_learning(**task), {"data": {"train": [{"source": write_rows(folder / "a.jsonl", rows)}]}})


@pytest.mark.parametrize("name", ["gpt2", "llama", "bloom"])
def test_prompt_tuning_equals_a_plain_peft_loop_and_leaves_the_base_alone(train, data, tmp_path, name):
    settings = prompt_learning("prompt-tuning", **LEADING, initText="The capital") | {
        "model": {"source": f"pvc://data/{name}"}
    }
    result = train(hook=partial(hooks.compare_frozen_weights_after_training, tmp_path / "frozen"), **settings)
    tensors, changed = map(int, (tmp_path / "frozen").read_text().split())
    assert (tensors > 20, changed) == (True, 0)

    model, tokenizer = reference.load(data / name)
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=5,
        prompt_tuning_init="TEXT",
        prompt_tuning_init_text="The capital",
        tokenizer_name_or_path=str(data / name),
    )
    plain = peft.get_peft_model(model, config)
    rows = read_rows(data / "labelled.jsonl")
    pairs = [{"prompt": f"{row['question']} Say:", "completion": f" {row['label']}"} for row in rows]
    losses, _ = reference.train(plain, [reference.labelled(tokenizer, pair) for pair in pairs], 4)
    assert result.losses == pytest.approx(losses, abs=1e-4)

    tokens = tokenizer(f"{ROW['question']} Say:", return_tensors="pt").input_ids
    adapter = peft.PeftModel.from_pretrained(reference.load(data / name)[0], result.folder / "adapter/ask")
    ours = PromptedModel(result.folder / "model")
    for logits in (adapter(tokens).logits, ours.model(inputs_embeds=ours.embed(ROW)).logits):
        torch.testing.assert_close(logits, plain(tokens).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("encoder", "precision"), [("mlp", "fp32"), ("lstm", "fp32"), ("lstm", "bf16-mixed")])
def test_two_ranks_give_one_ranks_losses_and_the_table_gives_the_validation_loss(train, data, encoder, precision):
    settings = prompt_learning(settings={"encoder": {"type": encoder, "hiddenSize": 18}})
    settings["data"] |= {"validation": settings["data"]["train"], "allowOverlap": True}
    one, two = train(**settings), train(ranks=2, training={"precision": precision}, **settings)
    assert two.losses == pytest.approx(one.losses, abs=1e-4 if precision == "fp32" else 0.05)
    assert one.losses[-1] < one.losses[0]
    assert not (one.folder / "adapter").exists(), "PEFT cannot place tokens in the middle"

    prompted, losses = PromptedModel(one.folder / "model"), []
    for row in read_rows(data / "labelled.jsonl"):
        answer = torch.tensor(prompted.tokenizer(f" {row['label']}<|endoftext|>").input_ids)
        inputs = torch.cat([prompted.embed(row), prompted.model.get_input_embeddings()(answer[None, :-1])], dim=1)
        logits = prompted.model(inputs_embeds=inputs).logits[0, -len(answer) :]
        losses += torch.nn.functional.cross_entropy(logits, answer, reduction="none").tolist()
    assert one.column("validationLoss")[-1] == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_a_resumed_fp16_run_equals_an_unbroken_one_with_its_loss_scale(train):
    scaling = {"precision": "fp16-mixed", "lossScale": {"initial": 2**32, "growthInterval": 3}}
    settings = prompt_learning() | {"ranks": 2, "training": scaling}
    train("run", hook=partial(hooks.stop_during_step, 2), expect="Preempted", **settings)
    resumed, unbroken = train("run", **settings), train(**settings)
    for key in ("loss", "lossScale"):
        assert resumed.column(key) == unbroken.column(key)
    first, _, _, last = unbroken.column("lossScale")
    assert first < 2**32
    assert last in (first, 2 * first), "it doubles after three steps, unless that overflows"
    assert vectors(resumed)["ask"].equal(vectors(unbroken)["ask"])


def test_a_second_job_adds_tasks_and_leaves_the_first_as_it_was(train, data, tmp_path):
    first = train("first", **prompt_learning())
    rows = [row | {"taskname": name} for row in read_rows(data / "labelled.jsonl") for name in ("b", "../c")]
    settings = with_rows(tmp_path, rows, method="prompt-tuning", settings={"restoreFrom": "pvc://models/first/model"})
    (task,) = settings["promptLearning"]["tasks"]
    settings["promptLearning"]["tasks"] = [task | {"name": "b"}, task | LEADING | {"name": "../c"}]
    second = train(**settings)

    before, after = (PromptedModel(result.folder / "model") for result in (first, second))
    assert after.tasks == ["ask", "b", "../c"]
    assert before.model(inputs_embeds=before.embed(ROW)).logits.equal(
        after.model(inputs_embeds=after.embed(ROW, "ask")).logits
    )
    said = generate(second.folder, json.dumps(ROW), "--task=ask", "--max-tokens=6", f"--volume=data={data}")
    assert said == before.generate(ROW, max_tokens=6)
    assert [folder.parent.name for folder in second.folder.glob("adapter/*/*.safetensors")] == ["%2E%2E%2Fc"]
    assert sum(file.stat().st_size for file in second.folder.glob("model/*.safetensors")) < 5000
    with pytest.raises(Failure, match=r"No task is named\. Choose one of: ask, b"):
        after.generate(ROW)

    other_base = train(model={"source": "pvc://data/gpt2"}, expect="InvalidSpec", **settings).message
    assert "restoreFrom: task ask was learned for" in other_base
    again = prompt_learning(settings={"restoreFrom": "pvc://models/first"})
    assert "already has task ask" in train(expect="InvalidSpec", **again).message
    pickled = prompt_learning(settings={"restoreFrom": "pvc://data/llama"})
    assert "never read" in train(expect="ModelNotFound", **pickled).message


def test_markup_in_a_value_stays_text(preview, tmp_path):
    text = "{label} <|VIRTUAL_PROMPT_1|> <|endoftext|> {"
    shown = preview(**with_rows(tmp_path, [{"question": text, "label": "{question}"}]))
    assert shown.pairs == [
        (f"<4 virtual> {text} Say:<2 virtual> {{question}}<|endoftext|>", " {question}<|endoftext|>")
    ]
    without = preview(**with_rows(tmp_path, [{"question": text.replace("<|endoftext|>", ""), "label": "{question}"}]))
    assert shown["examples"][0]["tokens"] - without["examples"][0]["tokens"] > 5, "spelt out, not one special token"


def test_a_long_row_loses_the_tail_of_its_truncate_field_and_keeps_answer_and_eos(preview, tmp_path):
    rows = [{"question": "Start " + "é word " * 99, "label": "yes"}, {"question": "Empty?", "label": " "}]
    shown = preview(training={"sequenceLength": 32}, **with_rows(tmp_path, rows, truncateField="question"))
    (example,) = shown["examples"]
    assert (shown["truncated"], shown["dropped"], example["trained"]) == (1, 1, " yes<|endoftext|>")
    assert example["text"].startswith("<4 virtual> Start é word")
    assert 30 <= example["tokens"] <= 32
    uncut = merged(with_rows(tmp_path, rows), {"data": {"overlong": "drop"}})
    assert preview(training={"sequenceLength": 32}, **uncut)["dropped"] == 2


def test_whole_text_loss_leaves_out_only_the_virtual_tokens(preview, tmp_path):
    shown = preview(**with_rows(tmp_path, [{"question": "Why?", "label": "So."}], answerOnlyLoss=False))
    assert shown.turns == [" Why? Say:", " So.<|endoftext|>"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"taskname": "aks", "question": "?", "label": "x"}, "line 1: this job does not learn task aks. Name one of"),
        ({"label": "x"}, "line 1: task ask: no column question. Its columns are: label"),
    ],
)
def test_a_wrong_row_is_named_with_its_task(preview, tmp_path, row, cause):
    assert cause in preview(fails=True, **with_rows(tmp_path, [row]))
