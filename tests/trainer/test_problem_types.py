"""A classifier's labels may be lists or numbers. They are told from classes without guessing."""

import json

import datasets
import pytest
import torch
import transformers

from tests.support.gradients import LAYOUTS, assert_same_step, first_step
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.previews import generate
from tests.trainer.test_labels import labels_of

load = transformers.AutoModelForSequenceClassification.from_pretrained
LISTS = [["a", "b"], ["b"], []]


@pytest.mark.parametrize(
    ("labels", "settings", "expected"),
    [
        (LISTS, {}, LISTS),
        (['["a", "b"]', '["b"]', "[]"], {}, LISTS),
        (["['a', 'b']", "['b']", "[]"], {}, LISTS),
        (["['b' 'a']", "b", "[]"], {}, LISTS),
        (["a; b", "b", "[]"], {"problemType": "multiLabel"}, LISTS),
        ([[0, 1], [1], []], {"labels": ["a", "b"]}, LISTS),
        ([[1, 1], [0, 1], [0, 0]], {"labels": ["a", "b"]}, LISTS),
        (["[1. 1.]", "[0. 1.]", "[False, False]"], {"labels": ["a", "b"]}, LISTS),
        ([["a"], ["b"]], {"problemType": "singleLabel"}, ["a", "b"]),
        (["Arts, crafts", "Arts", "Law"], {}, ["Arts, crafts", "Arts", "Law"]),
        ([0.25, "1.5", "-2,75", 3], {}, [0.25, 1.5, -2.75]),
        ([1, 2, 3], {"problemType": "regression"}, [1, 2, 3]),
        ([0.5, 1, 0.5], {"problemType": "singleLabel"}, ["0.5", "1", "0.5"]),
    ],
)
def test_labels_as_people_save_them(preview, labels, settings, expected):
    assert labels_of(preview, labels, **settings) == expected


@pytest.mark.parametrize(
    ("labels", "settings", "words"),
    [
        (
            [1, 0.5] * 3,
            {},
            "line 2: label 0.5 is no whole number, but there are only 2 different ones. Set data.problemType",
        ),
        ([number**2 for number in range(30)], {}, "may be amounts or classes. Set data.problemType"),
        (["a", "b", "a, b"], {}, "line 3: label a, b may be one class, or a list of several. Set data.problemType"),
        ([1, 2, "1,2", "2,1"], {}, "line 3: label 1,2 may be one class, or a list"),
        ([["a"], ["b"]], {}, "each has just one. Set data.problemType"),
        ([True, "no", "yes"], {}, "line 3: label yes may mean the same as true"),
        ([1.5, "high"], {"problemType": "regression"}, "line 2: label high is no number"),
        ([1.5, "1,500"], {"problemType": "regression"}, "line 2: label 1,500 is no number"),
        (LISTS, {"problemType": "singleLabel"}, "line 1: it has 2 labels"),
        ([[1, 0], [0, 1]], {"labels": list("abc")}, "a 0 or a 1 for each of the 3 classes"),
    ],
)
def test_what_could_be_either_is_refused_with_its_row(preview, labels, settings, words):
    assert words in labels_of(preview, labels, fails=True, **settings)


def test_a_files_own_names_for_lists_and_more_numbers_than_there_may_be_classes(preview, tmp_path):
    features = datasets.Features(
        {"text": datasets.Value("string"), "labels": datasets.List(datasets.ClassLabel(names=["a", "b", "c"]))}
    )
    datasets.Dataset.from_dict({"text": list("xyz"), "labels": [[0, 1], [1], []]}, features).to_parquet(
        tmp_path / "rows.parquet"
    )
    found = preview(task="classify", data={"train": [{"source": str(tmp_path / "rows.parquet")}]})
    assert ([each["label"] for each in found["examples"]], found["classes"]) == (LISTS, {"a": 1, "b": 2, "c": 0})
    assert labels_of(preview, [number / 8 for number in range(10_050)]) == [0, 0.125, 0.25]


KINDS = {
    "multiLabel": (
        [["a", "b"], ["b"], [], ["c"], ["a", "c"], ["a"]],
        [[1, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 1], [1, 0, 0]],
    ),
    "regression": ([0.5, -1.25, 2, 0.75, 1.5, 0],) * 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_as_transformers_does_and_says_what_it_got_wrong(train, data, tmp_path, kind):
    texts, (labels, values) = [row["question"] for row in read_rows(data / "six.jsonl")], KINDS[kind]
    rows = [
        {
            "source": write_rows(
                tmp_path / "rows.jsonl",
                [{"text": text, "label": each} for text, each in zip(texts, labels, strict=True)],
            )
        }
    ]
    settings = {
        "task": "classify",
        "model": {"source": "pvc://data/bert"},
        "data": {"train": rows, "validation": rows, "allowOverlap": True},
    }
    result = train(**settings)
    model, tokenizer = (
        load(result.folder / "model"),
        transformers.AutoTokenizer.from_pretrained(result.folder / "model"),
    )
    said = model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=(values := torch.tensor(values).float()))
    scores = json.loads((result.folder / "evaluation.json").read_text())
    assert scores["after"]["loss"] == pytest.approx(said.loss.item(), abs=1e-5)
    answer, *chances = generate(result.folder, texts[0]).split("\n")
    if kind == "regression":
        assert scores["before"]["loss"] == pytest.approx(values.var(correction=0).item())
        assert scores["after"]["pearson"] == pytest.approx(
            torch.corrcoef(torch.stack([said.logits[:, 0], values]))[0, 1].item(), abs=1e-3
        )
        assert scores["mistakes"][0]["row"].endswith(f"line {(said.logits[:, 0] - values).abs().argmax() + 1}")
        assert float(answer) == pytest.approx(said.logits[0].item(), abs=1e-4)
    else:
        assert [each["recall"] for each in scores["classes"]] == pytest.approx(
            (((said.logits > 0) * values).sum(0) / values.sum(0)).tolist()
        )
        assert [float(each.split()[1]) for each in sorted(chances)] == pytest.approx(
            said.logits[0].sigmoid().tolist(), abs=1e-4
        )
    assert "The rows that it got most wrong" in (result.folder / "report.html").read_text()
    again = merged(
        settings | {"model": {"source": str(result.folder / "model")}}, LAYOUTS["two ranks, small micro-batches"]
    )
    assert_same_step(first_step(train, tmp_path, **again), said.loss, model)
