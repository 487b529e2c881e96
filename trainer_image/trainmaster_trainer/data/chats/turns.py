"""What a model meets and writes at inference in one assistant turn: the prompt, and the rest up to its stop token."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainmaster.api.base import Json
from trainmaster_trainer.data.chats import marks
from trainmaster_trainer.data.chats.conversations import Message
from trainmaster_trainer.data.chats.forms import Form
from trainmaster_trainer.data.chats.stops import Stops
from trainmaster_trainer.data.chats.template import TemplateRefusal, render
from trainmaster_trainer.models.images.processor import ImageLayout

_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")


class Turn(NamedTuple):
    prompt: str
    written: str
    note: str | None = None


@dataclass(frozen=True)
class Renderer:
    """A template, with one chat's tools and options."""

    template: str
    tools: list[Json] | None
    variables: Json
    form: Form
    stops: Stops
    image_token: str = ""  # what the template writes for an image
    images: Mapping[int, ImageLayout] = field(default_factory=dict)

    def text(self, messages: list[Message], generation_prompt: bool) -> str:
        """Without a generation prompt, the last message is the one that is being written."""
        last = len(messages) - 1 if not generation_prompt else None
        given = [self.form.message(message, number == last) for number, message in enumerate(messages)]
        text = render(self.template, given, self.tools, self.form.options(self.variables), generation_prompt)
        return (self._with_images(text, messages) if self.images else text).replace(marks.HIDE, "")

    def _with_images(self, text: str, messages: list[Message]) -> str:
        keys, (first, *rest) = marks.image_keys(*(each.content for each in messages)), text.split(self.image_token)
        if len(keys) != len(rest):
            raise TemplateRefusal(f"writes {self.image_token} {len(rest)} times for {len(keys)} images")
        return first + "".join(self.images[key].text + piece for key, piece in zip(keys, rest, strict=True))

    def prompt(self, messages: list[Message]) -> str:
        return marks.unmasked(self.text(messages, True)) + self.stops.opening

    def turn(self, earlier: list[Message], message: Message) -> Turn:
        earlier = [
            replace(each, content=marks.unmasked(each.content), inline=each.inline and marks.unmasked(each.inline))
            if marks.MASK_START in (each.inline or each.content)
            else each
            for each in earlier
        ]
        prompt, whole = self.prompt(earlier), self.text([*earlier, message], False)
        written, note = (whole[len(prompt) :], None) if whole.startswith(prompt) else self._aligned(earlier, message)
        return Turn(prompt, self.stops.through_the_stop(written, bool(message.calls)), note)

    def _aligned(self, earlier: list[Message], message: Message) -> tuple[str, str | None]:
        """For a template whose finished turn does not begin with its own generation prompt."""
        anchored = [
            *earlier[:-1],
            replace(earlier[-1], content=earlier[-1].content.rstrip() + marks.ANCHOR, inline=None),
        ]
        texts = self.prompt(anchored), self.text([*anchored, message], False)
        if not all(marks.ANCHOR in text for text in texts):
            raise TemplateRefusal(f"leaves out the {earlier[-1].role} message before an assistant's turn")
        opening, whole = (text.rpartition(marks.ANCHOR)[2] for text in texts)
        common = os.path.commonprefix([opening, whole])  # noqa: RUF071
        shared = len(common if common == opening else _UNFINISHED_TAG.sub("", common))
        written = whole[shared:]
        if not opening.rstrip().endswith("<think>"):
            if message.reasoning and opening[shared:].strip():
                raise TemplateRefusal("has a generation prompt that leaves no room for reasoning; turn thinking on")
            return written, None
        if "</think>" in written:
            return (
                written.partition("<think>")[2] if "<think>" in written.rpartition("</think>")[0] else written
            ), None
        closing = "\n</think>\n\n" if opening.endswith("\n") else "</think>"
        return closing + written, "the generation prompt opens reasoning that a turn lacks, so it is closed at once"
