"""What is taught is what the rows say, and what is handed over is what was taught."""

import json

import pytest
import transformers

from tests.support.jobs import write_rows
from tests.support.training import CLASSIFY
from tests.trainer.test_chat import PLAIN

EOS = "<|endoftext|>"
GOOD = {"prompt": "2+2?", "completion": " 4"}


def chat(**mark):
    return {"messages": [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "5", **mark}]}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("bad", [chat(weight=-1), chat() | {"weight": 0}, chat() | {"weight": "-1.0"}])
def test_an_answer_without_weight_is_not_trained_on(preview, bad):
    shown = preview.file("a.jsonl", lines(chat(weight=1) | {"weight": 1.0}, bad), data={"chatTemplate": PLAIN})
    assert (shown["kept"], shown["dropped"]) == (1, 1)


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        (chat(weight=0.01), "Make it 1 or 0"),
        (chat(weight=0, train="some"), "train must be 0, 1"),
        (GOOD | {"weight": 0.5}, "ignoreColumns: [weight]"),
        (GOOD | {"label": 0}, "ignoreColumns: [label]"),
        (GOOD | {"completion": str(chat()["messages"][1:])}, "to_json"),
        ({"messages": str(chat()["messages"])}, "to_json"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cure(preview, row, advice):
    assert advice in preview.file("a.jsonl", lines(row), fails=True)


def test_ignored_columns_are_not_read_and_must_exist(preview):
    row = lines(GOOD | {"Label": 0, "weight": 0.5})
    shown = preview.file("a.jsonl", row, ignoreColumns=["label", "weight"])
    assert (shown.pairs, shown["warnings"]) == ([(f"2+2? 4{EOS}", f" 4{EOS}")], [])
    assert "no row has a column lable" in preview.file("a.jsonl", lines(GOOD), fails=True, ignoreColumns=["lable"])


@pytest.mark.parametrize("ending", ["", EOS, f"{EOS}\n"])
@pytest.mark.parametrize("task", ["sft", "pretrain"])
def test_a_text_is_trained_through_one_stop_token(preview, tmp_path, task, ending):
    rows = {"train": [{"source": write_rows(tmp_path / "a.jsonl", [{"text": f"It is so.{ending}"}] * 9)}]}
    text = preview(task=task, data=rows, training={"sequenceLength": 32}).pairs[0][0]
    assert text.startswith(f"It is so.{EOS}")
    assert (EOS * 2 in text, "\n" in text) == (False, False)


@pytest.mark.slow
def test_an_answer_may_be_as_long_as_the_expected_one(train, tmp_path):
    sources = [{"source": write_rows(tmp_path / "a.jsonl", [{"prompt": "Say:", "completion": " the" * 150}])}]
    settings = {"data": {"train": sources, "validation": sources, "allowOverlap": True}, "evaluation": {"generate": {}}}
    result = train(training={"maxSteps": 2}, optimizer={"learningRate": 0.02}, **settings)
    (sample,) = json.loads((result.folder / "evaluation.json").read_text())["samples"]
    assert sample["after"].count("the") >= 150


@pytest.mark.slow
def test_a_causal_classifier_scores_a_batch_as_it_does_each_row(train):
    classify = transformers.pipeline("text-classification", str(train(**CLASSIFY).folder / "model"))
    texts = ["Short.", "A text that is much longer than that."]
    alone, together = ([each["score"] for each in classify(texts, batch_size=size)] for size in (1, 2))
    assert together == pytest.approx(alone, abs=1e-5)


@pytest.mark.slow
def test_what_a_kill_leaves_half_written_in_the_export_is_removed(train):
    model = train("run", training={"maxSteps": 1}).folder / "model"
    for name in ("trainmaster.json.0123abcd.partial", "README.md.0123abcd.partial", "mine.partial"):
        (model / name).write_text("half")
    train("run", training={"maxSteps": 2})
    assert [file.name for file in model.glob("*.partial")] == ["mine.partial"]
