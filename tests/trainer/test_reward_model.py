"""task: reward gives TRL's loss and gradients, and a model that transformers and GRPO score with."""

import json

import datasets
import pytest
import torch
import transformers
import trl

from tests.support.chats import PLAIN_TEMPLATE
from tests.support.gradients import LAYOUTS, assert_same_step, first_step
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.previews import generate
from tests.support.training import REWARD, grpo

pytestmark = pytest.mark.slow
load = transformers.AutoModelForSequenceClassification.from_pretrained


def as_chats(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": row[key].strip()}] for key, role in roles.items()} | {"margin": 0.25}


@pytest.mark.parametrize(("layout", "form"), list(zip(LAYOUTS, (as_chats, dict), strict=True)))
def test_it_equals_trls(train, data, tmp_path, layout, form):
    rows, tokenizer = (
        list(map(form, read_rows(data / "pairs.jsonl"))),
        transformers.AutoTokenizer.from_pretrained(data / "llama"),
    )
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)  # so that the score is read at the EOS token
    tokenizer.chat_template = PLAIN_TEMPLATE
    torch.manual_seed(0)
    for each in (model := load(data / "llama", num_labels=1, pad_token_id=1), tokenizer):
        each.save_pretrained(tmp_path / "start")
    options = trl.RewardConfig(str(tmp_path), report_to=[], bf16=False, use_cpu=True, gradient_checkpointing=False)
    trainer = trl.RewardTrainer(
        model, options, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    own = {
        "model": {"source": str(tmp_path / "start")},
        "data": {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}]},
    }
    found = first_step(train, tmp_path, **merged(REWARD | own, LAYOUTS[layout]))
    assert_same_step(found, loss, model)


@pytest.mark.parametrize(("name", "lora"), [("llama", {}), ("bert", None)])
def test_the_export_gives_our_scores_and_rewards_grpo(train, data, name, lora):
    held_out = {"validation": REWARD["data"]["train"], "allowOverlap": True}
    result = train(**merged(REWARD, {"model": {"source": f"pvc://data/{name}"}, "lora": lora, "data": held_out}))
    model, tokenizer = (
        load(result.folder / "model"),
        transformers.AutoTokenizer.from_pretrained(result.folder / "model"),
    )

    def score(row, side):
        text = row["prompt"] + row[side] + (tokenizer.eos_token or "")
        return model(**tokenizer(text, return_tensors="pt")).logits.item()

    rows, scores = read_rows(data / "pairs.jsonl"), json.loads((result.folder / "evaluation.json").read_text())
    leads = torch.tensor([score(row, "chosen") - score(row, "rejected") for row in rows])
    assert scores["before"] == pytest.approx({"loss": 0.693147, "rewardAccuracy": 0.5, "rewardMargin": 0})
    assert scores["after"]["rewardMargin"] == pytest.approx(leads.mean().item(), abs=1e-5)
    assert scores["after"]["rewardAccuracy"] == pytest.approx((leads > 0).float().mean().item())
    assert result.report.plan.share_prefixes == (name == "llama")
    asked = json.dumps({"prompt": rows[0]["prompt"], "completion": rows[0]["chosen"]})
    assert float(generate(result.folder, asked)) == pytest.approx(score(rows[0], "chosen"), abs=1e-4)
    if lora is not None:
        own = {"model": {"source": str(result.folder / "model")}}
        again = train(base={}, task="evaluate", data={"train": None, "validation": held_out["validation"]}, **own)
        assert again.report.evaluation.after == pytest.approx(scores["after"], rel=1e-3)
        assert train(**grpo(own), training={"maxSteps": 1}).column("rewardStd")[0] > 0
