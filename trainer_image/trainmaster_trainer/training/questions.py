"""What the model is asked of held-out rows, and in which batches."""

import itertools
from dataclasses import dataclass

import numpy as np

from trainmaster_trainer.data.examples import IGNORED, REJECTED, Dataset
from trainmaster_trainer.models.description import ModelDescription


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    right: tuple[str, ...]
    most_tokens: int


def questions_of(dataset: Dataset, model: ModelDescription, stops: list[int], most_tokens: int) -> list[Question]:
    """Each row's last answer, and of a pair the chosen one, after exactly the tokens that training has before it."""
    limit, found = getattr(model.text_config, "max_position_embeddings", None), []
    for index in range(len(dataset)):
        example = [each for each in dataset.group(index, 0) if each.label != REJECTED][-1]
        places = np.flatnonzero(example.targets != IGNORED)
        answer = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)[-1]
        if len(answer) and answer[0]:  # plain text has no prompt
            prompt, tokens = example.tokens[: answer[0] + 1].tolist(), example.targets[answer].tolist()
            text = model.tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens).strip()
            found.append(
                Question(prompt, example.answers or (text,), max(1, min(most_tokens, (limit or 1 << 30) - len(prompt))))
            )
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
