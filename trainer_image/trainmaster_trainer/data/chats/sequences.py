"""Joins a chat's turns into sequences: one for as long as each prompt goes on from the turn before it."""

import re
from typing import NamedTuple

from trainmaster_trainer.data.chats import marks
from trainmaster_trainer.data.chats.accounting import windows
from trainmaster_trainer.data.chats.conversations import Message
from trainmaster_trainer.data.chats.turns import Renderer, Turn

_FEW_TURNS = 8
_MASKED = re.compile(f"{marks.MASK_START}|{marks.MASK_END}")


class Segment(NamedTuple):
    text: str
    is_trained: bool


def _segments(context: str, written: str, is_trained: bool = True) -> list[Segment]:
    pieces = (Segment(text, is_trained and number % 2 == 0) for number, text in enumerate(_MASKED.split(written)))
    return [segment for segment in (Segment(context, False), *pieces) if segment.text]


def sequences_of(renderer: Renderer, messages: list[Message]) -> tuple[list[list[Segment]], dict[int, Turn]]:
    """With what is written in each trained turn. The last message is one of those."""
    trained = [number for number, message in enumerate(messages) if message.is_trained]
    if len(trained) > _FEW_TURNS and (joined := _from_windows(renderer, messages)):
        return joined
    sequences: list[list[Segment]] = []
    so_far, turns = "", {}
    for number in trained:
        turn = renderer.turn(messages[:number], messages[number])
        if not (sequences and turn.prompt.startswith(so_far)):
            sequences.append([])
            so_far = ""
        sequences[-1] += _segments(turn.prompt[len(so_far) :], turn.written)
        so_far, turns[number] = turn.prompt + marks.unmasked(turn.written), turn._replace(prompt="")
    return sequences, turns


def _from_windows(renderer: Renderer, messages: list[Message]) -> tuple[list[list[Segment]], dict[int, Turn]] | None:
    """In linear time, from each turn's neighbours alone. None unless that gives the last turn's true prompt."""
    segments: list[Segment] = []
    turns: dict[int, Turn] = {}
    opening = next(number for number, message in enumerate(messages) if message.role == "assistant")
    for places in windows(messages) if opening else ():
        *earlier, message = (messages[place] for place in places)
        turn, known = renderer.turn(earlier, message), ""
        if len(earlier) > opening:
            previous = renderer.turn(earlier[:opening], earlier[opening])
            known = previous.prompt + marks.unmasked(previous.written)
        if not turn.prompt.startswith(known):
            return None
        if places[-1] == len(messages) - 1:
            prompt = "".join(segment.text for segment in segments) + turn.prompt[len(known) :]
            if prompt != renderer.prompt(messages[:-1]):
                return None
        segments += _segments(turn.prompt[len(known) :], turn.written, message.is_trained)
        turns |= {places[-1]: turn._replace(prompt="")} if message.is_trained else {}
    return ([segments], turns) if segments else None
