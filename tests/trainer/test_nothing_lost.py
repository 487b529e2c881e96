"""No row, file or column that bears on the answers is left out without the spec saying so."""

import json
import re

import pytest

from tests.support.jobs import write_rows
from trainmaster.api.documents import load_documents

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
EOS = "<|endoftext|>"
ROW = {"prompt": "Who won?", "completion": " Ann."}
ASKED, SAID, WRONG = (
    {"role": role, "content": text}
    for role, text in (("user", "Who won?"), ("assistant", "Ann."), ("assistant", "Bob."))
)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def shown(preview, *rows, fails=False, template=TEMPLATE, task="sft", **source):
    sources = [{"source": write_rows(preview.folder / "rows.jsonl", rows)} | source]
    return preview(fails, task=task, data={"train": sources, "chatTemplate": template})


def setting(message, name):
    """The YAML that a refusal spells out."""
    return load_documents(re.search(rf"{name}: (\{{.*?\}}|\[.*\])", message)[1], name)[0]


SHAPES = {
    "alpaca": {
        "instruction": "Who won?",
        "input": "NEEDED",
        "output": "Ann.",
        "text": "Below is an instruction.\n\n### Instruction:\nWho won?\n\n### Input:\nNEEDED\n\n### Response:\nAnn.",
    },
    "dolly": {"instruction": "Who won?", "context": "NEEDED", "response": "Ann.", "category": "closed_qa"},
    "sharegpt": {
        "id": "identity_0",
        "source": "a set of chats",
        "conversations": [{"from": "human", "value": "NEEDED"}, {"from": "gpt", "value": "Ann.", "markdown": None}],
    },
    "openai": {"messages": [{"role": "system", "content": "NEEDED"}, ASKED, SAID], "parallel_tool_calls": False},
    "ultrachat": {"prompt": "NEEDED", "prompt_id": "f0e3", "messages": [ASKED | {"content": "NEEDED"}, SAID]},
    "open orca": {"id": "t0.1", "system_prompt": "NEEDED", "question": "Who won?", "response": "Ann."},
    "gsm8k": {"question": "NEEDED?", "answer": "So it is\n#### Ann."},
    "squad": {
        "id": "5733be",
        "title": "A_race",
        "context": "NEEDED",
        "question": "Who?",
        "answers": {"text": ["Ann."]},
    },
    "ultrafeedback": {
        "prompt": "NEEDED",
        "prompt_id": "086b3e",
        **{name: [ASKED | {"content": "NEEDED"}, SAID] for name in ("chosen", "messages")},
        "rejected": [ASKED | {"content": "NEEDED"}, WRONG],
        "score_chosen": 8.5,
        "score_rejected": 4.0,
        "chosen-model": "a large one",
    },
    "orca pairs": {"system": "NEEDED", "question": "Who won?", "chosen": "Ann.", "rejected": "Bob."},
}
NEED_A_MAPPING = ("dolly", "open orca", "gsm8k", "orca pairs")


