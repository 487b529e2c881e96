"""Turns a prompt from the command line into tokens, in the form that the model was trained on."""

import contextlib
import json
from dataclasses import replace
from typing import Any

from trainmaster_trainer.data.chats.conversations import as_turns
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.formats import Style, prompt_of, read_chat, shapes_of
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.data.tokenizing import encode, opening_tokens
from trainmaster_trainer.models.description import ModelDescription


def read_prompt_row(prompt: str) -> Row | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(prompt), dict):
            return Row(values, "PROMPT", Columns({}))
    return None


def prompt_tokens(model: ModelDescription, prompt: str, row_format: Any) -> list[int]:
    row, tokenizer = read_prompt_row(prompt), model.tokenizer
    if row_format == "chat":
        if row and row.has("prompt"):
            row = replace(row, values=row.values | {"messages": as_turns(row.nested("prompt"), "user")})
        if not (row and any(row.has(*columns) for columns in shapes_of("chat"))):
            row = Row({"messages": as_turns(prompt, "user")}, "PROMPT", Columns({}))
        if not (chat := read_chat(row, Style())).messages:
            raise row.error("it has no message.")
        return ChatTokenizer(model).prompt(row, chat)
    if row_format == "alpaca":
        prompt = prompt_of(row or Row({"instruction": prompt}, "PROMPT", Columns({})), "alpaca", Style())
    elif row and (row_format == "squad" or (row_format == "prompt-completion" and row.has("prompt"))):
        prompt = prompt_of(row, row_format, Style())
    opening, (tokens,) = opening_tokens(tokenizer), encode(tokenizer, [prompt])
    return tokens if tokens[:1] == opening else opening + tokens
