import json
import re
import shutil
from functools import partial

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F

from tests.support import hooks, reference
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.previews import generate
from tests.support.training import PREFERENCE
from tests.trainer.test_chat import PLAIN
from tests.trainer.test_resume import assert_same_run

pytestmark = pytest.mark.slow


def trl_logs(model, tokenizer, rows, folder, loss):
    import trl

    config = trl.DPOConfig(
        folder,
        loss_type=loss,
        per_device_train_batch_size=len(rows),
        max_steps=10,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        weight_decay=0.1,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.DPOTrainer(
        model, args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    return trainer.state.log_history[:10]


@pytest.mark.parametrize(("loss", "lora"), [("dpo", None), ("ipo", None), ("dpo", {"rank": 4})])
def test_two_ranks_follow_trl(train, data, tmp_path, loss, lora):
    settings = PREFERENCE | {"preference": {"loss": loss}, "lora": lora}
    result = train(ranks=2, training={"maxSteps": 10}, optimizer={"learningRate": 1e-4}, **settings)
    model, tokenizer = reference.load(data / "llama")
    if lora:
        start = train(hook=partial(hooks.instead_of_training, hooks.nothing), **settings).folder
        model = peft.PeftModel.from_pretrained(model, start / "adapter", is_trainable=True)
    logs = trl_logs(model, tokenizer, read_rows(data / "pairs.jsonl"), tmp_path, {"dpo": "sigmoid"}.get(loss, loss))
    assert result.losses == pytest.approx([line["loss"] for line in logs], abs=1e-4)
    assert result.losses[-1] < result.losses[0] - 0.005
    assert result.column("rewardMargin") == pytest.approx([line["rewards/margins"] for line in logs], abs=1e-4)
    assert result.column("rewardAccuracy")[1:] == pytest.approx([line["rewards/accuracies"] for line in logs[1:]])


def sides(model, tokenizer, row):
    """Each side's summed log-probability, and its number of tokens."""
    for side in ("chosen", "rejected"):
        tokens, labels = reference.labelled(tokenizer, {"prompt": row["prompt"], "completion": row[side]})
        count = (labels[0, 1:] != -100).sum()
        yield -model(input_ids=tokens, labels=labels).loss * count, count


def test_simpo_with_cross_entropy_follows_a_plain_loop(train, data):
    def loss_of(model, rows):
        pairs = [list(sides(model, tokenizer, row)) for row in rows]
        leads = torch.stack([2.5 * (good / n - bad / m) - 0.3 for (good, n), (bad, m) in pairs])
        return -F.logsigmoid(leads).mean() - 0.2 * sum(pair[0][0] for pair in pairs) / sum(pair[0][1] for pair in pairs)

    result = train(preference={"loss": "simpo", "beta": 2.5, "margin": 0.3, "sftWeight": 0.2}, **PREFERENCE)
    model, tokenizer = reference.load(data / "llama")
    assert result.losses == pytest.approx(
        reference.train(model, read_rows(data / "pairs.jsonl"), 4, loss_of=loss_of)[0], abs=1e-4
    )
    terms = zip(result.column("preferenceLoss"), result.column("sftLoss"), strict=True)
    assert result.losses == pytest.approx([preference + 0.2 * sft for preference, sft in terms])


def test_a_stated_reference_is_the_one_that_rewards_are_measured_against(train, data):
    result = train(preference={"reference": {"source": "pvc://data/gemma2"}}, **PREFERENCE)
    (model, tokenizer), (other, _) = reference.load(data / "llama"), reference.load(data / "gemma2")
    scores = [
        [[score.item() for score, _ in sides(each, tokenizer, row)] for row in read_rows(data / "pairs.jsonl")]
        for each in (model, other)
    ]
    ratios = torch.tensor(scores[0]) - torch.tensor(scores[1])
    assert result.losses[0] == pytest.approx(-F.logsigmoid(0.1 * (ratios[:, 0] - ratios[:, 1])).mean().item(), abs=1e-4)


def test_reference_scores_are_kept_and_a_longer_run_computes_those_that_it_lacks(train, data):
    settings = merged(PREFERENCE, {"training": {"globalBatchSize": 1}})
    no_model = partial(hooks.raise_at, "run.objective_setup:ObjectiveSetup.reference_model", None, KeyError())
    train("run", hook=partial(hooks.stop_during_step, 1), expect="Preempted", **settings)
    assert_same_run(train("run", hook=no_model, **settings), train(**settings))
    settings["training"]["maxSteps"] = 8
    assert train("run", **settings).losses == pytest.approx(train(**settings).losses, abs=1e-5)
    shutil.rmtree(train.outputs / "run/cache")
    assert train("run", **merged(settings, {"training": {"maxSteps": 9}})).column("step")[-1] == 9
    assert generate(train.outputs / "run", "Why?", "--max-tokens=3")


USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "Yes"), ("assistant", "No")]
)
HUMAN = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Q\n\nAssistant:"
CHAT = "user: Q\nassistant:"
LAYOUTS = {
    "text": ({"prompt": "Q:", "chosen": " Yes", "rejected": " No"}, "Q:"),
    "implicit text": ({"chosen": "Say so: Yes", "rejected": "Say so: No"}, "Say so:"),
    "hh-rlhf": ({"chosen": f"{HUMAN} Yes", "rejected": f"{HUMAN} No"}, HUMAN),
    "chat": ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, CHAT),
    "implicit chat": (
        {"chosen": [USER, GOOD, USER, GOOD], "rejected": [USER, GOOD, USER, BAD]},
        f"{CHAT} Yes<|endoftext|>\n{CHAT}",
    ),
    "prompt repeated": ({"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD]}, CHAT),
    "text repeated": ({"prompt": HUMAN, "chosen": f"{HUMAN} Yes", "rejected": f"{HUMAN} No"}, HUMAN),
    "system before whole chats": (
        {"prompt": [{"role": "system", "content": "S"}], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        f"system: S\n{CHAT}",
    ),
    "system alone": (
        {"prompt": [{"role": "system", "content": "S"}], "chosen": [GOOD], "rejected": [BAD]},
        "system: S\nassistant:",
    ),
    "empty system": ({"system": "", "prompt": "Q", "chosen": "Yes", "rejected": "No"}, CHAT),
    "rendered": ({"prompt": "Q:", "chosen": " Yes<|endoftext|>\n", "rejected": " No<|endoftext|>"}, "Q:"),
    "json cells": ({"prompt": json.dumps([USER]), "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])}, CHAT),
    "system": ({"system": "S", "prompt": "Q", "chosen": "Yes", "rejected": "No"}, f"system: S\n{CHAT}"),
    "openai": ({"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, CHAT),
    "sharegpt": (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        CHAT,
    ),
}


@pytest.fixture
def show(preview, tmp_path):
    def show(*rows, fails=False, **data):
        sources = {"train": [{"source": write_rows(tmp_path / "a.jsonl", rows)}], "chatTemplate": PLAIN}
        return preview(fails, task="preference", data=sources | data, training={"sequenceLength": 64})

    return show


@pytest.mark.parametrize(("row", "prompt"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_one_prompt_and_two_answers(show, row, prompt):
    shown = show(row)
    assert shown.pairs == [(f"{prompt} {answer}<|endoftext|>", f" {answer}<|endoftext|>") for answer in ("Yes", "No")]
    assert [example["side"] for example in shown["examples"]] == ["chosen", "rejected"]


def test_bad_pairs_are_counted_and_a_cut_leaves_the_prompt_whole(show):
    good, long = LAYOUTS["text"][0], " the" * 99
    dropped = [good | {"rejected": None}, good | {"rejected": " Yes"}, good | {"prompt": long}]
    dropped += [good | {"chosen": f"{long} a", "rejected": f"{long} b"}]
    dropped += [{"prompt": "", "chosen": "It is good", "rejected": "It is bad"}, good | {"weight": 0}]
    shown = show(good | {"chosen": long}, *dropped, overlong="truncate")
    assert (shown["kept"], shown["truncated"], shown["dropped"]) == (1, 1, 6)
    assert [text.removesuffix(trained) for text, trained in shown.pairs] == ["Q:", "Q:"]
    assert show(good | {"chosen": long}, overlong="drop")["dropped"] == 1


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"prompt": "Q", "chosen": "Yes"}, "line 1: no column rejected"),
        ({"question": "Q", "chosen": "Yes", "rejected": "No"}, "columns: {prompt: question}"),
        ({"chosen": [USER, GOOD], "rejected": [USER | {"content": "R"}, BAD]}, "must share a prompt"),
        ({"system": "S", "question": "Q", "chosen": "Yes", "rejected": "No"}, "columns: {prompt: question}"),
        ({"id": "7", "asked": "Is it so?", "chosen": "good", "rejected": "bad"}, "columns: {prompt: asked}"),
        ({"prompt": "Another", "chosen": [USER, GOOD], "rejected": [USER, BAD]}, "ignoreColumns: [prompt]"),
        ({"prompt": "Q", "chosen": str([USER, GOOD]), "rejected": str([USER, BAD])}, "to_json"),
    ],
)
def test_what_is_no_pair_is_named(show, row, complaint):
    assert re.search(re.escape(complaint), show(row, fails=True))
