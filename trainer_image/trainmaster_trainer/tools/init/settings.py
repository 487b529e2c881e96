"""First settings for a data set of this size, and scores that suit its answers."""

import contextlib
import re
import statistics
from collections.abc import Sequence

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure
from trainmaster_trainer.data.chats.conversations import Conversation
from trainmaster_trainer.data.formats import Completion, Style, read_row, tell_format
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.functions.metrics import score, without_reasoning

_HELD_OUT = 500  # rows, which tell scores about four points apart
_SHORT_ANSWER = 50  # characters


def held_out_share(examples: int) -> float:
    return min(0.1, float(f"{_HELD_OUT / examples:.1g}"))


def length_of_run(examples: int) -> Json:
    """Few rows in batches of 32 would give a handful of steps, which teach nothing."""
    if examples >= 10_000:
        return {"epochs": 1}
    return {"epochs": 3 if examples < 1000 else 2, "globalBatchSize": 8 if examples < 1000 else 16}


def window_for(characters: int) -> int:
    """The tokens in an example of pre-training: few enough that the text gives a hundred examples."""
    return min(2048, max(16, 1 << max(0, (characters // 400).bit_length() - 1)))


def _last_answers(rows: Sequence[Row]) -> tuple[list[str], bool]:
    """And whether many of the rows call a tool."""
    answers, calls = [], 0
    for row in rows:
        with contextlib.suppress(Failure):  # the trial of the manifest names a broken row
            read = read_row(row, tell_format(row), Style(has_template=True))
            if isinstance(read, Conversation):
                calls += any(each.calls for each in read.messages)
                answers += [each.content for each in read.messages if each.is_trained][-1:]
            elif isinstance(read, Completion) and read.prompt:
                answers.append(read.completion)
    return list(filter(None, map(without_reasoning, answers))), 2 * calls > len(rows)


def answer_metrics(rows: Sequence[Row]) -> list[str]:
    answers, has_calls = _last_answers(rows)
    if has_calls or not answers:
        return ["toolCall"] * has_calls

    def mostly(pattern: str) -> bool:
        return sum(bool(re.search(pattern, each)) for each in answers) >= 0.9 * len(answers)

    if all(re.fullmatch(r"\W*[A-J]\W*", each) for each in answers):
        return ["choice"]
    if mostly(r"\A[{\[]") and statistics.fmean(score("validJson", each, [each], False) for each in answers) >= 90:
        return ["exactMatch", "f1", "validJson"]
    if mostly(r"\\boxed\{|####\s*-?[\d.,]+\Z"):
        return ["math"]
    return ["exactMatch", "f1"] if statistics.median(map(len, answers)) <= _SHORT_ANSWER else ["rougeL", "f1"]
