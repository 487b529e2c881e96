"""`trainmaster init`. A manifest that it accepts has been through all of preview's checks."""

import csv
import json

import pytest
from typer.testing import CliRunner

from tests.support.jobs import read_rows, write_rows
from tests.support.paths import ROOT
from trainmaster.api.documents import load_documents
from trainmaster.cli.main import app

pytestmark = pytest.mark.slow
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}"
)
TEMPLATE += "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
SHORT, LONG = ["exactMatch", "f1"], ["rougeL", "f1"]


def ask(n):
    return f"What is said of the country with the number {n}?"


def say(n):
    return f"It lies by the sea, its capital is small, and its number is {n}."


def chat(n, **answer):
    return [{"role": "user", "content": ask(n)}, {"role": "assistant", "content": say(n)} | answer]


@pytest.fixture
def init(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(source, *options, code=0):
        if callable(source):
            source = write_rows("rows.jsonl", map(source, range(40)))
        model = ["--model", str(data / "llama"), "--set", f"data.chatTemplate={json.dumps(TEMPLATE)}"]
        done = CliRunner().invoke(app, ["init", str(source), *model, *options], catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done if code else load_documents(done.stdout, "init")[0]["spec"]

    return invoke


CALL = {"content": "", "tool_calls": [{"function": {"name": "look", "arguments": {"at": 1}}}]}
CASES = {
    "chats": (lambda n: {"id": n, "messages": chat(n)}, "sft", {}, LONG),
    "chats by another name": (lambda n: {"dialog": chat(n)}, "sft", {"messages": "dialog"}, LONG),
    "calls": (lambda n: {"messages": chat(n, **CALL)}, "sft", {}, ["toolCall"]),
    "questions": (
        lambda n: {"Question": ask(n), "Answer": str(n), "category": "ab"[n % 2]},
        "sft",
        {"prompt": "Question", "completion": "Answer"},
        SHORT,
    ),
    "with a passage": (
        lambda n: {"passage": say(n), "question": ask(n), "answer": "ABCD"[n % 4]},
        "sft",
        {"prompt": "question", "completion": "answer", "context": "passage"},
        ["choice"],
    ),
    "dolly": (
        lambda n: {"instruction": ask(n), "context": "", "response": f"Count them.\n#### {n}"},
        "sft",
        {"output": "response"},
        ["math"],
    ),
    "json": (lambda n: {"prompt": ask(n), "completion": json.dumps({"n": n})}, "sft", {}, [*SHORT, "validJson"]),
    "summaries": (
        lambda n: {"text": say(n) * 2, "summary": f"Country {n}."},
        "sft",
        {"prompt": "text", "completion": "summary"},
        SHORT,
    ),
    "two languages": (lambda n: {"de": ask(n), "en": say(n)}, "sft", {"prompt": "de", "completion": "en"}, LONG),
    "translation": (
        lambda n: {"target": say(n), "source": ask(n)},
        "sft",
        {"prompt": "source", "completion": "target"},
        LONG,
    ),
    "pairs": (
        lambda n: {"question": ask(n), "chosen": say(n), "rejected": "No."},
        "preference",
        {"prompt": "question"},
        None,
    ),
    "ratings": (lambda n: {"prompt": ask(n), "completion": say(n), "label": n % 3 == 0}, "preference", {}, None),
    "labels": (lambda n: {"text": say(n), "label": n % 2}, "classify", {}, None),
    "sorted labels": (
        lambda n: {"review": say(n), "sentiment": "good" if n < 20 else "bad"},
        "classify",
        {"text": "review", "label": "sentiment"},
        None,
    ),
    "unknown names": (
        lambda n: {"Meldung": say(n), "Abteilung": "abc"[n % 3]},
        "classify",
        {"text": "Meldung", "label": "Abteilung"},
        None,
    ),
    "entailment": (
        lambda n: {"premise": say(n), "hypothesis": ask(n), "label": n % 3},
        "classify",
        {"text": "premise", "textPair": "hypothesis"},
        None,
    ),
    "retrieval": (
        lambda n: {"query": ask(n), "passage": say(n)},
        "embed",
        {"anchor": "query", "positive": "passage"},
        None,
    ),
    "documents": (lambda n: {"title": f"On {n}", "content": say(n) * 5}, "pretrain", {"text": "content"}, None),
    "text with its origin": (lambda n: {"text": say(n) * 5, "source": "ab"[n % 2]}, "pretrain", {}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_it_tells_the_task_the_columns_and_the_scores(init, case):
    row, task, columns, metrics = CASES[case]
    spec = init(row)
    assert (spec["task"], spec["data"]["train"][0].get("columns", {})) == (task, columns)
    assert spec.get("evaluation", {}).get("generate", {}).get("metrics") == metrics
    assert (spec["data"]["validationFraction"], "preference" in spec) == (0.1, case == "ratings")


def test_a_table_as_a_spreadsheet_saves_it(init, tmp_path):
    with (file := tmp_path / "Meine Fragen (2).csv").open("w", encoding="utf-8-sig", newline="") as table:
        csv.writer(table, delimiter=";").writerows([("no", "Question "), *((say(n), ask(n)) for n in range(30))])
    assert init(file)["data"]["train"] == [{"source": str(file), "columns": {"prompt": "Question", "completion": "no"}}]
    file.write_bytes("".join(f"{ask(n)}\u00e4,Nr. {n}\n" for n in range(30)).encode("cp1252"))
    assert "Save it as UTF-8" in init(file, code=1).stderr
    options = ["--set=data.train[0].encoding=cp1252", "--set=data.train[0].header=[question, answer]"]
    assert init(file, *options)["output"] == {"location": "runs/meine-fragen-2"}


def test_a_folder_keeps_its_own_validation_split_and_a_claim_gets_the_output(init, tmp_path):
    (folder := tmp_path / "support").mkdir()
    rows = read_rows(ROOT / "examples/tutorial/chats.jsonl")
    write_rows(folder / "train.jsonl", rows[10:]), write_rows(folder / "validation.jsonl", rows[:10])
    spec = init("pvc://team/support", f"--volume=team={tmp_path}")
    assert (spec["data"]["validation"], spec["output"]) == (
        spec["data"]["train"],
        {"location": "pvc://team/runs/support"},
    )


def test_a_text_file_gets_examples_short_enough_to_hold_some_out(init, data):
    spec = init(data / "text.txt")
    assert (spec["task"], spec["training"]["sequenceLength"]) == ("pretrain", 16)


def test_what_cannot_be_told_is_asked_for(init):
    def row(n):
        return {"a": ask(n), "b": say(n), "c": say(n + 1) * 2}

    assert "--column prompt=a --column completion=b" in init(row, code=1).stderr
    drafted = init(row, "--column=prompt=a", "--column=completion=b", code=1)
    assert "# It cannot run as it is: rows.jsonl, line 1: c would be left out" in drafted.stdout
    assert load_documents(drafted.stdout, "init")[0]["kind"] == "TrainingJob"
    assert init(row, "--column=prompt=a", "--column=completion=b", "--column=context=c")["task"] == "sft"
    assert init(CASES["pairs"][0], "--task=reward")["task"] == "reward"
    assert "cannot be told from the columns prompt" in init(lambda n: {"prompt": ask(n)}, code=1).stderr


def test_a_name_in_the_data_cannot_add_to_the_manifest(init):
    spec = init(lambda n: {"a\nimage: evil": ask(n), "b\u2028image: evil": say(n)})
    assert ("image" in spec, spec["data"]["train"][0]["columns"]["prompt"]) == (False, "a\nimage: evil")


def test_a_large_model_gets_an_adapter_and_gpus_that_hold_it(init, data, tmp_path):
    (model := tmp_path / "large").mkdir()
    for file in (data / "llama").glob("*.json"):
        (model / file.name).write_bytes(file.read_bytes())
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 60, "num_attention_heads": 64}
    config = json.loads((model / "config.json").read_text()) | sizes | {"head_dim": 128, "num_key_value_heads": 8}
    (model / "config.json").write_text(json.dumps(config))
    spec = init(CASES["chats"][0], "--model", str(model))
    assert (spec["lora"], spec["resources"]) == ({}, {"gpu": {"type": "h100-sxm", "perNode": 2}})