@pytest.mark.parametrize("template", [TEMPLATE, None], ids=["with a template", "without"])
@pytest.mark.parametrize("name", SHAPES)
def test_the_usual_data_sets_need_at_most_the_mapping_that_the_error_gives(preview, name, template):
    row, source = SHAPES[name], {}
    if template is None and any(isinstance(value, list) for value in row.values()):
        assert "no chat template" in shown(preview, row, fails=True, template=None)
        return
    settings = {"task": "preference" if "chosen" in row else "sft", "template": template}
    if name in NEED_A_MAPPING:
        source["columns"] = setting(shown(preview, row, fails=True, **settings), "columns")
    found = shown(preview, row, **settings, **source)
    text, trained = found.pairs[0]
    assert (text.count("NEEDED"), trained.endswith(f"Ann.{EOS}"), "NEEDED" in trained) == (1, True, False)
    assert not found["warnings"]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (ROW | {"context": "A race."}, "A race.\n\nWho won? Ann."),
        (ROW | {"context": ["One.", "Two."]}, "One.\n\nTwo.\n\nWho won? Ann."),
        (ROW | {"context": "Who won?"}, "Who won? Ann."),
        (ROW | {"reasoning": "She led."}, "Who won?<think>\nShe led.\n</think>\n\nAnn."),
        (ROW | {"system": "Be brief."}, f"[system]Be brief.{EOS}[user]Who won?{EOS}[assistant] Ann."),
        (ROW | {"history": [["Hi", "Ho"]]}, f"[user]Hi{EOS}[assistant]Ho{EOS}[user]Who won?{EOS}[assistant] Ann."),
        ({"messages": [ASKED, SAID], "context": "A race."}, f"[user]A race.\n\nWho won?{EOS}[assistant]Ann."),
        (
            {"messages": [ASKED, SAID], "reasoning": "She led."},
            f"[user]Who won?{EOS}[assistant]<think>\nShe led.\n</think>\n\nAnn.",
        ),
        (
            {"messages": [{"role": "system", "content": "Own."}, ASKED, SAID], "system": "More."},
            f"[system]More.\n\nOwn.{EOS}[user]Who won?{EOS}[assistant]Ann.",
        ),
    ],
)
def test_context_system_text_history_and_reasoning_are_used(preview, row, text):
    assert shown(preview, row).pairs[0][0] == text + EOS


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"text": "A long article.", "summary": "article"}, "summary"),
        ({"text": "Fine film.", "label": 1}, "label"),
        ({"messages": [ASKED, SAID], "documents": [{"title": "a", "text": "A race."}]}, "documents"),
        ({"messages": [ASKED, SAID], "image": "cat1.jpg"}, "image"),
        ({"messages": [ASKED | {"images": ["cat.jpg"]}, SAID]}, "messages[].images"),
        ({"messages": [ASKED], "chosen": "Ann.", "rejected": "Bob."}, "chosen"),
        (ROW | {"choices": ["Ann", "Bob"]}, "choices"),
        (ROW | {"persona": "pirate"}, "persona"),
        (ROW | {"target_language": "French"}, "target_language"),
        (ROW | {"source": "A long passage, and no name of a data set. " * 5}, "source"),
        (ROW | {"is_correct": False}, "is_correct"),
        (ROW | {"label": "bad"}, "label"),
    ],
)
def test_any_other_column_that_may_bear_on_the_answer_is_refused_until_it_is_ignored(preview, row, column):
    plain = {name: None if name == column else value for name, value in row.items()}
    message = shown(preview, *([plain] if column in row and column != "chosen" else []), row, fails=True)
    assert column in (ignored := setting(message, "ignoreColumns"))
    assert not shown(preview, row, ignoreColumns=ignored)["truncated"]


def test_the_advice_for_a_wrong_answer_is_not_to_prompt_with_its_mark(preview):
    message = shown(preview, ROW | {"is_correct": False}, fails=True)
    assert ("remove such rows" in message, "context" in message) == (True, False)


@pytest.mark.parametrize("task", ["sft", "preference"])
def test_if_one_row_is_a_chat_all_of_its_source_are(preview, task):
    plain = ROW if task == "sft" else {"prompt": "Who won?", "chosen": "Ann.", "rejected": "Bob."}
    found = shown(preview, *[plain] * 1100, plain | {"system": "Be brief."}, task=task)
    assert (found["kept"], found.pairs[0][0].startswith("[user]Who won?")) == (1101, True)


@pytest.mark.parametrize(
    ("columns", "said"), [({"system": "sys"}, "no row has sys"), ({"promt": "id"}, "no place for promt")]
)
def test_a_mapping_that_maps_nothing_is_refused(preview, columns, said):
    assert said in shown(preview, ROW | {"id": 1}, fails=True, columns=columns)


def test_an_option_that_the_template_lacks_is_refused(preview):
    settings = {"chatTemplate": TEMPLATE, "formatOptions": {"enable_thinkng": False}}
    assert "no option enable_thinkng" in preview.file("a.jsonl", lines({"messages": [ASKED, SAID]}), True, settings)


def of_length(tokens):
    return {"prompt": "Say:", "completion": " the" * tokens}


@pytest.mark.parametrize(("tokens", "length"), [(10, 128), (200, 256), (2500, 2560)])
def test_the_length_follows_the_longest_row(preview, tokens, length):
    model = {"config": {"max_position_embeddings": 4096}}
    found = preview.file("a.jsonl", lines(ROW, of_length(tokens)), model=model)
    assert (found["sequenceLength"], found["truncated"], found["dropped"]) == (length, 0, 0)


