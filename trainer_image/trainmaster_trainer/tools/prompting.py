"""Turns a prompt from the command line into tokens, in the form that the model was trained on."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmaster_trainer.data.chats.conversations import as_turns
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.formats import Style, prompt_of, read_chat, shapes_of
from trainmaster_trainer.data.images.paths import ImagePaths
from trainmaster_trainer.data.images.reading import ImageReader
from trainmaster_trainer.data.images.tokens import expanded, with_keys
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.data.tokenizing import encode, opening_tokens
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.images.library import ImageLibrary, ImageWriter
from trainmaster_trainer.storage.paths import StoragePath


def read_prompt_row(prompt: str) -> Row | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(prompt), dict):
            return Row(values, "PROMPT", Columns({}))
    return None


def _with_images(model: ModelDescription, row: Row, folder: Path) -> tuple[Row, ImageLibrary | None]:
    """The user of a command may name any file of their own."""
    if not model.image_processor:
        return row, None
    paths = row.image_paths or ImagePaths(StoragePath(str(Path.cwd()), "."), (StoragePath("/", ""),))
    (row,) = ImageReader(model.image_processor, False).marked([replace(row, image_paths=paths)], ImageWriter(folder))
    return row, ImageLibrary(model.image_processor, [folder], model.config.vision_config, 1) if row.images else None


def prompt_tokens(
    model: ModelDescription, prompt: str | Row, row_format: Any, folder: Path
) -> tuple[list[int], ImageLibrary | None]:
    """With the prompt's images, which are copied into the empty `folder`."""
    row, images = _with_images(
        model, Row({"text": prompt}, "PROMPT", Columns({})) if isinstance(prompt, str) else prompt, folder
    )
    if not images and any(row.get(column) for column in ("image", "images")):
        raise row.error("it has an image, and this model reads only text. Leave that out.")
    return (_chat_tokens(model, row) if row_format == "chat" else _plain_tokens(model, row, row_format)), images


def _asked(row: Row) -> str:
    """The column that holds the prompt, for a row that is not in the model's own format."""
    if column := next((each for each in ("prompt", "instruction", "text", "question") if row.has(each)), None):
        return column
    raise row.error(f"none of its columns ({', '.join(row.values)[:400]}) holds a prompt. Call that one prompt.")


def _chat_tokens(model: ModelDescription, row: Row) -> list[int]:
    if row.has("prompt") or not any(row.has(*columns) for columns in shapes_of("chat")):
        asked = row.nested("prompt") if row.has("prompt") else row.text(_asked(row))
        asked = "\n".join(filter(None, (asked, row.text("input")))) if row.has("instruction", "input") else asked
        row = replace(row, values=row.values | {"messages": as_turns(asked, "user")})
    messages = (chat := read_chat(row, Style())).messages
    # A held-out row still has its answer.
    if not (messages := messages[:-1] if messages and messages[-1].role == "assistant" else messages):
        raise row.error("it has no message to answer.")
    return ChatTokenizer(model).prompt(row, replace(chat, messages=messages))


def _plain_tokens(model: ModelDescription, row: Row, row_format: Any) -> list[int]:
    if row_format == "squad" and row.has("question"):
        text = prompt_of(row, "squad", Style())
    else:
        column, row_format = ("instruction", "alpaca") if row_format == "alpaca" else ("prompt", "prompt-completion")
        own = row if row.has(column) else replace(row, values=row.values | {column: row.text(_asked(row))})
        text = prompt_of(own, row_format, Style())
    (tokens,) = encode(model.tokenizer, [expanded(row, text, model.image_processor)])
    tokens, opening = with_keys(row, tokens, [text], model.image_processor), opening_tokens(model.tokenizer)
    return tokens if tokens[:1] == opening else opening + tokens
