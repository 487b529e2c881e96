"""Chats on real tokenizers."""

import json
import re

import pytest
import transformers

from tests.support.jobs import write_rows
from tests.support.models import download
from tests.support.paths import require_external
from tests.support.previews import generate
from trainmaster.api.report import MountedInputs

pytestmark = pytest.mark.slow

TURNS = [("system", "Be brief."), ("user", "Say yes"), ("assistant", "yes"), ("user", "yes?"), ("assistant", "Yes é.")]
OPENAI = {"messages": [{"role": role, "content": text} for role, text in TURNS]}
SPEAKERS = {"user": "human", "assistant": "gpt"}
SHAREGPT = {
    "system": "Be brief.",
    "conversations": [{"from": SPEAKERS[role], "value": text} for role, text in TURNS[1:]],
}
STOP = "<|im_end|>"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<|endoftext|>' if m.tool_calls else '<|im_end|>' }}{% endfor %}"
)
PLAIN = (
    "{% for m in messages %}{{ m.role }}:{{ ' ' + m.content }}{{ eos_token if m.role "
    "== 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    """SmolLM2 with a template, and the end of a turn as its stop token."""
    folder, base = tmp_path_factory.mktemp("instruct"), download("HuggingFaceTB/SmolLM2-135M")
    template = CHATML + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, eos_token=STOP, chat_template=template)
    tokenizer.save_pretrained(folder)
    transformers.AutoConfig.from_pretrained(base, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    (folder / "model.safetensors").symlink_to(f"{base}/model.safetensors")
    return {"source": str(folder)}


@pytest.fixture
def chat(preview, instruct):
    def show(row, template=None, **options):
        return preview.file(
            "a.jsonl", json.dumps(row), **{"model": instruct, "data": {"chatTemplate": template}} | options
        )

    return show


@pytest.mark.parametrize(
    "row",
    [
        OPENAI,
        SHAREGPT,
        {"messages": json.dumps(OPENAI["messages"])},
        {"messages": [{"role": role.title(), "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
    ],
    ids=["openai", "sharegpt", "as text", "parts"],
)
def test_each_assistant_turn_trains_through_its_stop_token(chat, instruct, row):
    """This template has no generation tags."""
    shown = chat(row)
    assert shown.turns == [f"yes{STOP}", f"Yes é.{STOP}"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(instruct["source"])
    assert shown.pairs[0][0] + "\n" == tokenizer.apply_chat_template(OPENAI["messages"], tokenize=False)


def test_there_is_exactly_one_bos(chat, instruct, tmp_path):
    """With a tokenizer that adds BOS by itself, as Llama's does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        instruct["source"], bos_token="<repo_name>", add_bos_token=True
    )
    assert tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    model = instruct | {"tokenizer": str(tmp_path / "tokenizer")}
    for row in (OPENAI, {"prompt": "a", "completion": "b"}, {"prompt": "<repo_name>a", "completion": "b"}):
        ((text, _),) = chat(row, "{{ bos_token }}" + CHATML, model=model).pairs
        assert (text.count("<repo_name>"), text.index("<repo_name>")) == (1, 0)


def test_a_template_that_renders_the_last_turn_differently(chat):
    template = CHATML.replace("{{ m.content }}", "{{ '<think></think> ' if loop.last }}{{ m.content | trim }}")
    template += "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    first, second = chat(OPENAI, template).pairs
    assert (first[1], second[1]) == (f"<think></think> yes{STOP}", f"<think></think> Yes é.{STOP}")
    assert f"assistant\nyes{STOP}" in second[0]


def test_turns_can_be_left_out_of_the_loss(chat):
    weighted = [message | {"weight": int(number > 2)} for number, message in enumerate(OPENAI["messages"])]
    split = {"prompt": OPENAI["messages"][:4], "completion": OPENAI["messages"][4:]}
    assert chat({"messages": weighted}).turns == chat(split).turns == [f"Yes é.{STOP}"]


CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
TOOLS = [{"name": "weather"}]
OPENAI_TOOLS = {
    "tools": [{"type": "function", "function": TOOLS[0]}],
    "messages": [
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"city": "Oslo"}'}}]},
        {"role": "tool", "content": "-3"},
        {"role": "assistant", "content": "Yes."},
    ],
}
SHAREGPT_TOOLS = {
    "tools": json.dumps(TOOLS),
    "conversations": [
        {"from": speaker, "value": text}
        for speaker, text in [
            ("human", "Cold?"),
            ("function_call", json.dumps(CALL)),
            ("observation", "-3"),
            ("gpt", "Yes."),
        ]
    ],
}


