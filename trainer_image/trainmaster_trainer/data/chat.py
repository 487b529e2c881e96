"""Puts conversations through the chat template, and finds the assistant's turns in the result.

Few templates mark those turns, and many render a turn differently once another follows it, so prefixes cannot be
compared. Each turn is found by rendering the conversation again with a stand-in for it, and seeing what differs.
"""

import bisect
import os
import re
from collections.abc import Iterator
from typing import Any

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.conversations import Conversation
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.data.template import render

_STAND_IN = "\ue000\ue001\ue000"  # private-use characters, which no text has


def _shared_length(one: str, other: str) -> int:
    return len(one) if other.startswith(one) else len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _spans(tokenizer: Any, row: Row, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
    messages = conversation.messages
    text, spans = render(tokenizer, row, messages, conversation.tools), []
    for number, message in enumerate(messages):
        # A template that has no place for something leaves it out without a word.
        needed = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(name not in text for name in needed) or (message["role"] != "assistant" and _is_left_out(message, text)):
            what = "tool calls" if needed else f"{message['role']} message"
            raise row.error(
                f"the chat template leaves out the {what} of turn {number + 1}. "
                f"Set data.chatTemplate to one that shows them."
            )
        if number not in conversation.trained:
            continue
        replaced = [*messages[:number], {"role": "assistant", "content": _STAND_IN}, *messages[number + 1 :]]
        before, found, after = render(tokenizer, row, replaced, conversation.tools).partition(_STAND_IN)
        start = _shared_length(before, text)
        end = len(text) - _shared_length(after[::-1], text[start:][::-1])
        if not found or start >= end:
            raise row.error(
                f"the chat template leaves out turn {number + 1}. Set data.chatTemplate to one that shows it."
            )
        # A space before the answer is the model's to write, unless the template's invitation ends in it.
        if number and text[:start].endswith(" "):
            start -= not render(tokenizer, row, messages[:number], conversation.tools, generation_prompt=True).endswith(
                " "
            )
        spans.append((start, end))
    return text, spans


def _is_left_out(message: Json, text: str) -> bool:
    """Judged by one plain word, since templates may trim, quote or escape the rest."""
    word = re.search(r"[A-Za-z0-9]+", message["content"])
    return word is not None and word[0] not in text


def tokenize_conversations(tokenizer: Any, rows: list[tuple[Row, Conversation]]) -> Iterator[Tokenized]:
    rendered = [_spans(tokenizer, row, conversation) for row, conversation in rows]
    if not rendered:
        return
    # The template writes BOS if the model wants one.
    encoded = tokenizer(
        [text for text, _ in rendered], add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    specials = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special} | {
        tokenizer.eos_token_id
    }
    for (text, spans), tokens, offsets in zip(rendered, encoded["input_ids"], encoded["offset_mapping"], strict=True):
        trained, ends = [False] * len(tokens), [end for _, end in offsets]
        for start, end in spans:
            first, last = bisect.bisect_right(ends, start), bisect.bisect_left(ends, end)
            # A turn that ends in a token of its own kind, as Llama's tool calls do, has its stop inside the span.
            if not (tokens[last] in specials and ends[last] > end):
                last += 1
                while (
                    last < len(tokens)
                    and tokens[last] not in specials
                    and not text[max(end, offsets[last][0]) : ends[last]].strip()
                ):
                    last += 1
            if last == len(tokens) or tokens[last] not in specials:
                raise Failure(
                    Reason.INVALID_SPEC,
                    "spec.data.chatTemplate: no special token follows an assistant's turn, so the model could not "
                    "learn to stop. Put {{ eos_token }} after each.",
                )
            trained[first : last + 1] = [True] * (last + 1 - first)
        yield Tokenized(tokens, trained)


def end_of_turn(tokenizer: Any) -> int | None:
    """The token with which the chat template ends an answer."""
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    try:
        (sample,) = tokenize_conversations(tokenizer, [(Row({}, "", Columns({})), Conversation(messages, [1], None))])
    except Failure:
        return None  # no template, or none that was trained with
    return [token for token, trained in zip(sample.tokens, sample.trained, strict=True) if trained][-1]
