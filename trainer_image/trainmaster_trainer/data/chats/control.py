"""Keeps a control token that is typed inside a message from becoming one."""

import re
from dataclasses import replace
from typing import Any

from trainmaster_trainer.data.chats.conversations import Call, Conversation, Message
from trainmaster_trainer.data.chats.marks import ESCAPE
from trainmaster_trainer.data.chats.stops import any_of
from trainmaster_trainer.data.tokenizing import encode

_REASONING_TAGS = ("<think>", "</think>")


class ControlTokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._typed = any_of(self._ids)
        self._real = re.compile(f"({self._typed.pattern})(?!{ESCAPE})")

    def _escaped(self, value: Any, spared: tuple[str, ...] = ()) -> Any:
        if isinstance(value, str):
            return self._typed.sub(
                lambda typed: typed[0] if typed[0] in spared else typed[0][0] + ESCAPE + typed[0][1:], value
            )
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _message(self, message: Message) -> Message:
        calls = tuple(
            Call(*map(self._escaped, (call.name, call.arguments, call.text, call.id))) for call in message.calls
        )
        texts = {name: self._escaped(getattr(message, name)) for name in ("content", "reasoning", "extra")}
        return replace(message, inline=self._escaped(message.inline, _REASONING_TAGS), calls=calls, **texts)

    def escaped(self, chat: Conversation) -> Conversation:
        return replace(chat, messages=list(map(self._message, chat.messages)), tools=self._escaped(chat.tools))

    def encode(self, texts: list[str]) -> list[list[int]]:
        plain = iter(encode(self._tokenizer, [text for text in texts if ESCAPE not in text]))
        return [self._encode_escaped(text) if ESCAPE in text else next(plain) for text in texts]

    def _encode_escaped(self, text: str) -> list[int]:
        tokens: list[int] = []
        for number, piece in enumerate(self._real.split(text)):
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            tokens += (
                [self._ids[piece]] if number % 2 else self._tokenizer(piece.replace(ESCAPE, ""), **options)["input_ids"]
            )
        return tokens
