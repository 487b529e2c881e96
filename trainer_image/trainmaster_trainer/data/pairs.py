"""Reads a preference pair, in the layouts of TRL, OpenAI, ShareGPT, Alpaca and Anthropic's hh-rlhf."""

import itertools
import os
import re
from dataclasses import replace
from typing import Any

from trainmaster_trainer.data.chats.conversations import (
    Conversation,
    Message,
    as_context,
    as_turns,
    conversation_of,
    read_messages,
)
from trainmaster_trainer.data.formats import Completion, Style, prompt_of, with_context, with_extras
from trainmaster_trainer.data.rows import Row

_SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
SHAPES: list[tuple[str, ...]] = list(_SIDES)
_PROMPTS = ("prompt", "conversations", "messages")
_LIKE_A_PROMPT = ("question", "query", "input", "context")
_TRANSCRIPT_TURN = "\n\nAssistant:"
_UP_TO_A_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


def read_pair(row: Row, style: Style) -> list[Completion] | list[Conversation] | None:
    """The chosen and the rejected answer, after one and the same prompt. None if it or a side is empty."""
    names = next((names for names in _SIDES if row.has(names[0]) or row.has(names[1])), _SIDES[0])
    sides = [row.nested(name) for name in names]
    prompt = next((row.nested(name) for name in _PROMPTS if row.has(name)), None)
    if names == _SIDES[1]:  # OpenAI has the messages and the tools together
        if not isinstance(given := row.nested("input"), dict):
            raise row.error("input must be an object with messages.")
        row, prompt = replace(row, values=row.values | given), given.get("messages")
    has_messages = isinstance(prompt, list) or any(isinstance(side, list | dict) for side in sides)
    if has_messages or style.as_chats or (style.has_template and (row.has("system") or row.get("tools") or row.images)):
        return _chats(row, prompt, dict(zip(names, sides, strict=True)), style)
    answers = [row.as_text(side, name) for name, side in zip(names, sides, strict=True)]
    if not all(answer.strip() for answer in answers):
        return None
    is_alpaca = prompt is None and row.has("instruction")
    text = prompt_of(row, "alpaca", style) if is_alpaca else row.as_text(prompt, "prompt")
    if not (text := text or _shared_prompt(row, answers)):
        _check_unread_columns(row)
        return None
    if all(answer.startswith(text) for answer in answers):
        answers = [answer.removeprefix(text) for answer in answers]
    text = text if is_alpaca else with_extras(row, text, style)
    return [Completion(text, answer) for answer in answers] if all(each.strip() for each in answers) else None


def _has_prompt_column(row: Row) -> bool:
    return any(map(row.has, (*_PROMPTS, "instruction")))


def _ask_for_the_mapping(row: Row, candidates: list[str]) -> None:
    if candidates and not _has_prompt_column(row):
        raise row.error(
            f"there is no prompt column, but there is {', '.join(candidates)[:200]}. "
            f"Name the one that holds the prompt, as in columns: {{prompt: {candidates[0][:100]}}}."
        )


def _check_unread_columns(row: Row) -> None:
    """A row without a prompt is dropped, unless the prompt may be in one of them."""
    unread = {name: value for name, value in row.values.items() if name not in row.columns.used}
    texts = [name for name, value in unread.items() if value and isinstance(value, str | list)]
    _ask_for_the_mapping(row, sorted(texts, key=lambda name: (name not in _LIKE_A_PROMPT, -len(str(unread[name])))))


def _shared_prompt(row: Row, texts: list[str]) -> str:
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    if _TRANSCRIPT_TURN in shared:
        return shared[: shared.rindex(_TRANSCRIPT_TURN) + len(_TRANSCRIPT_TURN)]
    _ask_for_the_mapping(row, list(filter(row.has, _LIKE_A_PROMPT)))
    # Beside an empty prompt cell, a common beginning is only that of two answers.
    return words[0] if (words := _UP_TO_A_WORD.match(shared)) and not _has_prompt_column(row) else ""


def _missing_from(row: Row, prompt: list[Message], side: list[Message]) -> list[Message]:
    """Where each side is a whole chat: the prompt column's first messages, if the sides begin after them."""
    said = [each.content.strip() for each in side if each.content.strip()]

    def is_repeated(message: Message) -> bool:
        """A prompt may also be the side's question with a template around it."""
        text = message.content.strip()
        return not text or text in said or (message.role == "user" and any(each in text for each in said[:2]))

    missing = list(itertools.takewhile(lambda message: not is_repeated(message), prompt))
    clashes = missing and (missing[-1].role == side[0].role or side[0].role == "system")
    if clashes or not all(map(is_repeated, prompt[len(missing) :])):
        raise row.error(
            "the sides are whole chats, and the prompt column says something else than they begin with. "
            "Keep only the answers in the sides, or set ignoreColumns: [prompt] on this source."
        )
    return missing


def _chats(row: Row, prompt: Any, sides: dict[str, Any], style: Style) -> list[Conversation] | None:
    chosen, rejected = (read_messages(row, as_turns(side, "assistant"), name) for name, side in sides.items())
    if not (chosen and rejected):
        return None
    if prompt is None and row.has("instruction"):
        prompt = "\n".join(filter(None, (row.text("instruction"), row.as_text(row.get("input"), "input"))))
    context = read_messages(row, as_turns(prompt, "user"), "prompt")
    if chosen[0].role != "assistant":
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        context = _missing_from(row, context, chosen) + chosen[:shared]
        chosen, rejected = chosen[shared:], rejected[shared:]
    if any(side[0].role != "assistant" for side in (chosen, rejected)):
        raise row.error("the two sides must share a prompt, and first differ in an assistant's turn.")
    if not context:
        row.get("system")  # which is no candidate for the prompt
        _check_unread_columns(row)
        return None
    if not all(any(message.is_trained for message in side) for side in (chosen, rejected)):
        return None
    context = with_context(row, as_context(context), style)
    return [conversation_of(row, context + side, style.reads_extras) for side in (chosen, rejected)]
