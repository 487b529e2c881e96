"""`trainmaster generate`: conversations, samples and files, beside plain transformers."""

import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

from tests.support.jobs import read_rows, write_rows
from tests.support.previews import generate
from tests.support.training import CHAT_TEMPLATE, CLASSIFY, on_file
from trainmaster.cli.main import app

pytestmark = pytest.mark.slow
CHATS = {
    "model": {"source": "pvc://data/granite"},
    "optimizer": {"learningRate": 1e-6},
    "data": on_file("chats.jsonl") | {"chatTemplate": CHAT_TEMPLATE},
}
FEW = "--max-tokens=6"


def invoke(*arguments, typed=None):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], input=typed, catch_exceptions=False)


def answers(*arguments):
    return [json.loads(line) for line in generate(*arguments).split("\n")]


def plain_answer(folder, messages, **sampling):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    torch.manual_seed(7)
    written = model.generate(**inputs, max_new_tokens=6, **sampling)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True).strip()


def turn(role, content):
    return {"role": role, "content": content}


def test_a_conversation_remembers_its_turns_until_it_is_reset(train, monkeypatch):
    monkeypatch.setattr("trainmaster.cli.generate.printable", json.dumps)
    folder, system = train(**CHATS).folder, turn("system", "Be brief.")
    said = invoke(folder, FEW, "--system=Be brief.", typed="Peru?\n\nAnd Chile?\n/reset\nAnd Chile?\n").stdout
    first = plain_answer(folder, history := [system, turn("user", "Peru?")])
    second = plain_answer(folder, [*history, turn("assistant", first), turn("user", "And Chile?")])
    alone = plain_answer(folder, [system, turn("user", "And Chile?")])
    assert list(map(json.loads, said.splitlines())) == [first, second, alone]
    assert second != alone


def test_samples_follow_the_flags_and_the_seed(train, monkeypatch):
    monkeypatch.setattr("trainmaster.cli.generate.printable", str)
    folder, flags = train(**CHATS).folder, ("Peru?", FEW, "--temperature=1.3", "--top-p=0.9")
    sampled = plain_answer(folder, [turn("user", "Peru?")], do_sample=True, temperature=1.3, top_p=0.9, top_k=0)
    assert generate(folder, *flags, "--seed=7") == sampled
    assert len({generate(folder, *flags) for _ in range(3)}) == 3
    assert "Add --temperature" in invoke(folder, "Peru?", "--top-p=0.5").stderr


@pytest.mark.parametrize("lora", [None, {}])
def test_a_file_of_held_out_chats_gets_the_answers_that_each_gets_alone(train, data, tmp_path, lora):
    folder = train(**CHATS, lora=lora).folder
    rows = [
        {"id": n, "messages": row["messages"][n % 2 * 2 :]} for n, row in enumerate(read_rows(data / "chats.jsonl"))
    ]
    options = (FEW, f"--volume=data={data}")
    found = answers(folder, "--file", write_rows(tmp_path / "rows.jsonl", rows[:18]), *options)
    assert [each["row"] for each in found] == rows[:18]
    for number in (0, 1, 17):
        unanswered = write_rows(tmp_path / "one.jsonl", [{"messages": rows[number]["messages"][:-1]}])
        assert answers(folder, "--file", unanswered, *options)[0]["answer"] == found[number]["answer"]


def test_lines_and_tables_are_framed_as_the_training_rows_were(train, data, tmp_path):
    rows = [{"Frage": row["question"], "completion": " yes"} for row in read_rows(data / "six.jsonl")]
    source = {"source": write_rows(tmp_path / "train.jsonl", rows), "columns": {"prompt": "Frage"}}
    folder = train(data={"train": [source]}).folder
    (tmp_path / "lines.txt").write_bytes(b"\xef\xbb\xbfPeru?\r\n\r\nAnd Chile?\r\n")
    (tmp_path / "table.csv").write_text("id,Frage\n1,Peru?\n2,And Chile?\n")
    lines, table = (answers(folder, "--file", tmp_path / name, FEW) for name in ("lines.txt", "table.csv"))
    assert [(each["answer"], each["cut"]) for each in lines] == [(each["answer"], True) for each in table]
    assert len(lines) == 2
    (tmp_path / "other.csv").write_text("id,name\n1,Peru\n")
    assert (
        "other.csv, line 2: none of its columns (id, name)" in invoke(folder, "--file", tmp_path / "other.csv").stderr
    )


def test_a_classifier_labels_a_file(train, data):
    folder, rows = train(**CLASSIFY).folder, read_rows(data / "topics.jsonl")
    found = answers(folder, "--file", data / "topics.jsonl")
    assert [each["answer"] for each in found[:2]] == [generate(folder, json.dumps(row)) for row in rows[:2]]
    assert "are not sampled" in invoke(folder, "Peru", "--temperature=1").stderr