@pytest.mark.parametrize(("policy", "counts"), [("truncate", (1001, 1, 0)), ("drop", (1000, 0, 1))])
def test_a_row_past_the_models_limit_is_refused_until_the_spec_says_what_to_do(preview, policy, counts):
    content = lines(*[ROW] * 1000, of_length(600))
    assert re.search("line 1001.*the model takes 512.*data.overlong", preview.file("a.jsonl", content, fails=True))
    found = preview.file("a.jsonl", content, data={"overlong": policy})
    assert (found["kept"], found["truncated"], found["dropped"]) == counts


@pytest.mark.parametrize(
    ("rows", "is_refused"),
    [
        ([of_length(50)] * 19 + [of_length(80)], False),
        ([of_length(50)] * 19 + [of_length(200)], True),
        ([of_length(50)] * 900 + [of_length(5000)], True),
        ([of_length(50)] * 10 + [{"prompt": " the" * 99, "completion": "a"}] * 2, True),
    ],
    ids=["2% of the targets", "12%", "10% in one row", "a sixth of the rows"],
)
def test_a_stated_length_may_lose_a_twentieth(preview, tmp_path, rows, is_refused):
    sources = {"train": [{"source": write_rows(tmp_path / "a.jsonl", rows)}]}
    found = preview(is_refused, data=sources, training={"sequenceLength": 64})
    assert "data.overlong" in found if is_refused else found["truncated"] == 1
    assert preview(data=sources | {"overlong": "truncate"}, training={"sequenceLength": 64})["kept"]


@pytest.mark.slow
def test_the_plan_and_the_run_use_the_length_of_the_rows(train, tmp_path):
    rows = {"train": [{"source": write_rows(tmp_path / "a.jsonl", [ROW, of_length(300)])}]}
    settings = {"data": rows, "training": {"sequenceLength": None, "globalBatchSize": 2}}
    result = train("run", **settings)
    assert (result.report.plan.sequence_length, result.report.data.train.truncated) == (384, 0)
    settings["training"]["maxSteps"] = 5
    assert train("run", **settings).losses[:4] == result.losses[:4]


@pytest.mark.parametrize(
    ("names", "read"),
    [
        (["python.jsonl", "dev-ops.jsonl"], None),
        (["train.jsonl", "unit-test-writing.jsonl"], None),
        (["model-training.jsonl", "dev-ops.jsonl"], None),
        (["a.jsonl", "test.jsonl"], None),
        (["a.jsonl", "b.jsonl.1"], None),
        (["a.jsonl", "more.xlsx"], None),
        (["train.jsonl", "extra.jsonl", "test.jsonl"], 2),
        (["squad_train-v1.jsonl", "squad_dev-v1.jsonl"], 1),
        (["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl", "test-00000-of-00001.jsonl"], 2),
        (["a.jsonl", "make.py", "logo.png", "SHA256SUMS"], 1),
    ],
)
def test_a_file_is_left_out_only_if_it_is_surely_no_training_data(preview, tmp_path, names, read):
    (folder := tmp_path / "set").mkdir()
    for name in names:
        write_rows(folder / name, [ROW | {"completion": name}])
    found = preview(read is None, data={"train": [{"source": str(folder)}]})
    if read:
        assert (found["kept"], found["warnings"]) == (read, [])
        return
    assert (names[1] in found, f"source: {folder}/**" in found) == (True, True)
    assert preview(data={"train": [{"source": f"{folder}/**", "fileType": "jsonl"}]})["kept"] == 2


@pytest.mark.parametrize("cells", [['"Great', "Fine", 'A 5"'], ['"Great" it is', "Fine"], ['"Great"', "Fine"]])
def test_quotes_in_a_tsv_neither_join_rows_nor_vanish(preview, cells):
    content = "prompt\tcompletion\n" + "".join(f"{cell}\tYes\n" for cell in cells)
    assert "quotes: false" in preview.file("a.tsv", content, fails=True)
    assert [text for text, _ in preview.file("a.tsv", content, quotes=False).pairs] == [f"{c}Yes{EOS}" for c in cells]


def test_a_table_without_a_header_is_read_whole_once_its_columns_are_named(preview):
    assert "`header`" in preview.file("a.csv", "Who?,Ann\nWhy?,So\n", fails=True)
    found = preview.file("a.csv", "Who?,Ann\nWhy?,So\n", header=["prompt", "completion"])
    assert [trained for _, trained in found.pairs] == [f"Ann{EOS}", f"So{EOS}"]
