"""Conversations of each shape, and tokenizers for real templates. The texts are model-written."""

import functools
import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers

from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.formats import Style, read_chat
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.models.description import ModelDescription

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather.", "parameters": _CITY}}]


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text} | more


def calling(*cities):
    functions = [{"name": "forecast", "arguments": {"city": city}} for city in cities]
    return said(
        "",
        tool_calls=[
            {"id": f"call{each['arguments']['city']}0", "type": "function", "function": each} for each in functions
        ],
    )


def result(city, text):
    return {"role": "tool", "name": "forecast", "tool_call_id": f"call{city}0", "content": text}


SHAPES = {
    "one turn": [user("Ask1"), said("Reply1")],
    "several": [user("Ask1"), said("Reply1"), user("Ask2"), said("Reply2")],
    "many": [message for number in range(10) for message in (user(f"Ask{number}"), said(f"Reply{number}"))],
    "system": [{"role": "system", "content": "Rule1"}, user("Ask1"), said("Reply1")],
    "reasoning inline": [user("Ask1"), said("<think>\nMuse1\n</think>\n\nReply1")],
    "reasoning by key": [user("Ask1"), said("Reply1", reasoning_content="Muse1")],
    "reasoning twice": [
        user("Ask1"),
        said("Reply1", reasoning="Muse1"),
        user("Ask2"),
        said("Reply2", thinking="Muse2"),
    ],
    "a call": [user("Ask1"), calling("Oslo"), result("Oslo", "Found1"), said("Reply1")],
    "calls in sequence": [
        user("Ask1"),
        calling("Oslo"),
        result("Oslo", "Found1"),
        calling("Lima"),
        result("Lima", "Found2"),
        said("Reply1"),
    ],
    "parallel calls": [
        user("Ask1"),
        calling("Oslo", "Lima"),
        result("Oslo", "Found1"),
        result("Lima", "Found2"),
        said("Reply1"),
    ],
}


def row_of(messages):
    return {"messages": messages} | ({"tools": TOOLS} if any("tool_calls" in each for each in messages) else {})


def tokenizer_for(template):
    """A token for each byte, and one for each tag that the template spells."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: number for number, letter in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tags = sorted(set(re.findall(r"<[|/\uff5c]?[^\s<>{}'\"=+~]{2,40}>|\[/?[A-Z_]{4,}\]", template)))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", extra_special_tokens=tags, chat_template=template
    )


@functools.cache
def real_tokenizer(name):
    return tokenizer_for((TEMPLATES / f"{name}.jinja").read_text())


def chat_tokenizer(tokenizer, length=1 << 20, **settings):
    return ChatTokenizer(
        ModelDescription(transformers.GPT2Config(eos_token_id=None), tokenizer, None, length, **settings)
    )


def sequences_of(chats, values, note=lambda *_: None):
    row = Row(values, "the row", Columns({}), note_to=note)
    return next(chats.tokenize([(row, read_chat(row, Style()))]))


def turns_of(tokenizer, sequences):
    """For each trained stretch, all the text before it and its own."""
    for each in sequences:
        marks = "".join("01"[flag] for flag in each.trained)
        for stretch in re.finditer("1+", marks):
            yield (
                tokenizer.decode(each.tokens[: stretch.start()]),
                tokenizer.decode(each.tokens[slice(*stretch.span())]),
            )


PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
