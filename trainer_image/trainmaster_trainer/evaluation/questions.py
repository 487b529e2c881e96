"""What the model is asked of held-out rows, and in which batches."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.evaluation import Generate
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.chats.tokenizer import answer_stops
from trainmaster_trainer.data.examples import IGNORED, REJECTED, Dataset, Example, Group
from trainmaster_trainer.data.order import set_names
from trainmaster_trainer.functions.metrics import problem_with_reference, tool_calls, without_reasoning
from trainmaster_trainer.models.description import ModelDescription, position_limit

_LEAST_NEW_TOKENS = 128


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    right: tuple[str, ...]
    most_tokens: int
    row: int = 0  # among the rows that are asked anything
    set_name: str = ""
    record: Json | None = None  # what a function is told of the row


@dataclass(frozen=True)
class Questions:
    asked: list[Question]
    most_tokens: int
    stops: list[int]

    @property
    def last_of_rows(self) -> list[int]:
        """The number of each row's last question."""
        return list({question.row: number for number, question in enumerate(self.asked)}.values())


def _answers(group: Group, model: ModelDescription, stops: list[int]) -> Iterator[tuple[Example, np.ndarray]]:
    """The places of a row's answers, and of a pair the chosen ones. Plain text has no prompt, and so none."""
    for example in (each for each in group if each.label != REJECTED):
        places = np.flatnonzero(example.targets != IGNORED)
        for answer in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            is_cut = len(answer) and answer[-1] + 2 >= model.length_limit and example.targets[answer[-1]] not in stops
            if len(answer) and answer[0] and not is_cut:
                yield example, answer


def questions_of(dataset: Dataset, model: ModelDescription, settings: Generate, trained_tokens: int) -> Questions:
    """Each row's last answer, or for toolCall all. A prompt is exactly the tokens that training has before it."""
    stops = answer_stops(model)
    turns = slice(None) if "toolCall" in settings.metrics else slice(-1, None)
    every = [list(_answers(dataset.group(index, 0), model, stops))[turns] for index in range(len(dataset))]
    rows, names = list(filter(None, every)), list(itertools.compress(set_names(dataset), every))
    longest = max((len(answer) for own in rows for _, answer in own), default=0)
    most, found = settings.max_new_tokens or trained_tokens or max(_LEAST_NEW_TOKENS, longest * 3 // 2), []
    for row, (example, answer) in ((row, each) for row, own in enumerate(rows) for each in own):
        prompt, tokens = example.tokens[: answer[0] + 1].tolist(), example.targets[answer].tolist()
        text = model.tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens).strip()
        allowed = max(1, min(most, position_limit(model.text_config) - len(prompt)))
        found.append(Question(prompt, example.answers or (text,), allowed, row, names[row], example.row))
    return Questions(found, most, stops)


def check_questions(questions: Questions, settings: Generate) -> None:
    if not questions.asked:
        problem = "no held-out row has both a prompt and a whole answer. Leave it out"
    elif "toolCall" in settings.metrics and not any(
        tool_calls(without_reasoning(each.right[0])) for each in questions.asked
    ):
        problem = "none of the held-out rows has a call. Hold more out, or take toolCall out of its metrics"
    else:
        found = (problem_with_reference(name, each.right) for name in settings.metrics for each in questions.asked)
        problem = next(filter(None, found), "").rstrip(".")
    if problem:
        raise Failure(Reason.BAD_DATA, f"spec.evaluation.generate: {problem}.")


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
