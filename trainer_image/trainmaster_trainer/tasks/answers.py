"""Tokenizes prompts with their answers, as plain text or as chats."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainmaster_trainer.data.chats.conversations import Conversation
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.formats import Completion
from trainmaster_trainer.data.images.tokens import expanded, keyed
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.data.tokenizing import (
    check_vocabulary,
    clipped,
    encode,
    in_chunks,
    opening_tokens,
    without_space_after,
)
from trainmaster_trainer.models.description import ModelDescription

Answer = Completion | Conversation | Tokenized


def tokenize_completions(tokenizer: Any, rows: list[Completion], stops: list[int]) -> Iterator[Tokenized]:
    opening, endings = opening_tokens(tokenizer), tuple(filter(None, tokenizer.convert_ids_to_tokens(stops)))
    rows = [Completion(row.prompt, without_space_after(endings, row.completion)) for row in rows]
    prompts = encode(tokenizer, [row.prompt for row in rows])
    wholes = encode(tokenizer, [row.prompt + row.completion for row in rows])
    for row, prompt, whole in zip(rows, prompts, wholes, strict=True):
        # Alone, a completion may gain a leading space; joined, it may merge with the prompt's last token.
        # In use the prompt is tokenized by itself, so that is what must be kept.
        completion = whole[len(prompt) :] if whole[: len(prompt)] == prompt else encode(tokenizer, [row.completion])[0]
        if (prompt or completion)[:1] != opening:
            prompt = opening + prompt
        if not set(completion[-1:]) & set(stops):
            completion = [*completion, tokenizer.eos_token_id]
        yield Tokenized(prompt + completion, [False] * len(prompt) + [True] * len(completion))


def _texts(answer: Answer) -> list[str]:
    if isinstance(answer, Conversation):
        return [message.content for message in answer.messages]
    return [answer.prompt, answer.completion] if isinstance(answer, Completion) else []


class AnswerTokenizer:
    def __init__(self, model: ModelDescription, length: int) -> None:
        """Rows are tokenized to somewhere past `length`."""
        self._tokenizer, self._length = model.require_eos(), length
        self._chats = ChatTokenizer(replace(model, sequence_length=length))
        self._images = model.image_processor
        self._vocabulary = model.text_config.vocab_size
        # A config may name an ordinary token, or one that the tokenizer lacks.
        special = {self._tokenizer.eos_token_id, *self._tokenizer.added_tokens_decoder}
        self._stops = [token for token in model.stop_tokens if token in special]

    def tokenize(self, rows: Iterable[tuple[Row, Sequence[Answer]]]) -> Iterator[tuple[Row, list[list[Tokenized]]]]:
        """For each row, the sequences of each of its answers."""
        self._chats.forget()
        for chunk in in_chunks(rows, lambda item: sum(answer.length for answer in item[1])):
            answers = [(row, answer) for row, answers in chunk for answer in answers]
            texts = [self._clipped(row, each) for row, each in answers if isinstance(each, Completion)]
            plain = tokenize_completions(self._tokenizer, texts, self._stops)
            chats = self._chats.tokenize([(row, each) for row, each in answers if isinstance(each, Conversation)])
            for row, own in chunk:
                found = [
                    next(chats)
                    if isinstance(each, Conversation)
                    else [next(plain) if isinstance(each, Completion) else each]
                    for each in own
                ]
                if row.images:
                    pairs = zip(found, map(_texts, own), strict=True)
                    found = [
                        [keyed(row, each, texts, self._images) for each in sequences] for sequences, texts in pairs
                    ]
                for sequence in (sequence for sequences in found for sequence in sequences):
                    check_vocabulary(row, sequence.tokens, self._vocabulary)
                yield row, found

    def _clipped(self, row: Row, answer: Completion) -> Completion:
        answer = Completion(*(expanded(row, text, self._images) for text in (answer.prompt, answer.completion)))
        if answer.length <= self._length:
            return answer
        return Completion(
            *(clipped(self._tokenizer, row, text, self._length) for text in (answer.prompt, answer.completion))
        )