@pytest.mark.parametrize("row", [OPENAI_TOOLS, SHAREGPT_TOOLS], ids=["openai", "sharegpt"])
def test_tool_calls_train_and_their_results_do_not(chat, row):
    shown = chat(row, WITH_TOOLS)
    assert shown.turns == [f"{json.dumps(CALL)}<|endoftext|>", f"Yes.{STOP}"]
    assert shown.pairs[0][0].startswith(json.dumps(OPENAI_TOOLS["tools"]))


@pytest.mark.parametrize(
    ("row", "template", "complaint"),
    [
        (OPENAI_TOOLS, None, "line 1: the chat template leaves out tool calls"),
        (OPENAI, CHATML.replace("in messages", "in messages if m.role != 'system'"), "leaves out the system message"),
        (OPENAI, "{% for m in messages %}{{ m.content }}\n{% endfor %}", "could not learn to stop"),
        (OPENAI, "{% for m in %}", "chatTemplate: line 1"),
        (OPENAI, "{{ raise_exception('No system turns') }}", "line 1: .*No system turns"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, None, r"messages\[0\] has role narrator"),
        ({"messages": [{"role": "user", "text": "x"}]}, None, "no content or value. Its keys are: role, text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, None, "not text"),
    ],
)
def test_what_would_train_wrongly_is_refused(chat, row, template, complaint):
    assert re.search(complaint, chat(row, template, fails=True))


def test_a_model_without_a_template_is_told_to_get_one(chat):
    assert "spec.data.chatTemplate" in chat(OPENAI, model={}, fails=True)


@pytest.mark.parametrize(("stop", "token"), [(STOP, 2), ("<|endoftext|>", 0)])
def test_lora_is_refused_a_stop_token_that_was_never_trained_until_it_trains_the_head(train, tmp_path, stop, token):
    settings = {
        "model": {"source": download("HuggingFaceTB/SmolLM2-135M"), "config": {"num_hidden_layers": 1}},
        "data": {
            "train": [{"source": write_rows(tmp_path / "a.jsonl", [OPENAI])}],
            "chatTemplate": CHATML.replace(STOP, stop),
        },
        "training": {"maxSteps": 1, "globalBatchSize": 1},
        "checkpoints": {"enabled": False},
    }
    if stop == STOP:
        refused = train(lora={}, preparation=MountedInputs(), expect="InvalidSpec", **settings)
        assert re.search(r"im_end.* is untrained.*alsoTrain: \[embed_tokens, lm_head\]", refused.message)
    result = train(lora={"alsoTrain": ["embed_tokens", "lm_head"]} if stop == STOP else {}, **settings)
    stops = transformers.GenerationConfig.from_pretrained(result.folder / "adapter").eos_token_id
    assert token in (stops if isinstance(stops, list) else [stops]), "generation must stop at the end of a turn"


def test_generate_frames_a_prompt_as_the_chats_were(train, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": city}]}
        for ask, city in [("Japan", "Tokyo"), ("Norway", "Oslo")]
    ]
    data = {"train": [{"source": write_rows(tmp_path / "a.jsonl", rows)}], "chatTemplate": PLAIN}
    result = train(data=data, training={"maxSteps": 120, "globalBatchSize": 2}, optimizer={"learningRate": 4e-3})
    assert [generate(result.folder, "Japan"), generate(result.folder / "model", "Norway")] == [
        "Tokyo",
        "Oslo",
    ]


@pytest.mark.parametrize(("name", "rows"), [("sharegpt-dummy.json", 500), ("squad-nested.json", None)])
def test_published_files_train_as_they_are(train, instruct, name, rows):
    file = require_external(f"data/{name}")
    rows = rows or file.read_text().count('"question"')
    result = train(
        model=instruct | {"config": {"num_hidden_layers": 1}},
        data={"train": [{"source": str(file)}]},
        training={"maxSteps": 2, "globalBatchSize": 2, "sequenceLength": 1024},
    )
    assert result.report.data.train.to_json() == {"kept": rows, "truncated": 0, "dropped": 0}
