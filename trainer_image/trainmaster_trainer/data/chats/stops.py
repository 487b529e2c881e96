"""Finds the token at which generation stops after an answer, and after a tool call."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.chats.conversations import Call, Message
from trainmaster_trainer.data.chats.template import TemplateRefusal

Render = Callable[[list[Message], bool], str]
_QUESTION, _ANSWER, _NEXT = "Zq0question", "Zq0answer", "Zq0next"
_ID = "call00001"


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


@dataclass
class Stops:
    """The model's own stop tokens count first. If a turn ends in none of them, its closing token becomes one."""

    spellings: list[str]
    endings: dict[bool, str] = field(default_factory=dict)  # by whether the turn is a call: the stop that it ends in
    # Where the next role's opening token is the stop, the template does not write it after a last turn.
    appended: dict[bool, str] = field(default_factory=dict)
    trailers: set[str] = field(default_factory=lambda: {""})  # what the template writes after a stop
    opening: str = ""  # of an assistant's turn, if the template has no generation prompt
    last_resort: str | None = None  # to end a turn with, if the template writes no stop at all

    def learn(self, render: Render, added: re.Pattern[str], is_call: bool) -> None:
        if is_call in self.endings:
            return
        user = Message("user", _QUESTION)
        call = Call("f", {"a": _ANSWER}, f'{{"a": "{_ANSWER}"}}', _ID)
        turn = Message("assistant", "", calls=(call,)) if is_call else Message("assistant", _ANSWER)
        prompt, whole = render([user], True), render([user, turn], False)
        before, found, closing = whole.rpartition(_ANSWER)
        if not found:
            raise TemplateRefusal("leaves out tool calls" if is_call else "leaves out the assistant's turns")
        if (
            not is_call
            and prompt == render([user], False)
            and before.startswith(prompt)
            and before[len(prompt) :].strip()
        ):
            self.opening = before[len(prompt) :].rstrip(" ")
        # Some templates end in a generation prompt whether or not they are asked for one.
        after_question = prompt.rpartition(_QUESTION)[2]
        if len(tokens := list(added.finditer(after_question))) > 1 and closing.endswith(
            after_question[tokens[0].end() :]
        ):
            self.trailers.add(after_question[tokens[0].end() :].strip())
            closing = closing.removesuffix(after_question[tokens[0].end() :])
        stop = any_of(self.spellings).search(closing)
        closers = list(added.finditer(closing))
        if not stop and (
            self.appended.get(False)
            if is_call
            else not closers or self._next_role(render, added, [user, turn], closing, True)
        ):
            if text := self._next_role(render, added, [user, turn], closing, False):
                self.appended[is_call], self.endings[is_call] = text, text.strip()
        elif stop := stop or next((each for each in closers[-1:] if not closing[each.end() :].strip()), None):
            self.endings[is_call] = stop[0]
            self.trailers.add(closing[stop.end() :].strip())
        if is_call not in self.endings and self.last_resort and not closing.strip():
            self.appended[is_call] = self.endings[is_call] = self.last_resort
        if is_call not in self.endings:
            raise Failure(
                Reason.INVALID_SPEC,
                "spec.data.chatTemplate: no special token follows an assistant's turn, so the model could not "
                "learn to stop. Put {{ eos_token }} after each.",
            )
        self.spellings = list(dict.fromkeys([*self.spellings, self.endings[is_call]]))

    def _next_role(
        self, render: Render, added: re.Pattern[str], chat: list[Message], closing: str, only_stops: bool
    ) -> str:
        """The token that opens the next message, with any white space before it."""
        following = (
            Message("tool", _NEXT, extra={"tool_call_id": _ID, "name": "f"})
            if chat[-1].calls
            else Message("user", _NEXT)
        )
        between = render([*chat, following], False).rpartition(_ANSWER)[2]
        between = between[len(os.path.commonprefix([between, closing])) :]  # noqa: RUF071
        token = added.search(between)
        is_first = token and not between[: token.start()].strip()
        return between[: token.end()] if token and is_first and (token[0] in self.spellings or not only_stops) else ""

    def through_the_stop(self, written: str, is_call: bool) -> str:
        """`written`: all that the template has after a turn's prompt."""
        if self.appended.get(is_call):
            return (written.rstrip() if self.appended[is_call] == self.last_resort else written) + self.appended[
                is_call
            ]
        found = list(any_of(self.spellings).finditer(written))
        stop = next(
            (each for each in found if written[each.end() :].strip() in self.trailers), found[-1] if found else None
        )
        if stop is None:
            raise TemplateRefusal("ends a turn without a stop token")
        return written[: stop.end()]
