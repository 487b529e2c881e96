"""A row as a user's function gets it: its prompt in TRL's form, and its other columns."""

import json
from typing import Any

from trainmaster.api.base import Json
from trainmaster_trainer.data.chats.conversations import Message
from trainmaster_trainer.data.chats.marks import AN_IMAGE, unmasked
from trainmaster_trainer.data.rows import Row


def _plain(message: Message) -> Json:
    calls = [
        {"type": "function", "function": {"name": each.name, "arguments": each.arguments}} for each in message.calls
    ]
    plain = {"role": message.role, "content": unmasked(message.inline or message.content)} | message.extra
    return plain | ({"tool_calls": calls} if calls else {})


def reference_of(message: Message) -> str:
    """An assistant's turn, as the metrics read it."""
    calls = (json.dumps({"name": each.name, "arguments": each.arguments}, default=str) for each in message.calls)
    return "\n".join([unmasked(message.content), *calls]).strip()


def _without_images(value: Any) -> Any:
    """A function is told where each image is in the text, and any path of it."""
    if isinstance(value, dict):
        return {key: _without_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_images, value))
    if isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:")):
        return None
    return AN_IMAGE.sub("<image>", value) if isinstance(value, str) else value


def record_of(row: Row, prompt: str | list[Message], has_function: bool) -> Json:
    record: Json = {"origin": row.origin, "prompt": prompt if isinstance(prompt, str) else list(map(_plain, prompt))}
    if has_function:
        record["columns"] = {name: value for name, value in row.values.items() if name != "prompt"}
    return _without_images(record) if row.images else record
