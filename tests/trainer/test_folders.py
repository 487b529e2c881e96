"""Every file and column is read or named, seen through `trainmaster preview`."""

import bz2
import json
import lzma
import re
import zipfile

import datasets
import pyarrow
import pytest

from tests.support.chats import calling, result, said, user
from tests.support.jobs import write_rows
from tests.trainer.test_chat import WITH_TOOLS
from tests.trainer.test_reading import EXPECTED, LINES

EOS = "<|endoftext|>"


@pytest.fixture
def folder(preview, tmp_path):
    """Each file holds one row, whose answer is its name."""

    def show(*names, fails=False, **source):
        for name in names:
            (tmp_path / "set" / name).parent.mkdir(exist_ok=True, parents=True)
            write_rows(tmp_path / "set" / name, [{"prompt": "In ", "completion": name}])
        return preview(fails, data={"train": [{"source": str(tmp_path / "set")} | source]})

    return show


def test_no_file_is_passed_over_for_its_name_and_links_are_followed(folder, tmp_path):
    (tmp_path / "far").mkdir()
    write_rows(tmp_path / "far/a.jsonl", [{"prompt": "a", "completion": "b"}])
    folder("train.jsonl", "license_plates.jsonl", "readme_qa.jsonl", "licensed/a.jsonl", "_2024.jsonl", "state.json")
    for name, target in (("linked", tmp_path / "far"), ("loop", tmp_path / "set")):
        (tmp_path / "set" / name).symlink_to(target)
    shown = folder("README.md")
    assert (shown["kept"], len(shown["leftOut"]), shown["warnings"]) == (7, 1, [])


@pytest.mark.parametrize("pattern", ["{}.jsonl", "{}/a.jsonl", "data/{}-00000-of-00001.jsonl", "my_{}_rows.jsonl"])
def test_splits_are_told_as_datasets_tells_them(folder, tmp_path, pattern):
    shown = folder(*(pattern.format(split) for split in ("train", "test")))
    assert [trained for _, trained in shown.pairs] == [pattern.format("train") + EOS]
    assert list(shown["leftOut"].values()) == ["of the split test"]
    (theirs,) = datasets.load_dataset(str(tmp_path / "set"), split="test", cache_dir=tmp_path / "cache")
    assert ([trained for _, trained in folder(split="test").pairs], folder(split="test")["warnings"]) == (
        [theirs["completion"] + EOS],
        [],
    )
    assert "has the splits test, train" in folder(split="dev", fails=True)


def test_a_saved_data_set_is_read_by_split_without_its_caches(folder, tmp_path):
    splits = {
        name: datasets.Dataset.from_dict({"text": [f"A {name}"] * count}) for name, count in (("train", 4), ("held", 2))
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    datasets.load_from_disk(tmp_path / "set").map(lambda row: row | {"more": 1})
    assert [folder(split=split)["kept"] for split in (None, "held", "train[:3]", "train[50%:]", "train+held")] == [
        4,
        2,
        3,
        2,
        6,
    ]


@pytest.mark.parametrize("ending", ["zst", "lz4", "bz2", "xz", "zip"])
def test_compressed_files_are_read_and_cut_ones_named(preview, tmp_path, ending):
    file = tmp_path / f"a.jsonl.{ending}"
    if ending == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a.jsonl", LINES)
    else:
        codecs = {"bz2": bz2.open, "xz": lzma.open}
        with codecs.get(ending, lambda path, _: pyarrow.output_stream(str(path)))(file, "wb") as stream:
            stream.write(LINES.encode())
    assert preview.file(file.name, file.read_bytes()).pairs == EXPECTED
    assert "is not a whole" in preview.file(file.name, file.read_bytes()[:-9], fails=True)


def test_chats_give_the_same_from_jsonl_parquet_and_csv(preview, tmp_path):
    other = said("", tool_calls=[{"function": {"name": "g", "arguments": {"day": 3}}}])
    rows = [{"messages": [user("Q"), turn, result("Oslo", "-3"), said("A")]} for turn in (calling("Oslo"), other)]
    datasets.load_dataset(
        "json", data_files=write_rows(tmp_path / "a.jsonl", rows), split="train", cache_dir=tmp_path
    ).to_parquet(tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "b.parquet")
    datasets.Dataset.from_list([{"messages": json.dumps(row["messages"])} for row in rows]).to_csv(tmp_path / "a.csv")
    first, *others = (
        preview(
            data={"train": [{"source": str(tmp_path / name)}], "chatTemplate": WITH_TOOLS.replace("<|im_end|>", EOS)}
        ).pairs
        for name in ("a.jsonl", "a.parquet", "b.parquet", "a.csv")
    )
    assert (others, len(first)) == ([first] * 3, 2)


def test_cells_that_hold_json_and_cells_that_look_like_a_header(preview):
    assert preview.file("a.csv", 'context,question,answers\nC,Q,"{""text"": [""A""]}"').turns == [f" A{EOS}"]
    assert "not JSON" in preview.file("a.csv", "context,question,answers\nC,Q,{'text': array(['A'])}", fails=True)
    assert "columns (kind, body) fit no format" in preview.file(
        "a.csv", "kind,body\nNote,a\nText,b\nNote,c\n", fails=True
    )


def test_rows_that_are_already_tokenized(preview):
    row = {"input_ids": [40, 41, 42, 43, 0], "labels": [-100, -100, 42, 43, -100], "attention_mask": [1, 1, 1, 1, 0]}
    assert preview.file("a.jsonl", json.dumps(row)).pairs == [("HIJK", "JK")]
    assert "Do not shift" in preview.file("a.jsonl", json.dumps(row | {"labels": [41, 42, 43, 0, -100]}), fails=True)


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"text": "A film", "label": 1}, "task: classify"),
        ({"prompt": "P", "completion": "A", "chosen": "B", "rejected": "C"}, "task: preference"),
    ],
)
def test_a_column_that_changes_a_rows_meaning_is_named(preview, row, advice):
    assert advice in preview.file("a.jsonl", json.dumps(row), fails=True)


def test_pairs_are_sent_to_their_task_and_alpacas_history_is_in_the_prompt(preview):
    assert "task: preference" in preview.file("a.jsonl", '{"prompt": "P", "chosen": "A", "rejected": "B"}', fails=True)
    row = {"system": "In French.", "history": [["I live in Oslo.", "Noted."]], "instruction": "Where?", "output": "A"}
    ((text, trained),) = preview.file("a.jsonl", json.dumps(row)).pairs
    assert (bool(re.match(r"In French.*Oslo.*Noted.*Where", text, re.DOTALL)), trained) == (True, f"A{EOS}")


def test_preview_sums_the_data_up(preview, tmp_path):
    rows = [
        {"id": 1, "prompt": "a", "completion": text, "label": label}
        for text, label in (("b", True), ("c", False), ("", True))
    ]
    sources = [{"source": write_rows(tmp_path / "a.jsonl", rows)}]
    shown = preview(data={"train": sources})
    assert shown["dropReasons"] == {"the label is false": 1, "there is no answer to train on": 1}
    assert (shown["unusedColumns"], shown["lengths"]["median"], shown["trainedShare"]) == (["id"], 3, 0.6667)
