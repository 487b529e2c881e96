"""Whether a template shows every part of a chat. Each text is swapped for a tag, so what it says is no matter."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from trainmaster_trainer.data.chats.conversations import Call, Message
from trainmaster_trainer.data.chats.template import TemplateRefusal
from trainmaster_trainer.data.chats.turns import Renderer

_TOOL = "Zq0tool"
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _TOOL,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A text."}}},
        },
    }
]


def windows(messages: list[Message]) -> Iterator[list[int]]:
    """For each assistant's turn, a short chat that ends in it: the opening, then all from the turn before on."""
    turns = [number for number, message in enumerate(messages) if message.role == "assistant"]
    for previous, own in itertools.pairwise([*turns[:1], *turns]):
        yield [*range(turns[0]), *range(previous, own + 1)]


def shape_of(messages: list[Message]) -> tuple[object, ...]:
    """All that `check_window` depends on."""
    return tuple(
        (
            each.role,
            bool(each.content.strip()),
            bool(each.reasoning),
            bool(each.inline),
            *each.extra,
            *(bool(call.id) for call in each.calls),
        )
        for each in messages
    )


def check_window(renderer: Renderer, messages: list[Message]) -> tuple[int, str] | None:
    """The place of the first message of which something is left out, and what. The last is an assistant's."""
    tags: dict[str, tuple[int, str]] = {}

    def tag(place: int, what: str, text: object = True) -> str:
        if text:
            tags[f"Zq{len(tags)}x"] = place, what
        return f"Zq{len(tags) - 1}x" if text else ""

    def tagged(place: int, message: Message) -> Message:
        content = tag(
            place, "text" if message.role == "assistant" else f"{message.role} message", message.content.strip()
        )
        reasoning = tag(place, "reasoning", message.reasoning)
        values = [(call.id, tag(place, "tool calls"), tag(place, "tool calls' arguments")) for call in message.calls]
        calls = tuple(Call(name, {"a": value}, f'{{"a": "{value}"}}', call_id) for call_id, name, value in values)
        inline = message.inline and f"<think>\n{reasoning}\n</think>\n\n{content}"
        return replace(message, content=content, reasoning=reasoning, inline=inline, calls=calls)

    *earlier, last = itertools.starmap(tagged, enumerate(messages))
    turn = replace(renderer, tools=renderer.tools and _TOOLS).turn(earlier, last)
    if renderer.tools and _TOOL not in turn.prompt:
        return -1, "tools"
    for text, (place, what) in tags.items():
        is_history = place < len(earlier) and messages[place].role == "assistant"  # it was judged in its own window
        if not is_history and text not in (turn.written if place == len(earlier) else turn.prompt):
            return place, what
    if (turn.prompt.rpartition("Zq")[2] + turn.written).count("</think>") > 1:
        raise TemplateRefusal("has a generation prompt that leaves no room for reasoning; turn thinking on")
    if not renderer.form.arguments_as_text and "{'a': " in turn.written:
        raise TemplateRefusal("prints a call's arguments as Python does")
    if re.search(r"""["']type["']: ["'](text|thinking)""", turn.written):
        raise TemplateRefusal("prints a message's parts as they are")
    return None
