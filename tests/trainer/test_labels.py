"""Each label trains the class that it means."""

import json
import shutil
import unicodedata

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.jobs import write_rows

NAMES = ["entailment", "neutral", "contradiction"]
STORED = ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]


@pytest.fixture
def classifier(data, tmp_path):
    folder = shutil.copytree(data / "llama", tmp_path / "classifier")
    head = {"architectures": ["LlamaForSequenceClassification"], "id2label": dict(enumerate(STORED))}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | head))
    return {"source": str(folder)}


def labels_of(preview, source, fails=False, model=None, **data):
    if isinstance(source, list):
        rows = [{"text": f"Row {number}", "label": label} for number, label in enumerate(source)]
        source = write_rows(preview.folder / "rows.jsonl", rows)
    found = preview(fails, task="classify", model=model or {}, data={"train": [{"source": str(source)}]} | data)
    return found if fails else [example["label"] for example in found["examples"]]


@pytest.mark.parametrize("saved", ["parquet", "folder"])
def test_a_files_own_names_count_and_minus_one_is_no_label(preview, tmp_path, classifier, saved):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=NAMES)})
    table = datasets.Dataset.from_dict({"text": list("abcd"), "label": [-1, 2, 0, 1]}, features)
    place = tmp_path / ("rows.parquet" if saved == "parquet" else "rows")
    table.to_parquet(place) if saved == "parquet" else table.save_to_disk(place)
    assert labels_of(preview, place) == ["contradiction", "entailment", "neutral"]
    assert labels_of(preview, place, model=classifier) == ["CONTRADICTION", "ENTAILMENT", "NEUTRAL"]


def test_a_head_is_kept_whatever_the_case_and_numbers_for_its_names_must_be_explained(preview, classifier):
    assert labels_of(preview, NAMES, model=classifier) == STORED[::-1]
    assert f"data.labels: {json.dumps(STORED)}" in labels_of(preview, [0, 1, 2], True, classifier)
    assert labels_of(preview, [0, 1, 2], model=classifier, labels=NAMES) == STORED[::-1]


@pytest.mark.parametrize("missing", ["#N/A", "NULL", "NaN", "nan", "<NA>", "\\N", " ", None])
def test_a_missing_label_is_no_class(preview, missing):
    assert labels_of(preview, [missing, "a", "b"]) == ["a", "b"]


def test_nor_is_nan_in_parquet(preview, tmp_path):
    table = pyarrow.table({"text": list("abc"), "label": [float("nan"), 0.0, 1.0]})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert labels_of(preview, tmp_path / "rows.parquet") == ["0", "1"]


def test_one_that_may_be_either_is_settled_by_the_list_of_labels(preview):
    assert 'data.labels: ["AS", "EU"]' in labels_of(preview, ["NA", "EU", "AS"], fails=True)
    assert labels_of(preview, ["NA", "EU", "AS"], labels=["AS", "EU"]) == ["EU", "AS"]
    assert labels_of(preview, ["NA", "EU", "AS"], labels=["AS", "EU", "NA"]) == ["NA", "EU", "AS"]


@pytest.mark.parametrize(("mark", "others"), [(-1, [0, 2, 10]), (-100, [0, 1]), (-1, ["no", "yes"])])
def test_a_mark_for_no_label_that_has_lost_its_declaration_is_asked_about(preview, mark, others):
    names = list(map(str, others))
    assert f"data.labels: {json.dumps(names)}" in labels_of(preview, [mark, *others], fails=True)
    assert labels_of(preview, [mark, *others], labels=names) == names
    assert labels_of(preview, [mark, *others], labels=[*names, str(mark)])[0] == str(mark)


@pytest.mark.parametrize("scale", [[-1, 1], [-1, 0, 1], [-1, -2, 2]])
def test_minus_one_on_a_scale_is_a_class(preview, scale):
    assert labels_of(preview, scale) == list(map(str, scale))


@pytest.mark.parametrize(
    ("label", "twin"),
    [("caf\xe9", unicodedata.normalize("NFD", "caf\xe9")), ("a b", "a\xa0b"), ("it's", "it\u2019s"), ("1", "1,0")],
)
def test_labels_that_look_alike_are_one(preview, label, twin):
    assert labels_of(preview, [label, twin, "other"]) == [label, label, "other"]


def test_scores_are_no_classes_unless_the_spec_lists_them(preview):
    assert "data.problemType: regression" in labels_of(preview, [0.5, 1, 1.5], fails=True)
    assert labels_of(preview, [0.5, 1, 1.5], labels=["0.5", "1", "1.5"]) == ["0.5", "1", "1.5"]


def test_a_second_text_is_not_left_out(preview, tmp_path):
    rows = [{"text": "It rains.", "hypothesis": "It is wet.", "label": label, "idx": 0} for label in "ab"]
    assert "textPair: hypothesis" in labels_of(preview, write_rows(tmp_path / "a.jsonl", rows), fails=True)
