"""Templates differ in how they want a message. A Form is one way to give it; the one that works is found by trying."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainmaster.api.base import Json
from trainmaster_trainer.data.chats.conversations import REASONING_KEYS, Conversation, Message
from trainmaster_trainer.data.chats.marks import AN_IMAGE, HIDE, IMAGE

INLINE = "inline"
# Inline, with the closing tag of the turn that is being written hidden. Templates that cut reasoning out of every
# answer do so because they take it for history.
KEPT_INLINE = "kept inline"
AS_PART = "part"
_THINKING_SWITCHES = ("enable_thinking", "thinking")


def _parts(text: str) -> list[Json]:
    pieces = enumerate(AN_IMAGE.split(text))
    parts = [{"type": "image"} if number % 2 else {"type": "text", "text": piece} for number, piece in pieces if piece]
    return parts or [{"type": "text", "text": ""}]


@dataclass(frozen=True)
class Form:
    reasoning: str = INLINE  # or a key of the message
    arguments_as_text: bool = False
    no_content_is_null: bool = False
    content_as_parts: bool = False
    turns_thinking_on: bool = False

    def options(self, stated: Json) -> Json:
        return (dict.fromkeys(_THINKING_SWITCHES, True) if self.turns_thinking_on else {}) | stated

    def message(self, message: Message, is_being_written: bool = False) -> Json:
        text = message.content
        if self.reasoning in (INLINE, KEPT_INLINE) and (message.inline or message.reasoning):
            text = message.inline or f"<think>\n{message.reasoning}\n</think>\n\n{text}"
        if self.reasoning == KEPT_INLINE and is_being_written:
            text = text.replace("</think>", f"</think{HIDE}>")
        content: Any = _parts(text) if self.content_as_parts else text
        if self.reasoning == AS_PART and message.reasoning:
            content = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": text}]
        given = message.extra | {"role": message.role, "content": content}
        if self.reasoning in REASONING_KEYS and message.reasoning:
            given[self.reasoning] = message.reasoning
        if message.calls:
            given["content"] = None if self.no_content_is_null and not text else content
            given["tool_calls"] = [
                {
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": call.text if self.arguments_as_text else call.arguments,
                    },
                }
                | ({"id": call.id} if call.id else {})
                for call in message.calls
            ]
        return given


def candidate_forms(chat: Conversation, template: str) -> Iterator[Form]:
    """The plainest first. Only what this chat has is varied."""
    is_keyed = any(message.reasoning and not message.inline for message in chat.messages)
    has_reasoning = any(message.reasoning for message in chat.messages)
    knows_tags, keys = "think>" in template, [key for key in REASONING_KEYS if key in template]
    keys += [AS_PART] * ("thinking" in template)
    if is_keyed:  # tags are put around it only for a template that has them
        reasonings = [*keys, *([INLINE, KEPT_INLINE] * knows_tags)] or [REASONING_KEYS[0]]
    elif any(message.inline for message in chat.messages):
        reasonings = [*([INLINE] * knows_tags), *keys, KEPT_INLINE]
    else:
        reasonings = [INLINE]
    for_calls = (False, True) if any(message.calls for message in chat.messages) else (False,)
    switches = (False, True) if has_reasoning and "thinking" in template else (False,)
    has_images = any(IMAGE in message.content for message in chat.messages)
    for parts, reasoning, switch, as_text, null in itertools.product(
        (True,) if has_images else (False, True), reasonings, switches, for_calls, for_calls
    ):
        yield Form(reasoning, as_text, null, parts, switch)
