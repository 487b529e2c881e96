"""Turns conversations into tokens, with the mask that the template implies."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure
from trainmaster_trainer.data.chats import marks
from trainmaster_trainer.data.chats.accounting import check_window, shape_of, windows
from trainmaster_trainer.data.chats.control import ControlTokens
from trainmaster_trainer.data.chats.conversations import Call, Conversation, Message
from trainmaster_trainer.data.chats.forms import Form, candidate_forms
from trainmaster_trainer.data.chats.sequences import Segment, sequences_of
from trainmaster_trainer.data.chats.stops import Stops, any_of
from trainmaster_trainer.data.chats.template import TemplateRefusal, template_text
from trainmaster_trainer.data.chats.turns import Renderer
from trainmaster_trainer.data.images.tokens import with_keys
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.data.tokenizing import clipped
from trainmaster_trainer.models.description import ModelDescription

_TAIL = 48  # characters before a segment that can affect its first token
THINKING_TURNED_ON = "chats with reasoning are rendered with the template's thinking turned on"


class ChatTokenizer:
    def __init__(self, model: ModelDescription) -> None:
        self._model, self._tokenizer = model, model.require_tokenizer()
        self._control, self._specials = ControlTokens(self._tokenizer), self._tokenizer.special_tokens_map
        added = {number: token.content for number, token in self._tokenizer.added_tokens_decoder.items()}
        self._added = any_of(added.values())
        self._own_stops = [added[number] for number in model.stop_tokens if number in added]
        unwritten = self._tokenizer.eos_token if model.image_processor else None  # as by LLaVA's template
        self._stops = functools.cache(lambda template, parts: Stops(self._own_stops, last_resort=unwritten))
        self._verdicts: dict[object, tuple[int, str] | TemplateRefusal | None] = {}

    def forget(self) -> None:
        """What earlier chats have taught, so that a block of rows gives the same tokens whoever takes it."""
        self._stops.cache_clear()
        self._verdicts.clear()

    def _renderer(self, chat: Conversation, form: Form) -> Renderer:
        template = template_text(self._tokenizer, bool(chat.tools))
        variables = self._specials | self._model.template_options | chat.options
        renderer = Renderer(template, chat.tools, variables, form, self._stops(template, form.content_as_parts))
        for is_call in (False, True)[: 1 + any(message.calls for message in chat.messages)]:
            renderer.stops.learn(renderer.text, self._added, is_call)
        return renderer

    def _fitting_renderer(self, chat: Conversation) -> Renderer:
        """In the first form in which the template shows all of the chat."""
        refusals, options = [], json.dumps(chat.options, sort_keys=True, default=str)
        shapes = {
            shape_of([chat.messages[place] for place in places]): places
            for places in windows(chat.messages)
            if places[-1]
        }
        for form in candidate_forms(chat, template_text(self._tokenizer, bool(chat.tools))):
            try:
                renderer = self._renderer(chat, form)
                for shape, places in shapes.items():
                    self._check(renderer, chat, places, (shape, form, options, bool(chat.tools)))
                return renderer
            except TemplateRefusal as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _with_images(self, row: Row, renderer: Renderer) -> Renderer:
        processor = self._model.image_processor
        return (
            replace(renderer, image_token=processor.token, images=row.images) if row.images and processor else renderer
        )

    def _check(self, renderer: Renderer, chat: Conversation, places: list[int], key: object) -> None:
        if key not in self._verdicts:
            try:
                self._verdicts[key] = check_window(renderer, [chat.messages[place] for place in places])
            except TemplateRefusal as refusal:
                self._verdicts[key] = refusal
        if isinstance(verdict := self._verdicts[key], tuple):
            place, what = verdict
            raise TemplateRefusal(f"leaves out the {what}" + (f" of turn {places[place] + 1}" if place >= 0 else ""))
        if verdict:
            raise TemplateRefusal(str(verdict))

    def _escaped(self, chat: Conversation) -> Conversation:
        return chat if self._model.reads_control_tokens else self._control.escaped(chat)

    def _what_can_fit(self, row: Row, chat: Conversation) -> tuple[Conversation, bool]:
        """Up to the last trained turn that may begin within the sequence, and whether any is left out."""
        ends = [number + 1 for number, message in enumerate(chat.messages) if message.is_trained]
        if chat.length + len(chat.messages) > 2 * self._model.sequence_length:
            # A template adds at least a token to each message, and may drop all reasoning.
            text = " ".join(message.content for message in chat.messages)
            room = len(clipped(self._tokenizer, row, text, self._model.sequence_length))
            starts = itertools.accumulate((len(message.content) + 1 for message in chat.messages), initial=0)
            most = min(sum(start <= room for start in starts), self._model.sequence_length)
            fitting = [end for end in ends if end <= most] or ends[:1]
            return replace(chat, messages=chat.messages[: fitting[-1]]), len(fitting) < len(ends)
        return replace(chat, messages=chat.messages[: ends[-1]]), False

    def _sequences(self, row: Row, chat: Conversation) -> list[list[Segment]]:
        if chat.messages[0].is_trained:
            row.note("a chat opens with the assistant's turn, which no prompt leads to, so that turn is not trained")
            chat = replace(chat, messages=[replace(chat.messages[0], is_trained=False), *chat.messages[1:]])
        if not any(message.is_trained for message in chat.messages):
            return []
        if any(marks.IMAGE in message.content for message in chat.messages if message.role == "assistant"):
            raise row.error("an image is in an assistant's turn, which the model cannot write. Move it to the user's.")
        chat, is_cut = self._what_can_fit(row, chat)
        renderer = self._with_images(row, self._fitting_renderer(chat := self._escaped(chat)))
        sequences, turns = sequences_of(renderer, chat.messages)
        for number, turn in turns.items():
            # Beyond the chat's shape, a template may react to what a message says.
            if (
                "".join(chat.messages[number].content.split()) not in "".join(turn.written.split())
                and not chat.messages[number].calls
            ):
                raise TemplateRefusal(f"changes or cuts the text of turn {number + 1}")
        for note in {turn.note for turn in turns.values() if turn.note} | _notes(
            renderer, self._model.template_options | chat.options
        ):
            row.note(note)
        # The turns that were never rendered must still count against the limit.
        return sequences + [[Segment(" x" * (self._model.sequence_length + 1), False)]] * is_cut

    def tokenize(self, chats: list[tuple[Row, Conversation]]) -> Iterator[list[Tokenized]]:
        """For each chat its sequences, each cut somewhere past the sequence length."""
        rendered = []
        for row, chat in chats:
            with _named(row):
                rendered.append([self._clipped(row, segments) for segments in self._sequences(row, chat)])
        encoded = iter(self._control.encode([text for chat in rendered for each in chat for text in _texts(each)]))
        for chat_sequences in rendered:
            yield [self._joined(segments, encoded) for segments in chat_sequences]

    def _clipped(self, row: Row, segments: list[Segment]) -> list[Segment]:
        room = len(clipped(self._tokenizer, row, "".join(each.text for each in segments), self._model.sequence_length))
        starts = itertools.accumulate((len(each.text) for each in segments), initial=0)
        return [
            each._replace(text=each.text[: room - start])
            for each, start in zip(segments, starts, strict=False)
            if start < room
        ]

    def _joined(self, segments: list[Segment], encoded: Iterator[list[int]]) -> Tokenized:
        """A prompt keeps the tokens that it has alone, as at inference, even where it would merge with the answer."""
        tokens, trained = list[int](), list[bool]()
        for segment in segments:
            before, both = next(encoded), next(encoded)
            if both[: len(before)] != before:  # after a special token nothing merges, and no space is put in
                before, both = self._control.encode([self._own_stops[0], self._own_stops[0] + segment.text])
            tokens += both[len(before) :]
            trained += [segment.is_trained] * (len(both) - len(before))
        return Tokenized(tokens, trained)

    def prompt(self, row: Row, chat: Conversation) -> list[int]:
        """What the model is given to answer this chat."""
        chat = self._escaped(chat)
        with _named(row):
            renderer = self._fitting_renderer(replace(chat, messages=[*chat.messages, Message("assistant", "a")]))
            (tokens,) = self._control.encode([self._with_images(row, renderer).prompt(chat.messages)])
        return with_keys(row, tokens, [each.content for each in chat.messages], self._model.image_processor)

    def whole(self, row: Row, chat: Conversation, most: int) -> list[int]:
        """All that the template writes for it, also after the last stop token. It is cut somewhere past `most`."""
        chat = self._escaped(chat)
        with _named(row):
            text = marks.unmasked(self._fitting_renderer(chat).text(chat.messages, False))
        return self._control.encode([clipped(self._tokenizer, row, text, most)])[0]

    def missing_generation_prompt(self) -> str:
        """What opens an assistant's turn, if the template does not write that when it is asked to."""
        with contextlib.suppress(Failure, TemplateRefusal):
            chat = Conversation([Message("user", "a"), Message("assistant", "a")], None, {})
            return self._fitting_renderer(chat).stops.opening
        return ""

    def stop_tokens(self) -> list[int]:
        """Those that the template ends an answer and a call in. None of either if it cannot render one."""
        found = []
        for turn in (Message("assistant", "a"), Message("assistant", "", calls=(Call("f", {}, "{}", "call00001"),))):
            with contextlib.suppress(Failure, TemplateRefusal):
                stops = self._fitting_renderer(Conversation([Message("user", "a"), turn], None, {})).stops
                found.append(self._tokenizer.convert_tokens_to_ids(stops.endings[bool(turn.calls)]))
        return found


def answer_stops(model: ModelDescription) -> list[int]:
    """Every token that ends an answer."""
    return list(dict.fromkeys([*model.stop_tokens, *ChatTokenizer(model).stop_tokens()]))


@contextlib.contextmanager
def _named(row: Row) -> Iterator[None]:
    try:
        yield
    except TemplateRefusal as refusal:
        raise row.error(
            f"the chat template {refusal}. Mend the row, or set data.chatTemplate or data.formatOptions."
        ) from refusal


def _texts(segments: list[Segment]) -> Iterator[str]:
    """For each segment, the end of the text before it, alone and with the segment."""
    tail = ""
    for segment in segments:
        yield from (tail, tail + segment.text)
        tail += segment.text
        tail = tail if marks.ESCAPE[0] in tail[-_TAIL - 2 : -_TAIL + 2] else tail[-_TAIL:]  # a mark is never cut


def _notes(renderer: Renderer, options: Json) -> set[str]:
    notes = {f"the chat template has no option {name[:64]}" for name in options if name not in renderer.template}
    if renderer.form.turns_thinking_on:
        notes.add(THINKING_TURNED_ON)
    return notes
