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
    paths = ImagePaths(StoragePath(str(Path.cwd()), "."), (StoragePath("/", ""),))
    (row,) = ImageReader(model.image_processor, False).marked([replace(row, image_paths=paths)], ImageWriter(folder))
    return row, ImageLibrary(model.image_processor, [folder], model.config.vision_config, 1) if row.images else None


def prompt_tokens(
    model: ModelDescription, prompt: str, row_format: Any, folder: Path
) -> tuple[list[int], ImageLibrary | None]:
    """With the prompt's images, which are copied into the empty `folder`."""
    row, images = read_prompt_row(prompt), None
    if row:
        row, images = _with_images(model, row, folder)
        if not images and any(row.get(column) for column in ("image", "images")):
            raise row.error("it has an image, and this model reads only text. Leave that out.")
    return _tokens(model, prompt, row, row_format), images


def _tokens(model: ModelDescription, prompt: str, row: Row | None, row_format: Any) -> list[int]:
    tokenizer = model.tokenizer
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
    opening, (tokens,) = (
        opening_tokens(tokenizer),
        encode(tokenizer, [expanded(row, prompt, model.image_processor) if row else prompt]),
    )
    tokens = with_keys(row, tokens, [prompt], model.image_processor) if row else tokens
    return tokens if tokens[:1] == opening else opening + tokens
