"""What the model is asked of held-out rows, and in which batches."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainmaster_trainer.data.examples import IGNORED, REJECTED, Dataset, Example
from trainmaster_trainer.models.description import ModelDescription


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    right: tuple[str, ...]
    most_tokens: int


def _last_answers(dataset: Dataset) -> Iterator[tuple[Example, np.ndarray]]:
    """The places of each row's last answer, and of a pair the chosen one. Plain text has no prompt, and so none."""
    for index in range(len(dataset)):
        example = [each for each in dataset.group(index, 0) if each.label != REJECTED][-1]
        places = np.flatnonzero(example.targets != IGNORED)
        answer = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)[-1]
        if len(answer) and answer[0]:
            yield example, answer


def longest_answer(dataset: Dataset) -> int:
    return max((len(answer) for _, answer in _last_answers(dataset)), default=0)


def questions_of(dataset: Dataset, model: ModelDescription, stops: list[int], most_tokens: int) -> list[Question]:
    """Each prompt is exactly the tokens that training has before the answer."""
    limit, found = getattr(model.text_config, "max_position_embeddings", None), []
    for example, answer in _last_answers(dataset):
        prompt, tokens = example.tokens[: answer[0] + 1].tolist(), example.targets[answer].tolist()
        text = model.tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens).strip()
        allowed = max(1, min(most_tokens, (limit or 1 << 30) - len(prompt)))
        found.append(Question(prompt, example.answers or (text,), allowed))
    return found


def batches_of(questions: list[Question], numbers: range, most_rows: int, most_tokens: int) -> list[list[int]]:
    """Of like lengths, so that little is padding."""
    batches: list[list[int]] = []
    ordered = sorted(numbers, key=lambda number: len(questions[number].prompt))
    for allowed, group in itertools.groupby(ordered, key=lambda number: questions[number].most_tokens):
        batches.append([])
        for number in group:
            rows = len(batches[-1]) + 1
            if rows > 1 and (rows > most_rows or rows * (len(questions[number].prompt) + allowed) > most_tokens):
                batches.append([])
            batches[-1].append(number)
    return batches
