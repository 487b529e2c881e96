"""KTO gives TRL's loss and gradients, however a step is split."""

import datasets
import pytest
import transformers
import trl

from tests.support.chats import PLAIN_TEMPLATE
from tests.support.gradients import LAYOUTS, assert_same_step, first_step
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.training import KTO

pytestmark = pytest.mark.slow
load = transformers.AutoModelForCausalLM.from_pretrained


def trls_step(model, against, rows, folder, **settings):
    options = {
        "per_device_train_batch_size": len(rows),
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
    }
    trainer = trl.KTOTrainer(
        load(model),
        load(against),
        trl.KTOConfig(str(folder), report_to=[], **options, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    )
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    assert trainer._metrics["train"]["kl"][-1] > 0.1
    return loss, trainer.model, [{key: row[key] for key in rows[0]} for row in trainer.train_dataset]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_equals_trls_with_a_baseline_and_uneven_classes(train, data, tmp_path, layout):
    # A model that has learned the answers gives a mismatched one more than its reference does.
    rows = read_rows(data / "rated.jsonl")
    tuned = train(data={"train": [{"source": "pvc://data/rated.jsonl", "ignoreColumns": ["label"]}]}).folder / "model"
    settings = merged(
        KTO, {"model": {"source": str(tuned)}, "preference": {"reference": {"source": "pvc://data/llama"}}}
    )
    loss, model, shuffled = trls_step(tuned, data / "llama", rows, tmp_path, desirable_weight=2.0)
    settings["data"] = {"train": [{"source": write_rows(tmp_path / "rows.jsonl", shuffled)}]}
    assert_same_step(first_step(train, tmp_path, **merged(settings, LAYOUTS[layout])), loss, model)


def test_it_raises_the_margin_and_a_scoring_job_finds_the_same(train):
    held_out = {"validation": KTO["data"]["train"], "allowOverlap": True}
    result = train(**merged(KTO, {"data": held_out, "lora": {}, "preference": {"undesirableWeight": 1}}))
    assert result.losses[0] == pytest.approx(0.5)
    scores = result.report.evaluation
    assert (abs(scores.before["rewardMargin"]) < 1e-6, scores.after["rewardMargin"] > 0.01) == (True, True)
    scored = {
        "lora": {"from": str(result.folder / "adapter")},
        "data": {"train": None, "validation": held_out["validation"]},
    }
    assert train(base={}, task="evaluate", **scored).report.evaluation.after == pytest.approx(scores.after, rel=1e-3)


def rated(preview, labels, fails=False):
    rows = [
        {"prompt": "Is it?", "completion": f" Answer {number}", "label": each} for number, each in enumerate(labels)
    ]
    return preview(fails, **KTO | {"data": {"train": [{"source": write_rows(preview.folder / "rows.jsonl", rows)}]}})


def test_labels_as_people_save_them(preview):
    found = rated(preview, [True, 1, 1.0, "1.0", "Yes ", "TRUE", False, 0, 0.0, "no", -1, None, "", "NaN"])
    assert (found["classes"], found["dropped"]) == ({"true": 6, "false": 5}, 3)
    for other in (0.7, 2, "maybe"):
        assert f"line 2: label {other} says neither good nor bad" in rated(preview, [True, other], fails=True)
    assert "kto takes single answers" in preview(
        True, **KTO | {"data": {"train": [{"source": "pvc://data/pairs.jsonl"}]}}
    )


def test_a_rating_is_of_a_chats_last_answer(preview, data):
    rows = [row | {"label": False} for row in read_rows(data / "chats.jsonl")[:2]]
    sources = {"train": [{"source": write_rows(preview.folder / "rows.jsonl", rows)}]}
    (turn,) = preview(**KTO | {"data": sources | {"chatTemplate": PLAIN_TEMPLATE}}).turns
    assert turn.startswith(rows[0]["messages"][-1]["content"])
