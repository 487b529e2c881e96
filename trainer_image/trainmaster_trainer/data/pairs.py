"""Reads a preference pair, in the layouts of TRL, OpenAI, ShareGPT, Alpaca and Anthropic's hh-rlhf."""

import os
import re
from dataclasses import replace
from typing import Any

from trainmaster_trainer.data.chats.conversations import (
    Conversation,
    as_context,
    as_turns,
    conversation_of,
    read_messages,
)
from trainmaster_trainer.data.formats import Completion, prompt_of
from trainmaster_trainer.data.rows import Row

_SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
SHAPES: list[tuple[str, ...]] = list(_SIDES)
_PROMPTS = ("prompt", "conversations", "messages")
_TRANSCRIPT_TURN = "\n\nAssistant:"
_UP_TO_A_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


def read_pair(row: Row) -> list[Completion] | list[Conversation] | None:
    """The chosen and the rejected answer, after one and the same prompt. None if a side is empty."""
    names = next((names for names in _SIDES if row.has(names[0]) or row.has(names[1])), _SIDES[0])
    sides = [row.nested(name) for name in names]
    prompt = next((row.nested(name) for name in _PROMPTS if row.has(name)), None)
    if names == _SIDES[1]:  # OpenAI has the messages and the tools together
        if not isinstance(given := row.nested("input"), dict):
            raise row.error("input must be an object with messages.")
        row, prompt = replace(row, values=row.values | given), given.get("messages")
    if isinstance(prompt, list) or any(isinstance(side, list | dict) for side in sides) or row.get("system"):
        return _chats(row, prompt, dict(zip(names, sides, strict=True)))
    answers = [row.as_text(side, name) for name, side in zip(names, sides, strict=True)]
    if not all(answer.strip() for answer in answers):
        return None
    text = prompt_of(row, "alpaca") if prompt is None and row.has("instruction") else row.as_text(prompt, "prompt")
    if not text:
        text = _shared_prompt(row, answers)
        answers = [answer.removeprefix(text) for answer in answers]
    return [Completion(text, answer) for answer in answers] if all(each.strip() for each in answers) else None


def _shared_prompt(row: Row, texts: list[str]) -> str:
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    if _TRANSCRIPT_TURN in shared:
        return shared[: shared.rindex(_TRANSCRIPT_TURN) + len(_TRANSCRIPT_TURN)]
    words = _UP_TO_A_WORD.match(shared)
    others = [name for name in ("question", "query", "input", "context") if row.has(name)]
    if others:
        raise row.error(f"there is no prompt column, but there is {others[0]}. Set columns: {{prompt: {others[0]}}}.")
    return words[0] if words else ""


def _chats(row: Row, prompt: Any, sides: dict[str, Any]) -> list[Conversation] | None:
    chosen, rejected = (read_messages(row, as_turns(side, "assistant"), name) for name, side in sides.items())
    if not (chosen and rejected):
        return None
    if prompt is None and row.has("instruction"):
        prompt = "\n".join(filter(None, (row.text("instruction"), row.as_text(row.get("input"), "input"))))
    context = read_messages(row, as_turns(prompt, "user"), "prompt")
    if chosen[0].role != "assistant":  # each side is a whole chat, and a prompt column only repeats it
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        context, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if not context or any(side[0].role != "assistant" for side in (chosen, rejected)):
        raise row.error("the two sides must share a prompt, and first differ in an assistant's turn.")
    if not all(any(message.is_trained for message in side) for side in (chosen, rejected)):
        return None
    return [conversation_of(row, as_context(context) + side) for side in (chosen, rejected)]
