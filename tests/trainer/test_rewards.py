"""Our metrics as rewards, users' functions in their workers, and the rows that they are given."""

import re

import pytest

from tests.support.chats import PLAIN_TEMPLATE
from tests.support.jobs import write_rows
from tests.support.training import grpo, reward
from trainmaster.api.reasons import Failure
from trainmaster_trainer.functions.metrics import score
from trainmaster_trainer.functions.pool import FunctionPool, call_for
from trainmaster_trainer.functions.source import FunctionSource

MATH = [
    ("So the answer is \\boxed{\\frac{1}{2}}.", "0.5", 100),
    ("She earns $18 a day.\n#### 18", "16 - 3 - 4 = 9 eggs, so 9 * 2 = 18 dollars.\n#### 18", 100),
    ("1,000", "1000", 100),
    ("The answer is -4.", "4", 0),
    ("\\sqrt{4}", "2", 100),
    ("$x^2 + 2x + 1$", "(x+1)^2", 100),
    ("<think>It may be 4", "4", 0),
    ("<think>3?</think> It is 4.", "4", 100),
    ("", "4", 0),
]
CHOICE = [
    *((text, "B", 100) for text in ("B", "(b)", "B. Paris", "**B**", "The answer is (B).", "\\boxed{B}", "B) Paris")),
    ("A city, I think. Answer: B", "B) Paris", 100),
    ("The answer is A. No, the correct answer is B", "B", 100),
    *(
        (text, "A", 0)
        for text in ("A or B", "The answer is A or B.", "A city", "The answer is A city", "A. x\nB. y", "")
    ),
]


@pytest.mark.parametrize(
    ("metric", "answer", "right", "points"),
    [("math", *each) for each in MATH] + [("choice", *each) for each in CHOICE],
)
def test_math_and_choice(metric, answer, right, points):
    assert score(metric, answer, [right], False) == points


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("not_a_number", "returned nan"),
        ("text", "returned '1'"),
        ("one_number", "returned a float for 2 completions"),
        ("too_few", "returned 1 values for 2 completions"),
        ("hangs", "did not return within 1s. Mend it, or raise grpo.rewardTimeout"),
        ("exits", "ended its process, with status 3"),
        ("needs_a_column", "needs solution, which no row has. It can be given: "),
        ("vowel", "is not in rewards.py, which has: vowels, "),
    ],
)
def test_a_fault_of_a_function_is_never_a_reward(name, problem):
    pool = FunctionPool(FunctionSource.find("field", reward(name)["function"], {}), 1, 1, "grpo.rewardTimeout")
    with pytest.raises(Failure, match=re.escape(f"spec.field: for the answers to rows.csv, line 7, {name} {problem}")):
        pool.map([call_for({"prompt": "p", "origin": "rows.csv, line 7"}, ["a", "b"], [[1], [2]], [])])


@pytest.mark.parametrize(
    ("text", "problem"), [(None, "own.py does not exist"), ("def f(:", "own.py, line 1: invalid syntax")]
)
def test_a_file_that_cannot_run_is_refused_unread(tmp_path, text, problem):
    if text:
        (tmp_path / "own.py").write_text(text)
    with pytest.raises(Failure, match=problem):
        FunctionSource.find("field", f"{tmp_path}/own.py:f", {})


CHAT = [{"role": "user", "content": "2+2?"}]
AS_CHAT = "user: 2+2?<|endoftext|>assistant: "


@pytest.mark.parametrize(
    ("row", "prompt", "reference"),
    [
        ({"prompt": "2+2?", "answer": 4}, "2+2?", "4"),
        ({"prompt": "2+2?", "completion": 0}, "2+2?", "0"),
        ({"Prompt": "2+2?", "Ground Truth": "4"}, "2+2?", "4"),
        ({"prompt": CHAT, "solution": "4"}, AS_CHAT, "4"),
        ({"messages": CHAT, "answer": "4"}, AS_CHAT, "4"),
        ({"messages": [*CHAT, {"role": "assistant", "content": "4"}]}, AS_CHAT, "4"),
        ({"prompt": CHAT, "completion": [{"role": "assistant", "content": "4"}]}, AS_CHAT, "4"),
        ({"context": "c", "question": "q", "answers": ["4"]}, "Context: c Question: q Answer:", "4"),
    ],
)
def test_a_rows_prompt_and_reference(preview, row, prompt, reference):
    data = {"train": [{"source": write_rows(preview.folder / "rows.jsonl", [row])}], "chatTemplate": PLAIN_TEMPLATE}
    (example,) = preview(**grpo({"metric": "exactMatch"}) | {"data": data})["examples"]
    assert (example["text"], example["reference"]) == (prompt, reference)


@pytest.mark.parametrize(
    ("row", "metric", "problem"),
    [
        ({"prompt": "2+2?"}, "f1", "need a reference"),
        ({"prompt": "2+2?", "answer": "4", "solution": "so 4"}, "math", "both answer and solution could be that"),
        ({"prompt": "2+2?", "answer": "1"}, "choice", "needs the letter of the right option"),
        ({"prompt": "2+2?", "answer": "B", "options": ["three", "four"]}, "choice", "options would be left out"),
        ({"text": "2+2 is 4"}, "f1", "plain text has no prompt"),
        ({"prompt": "a b " * 400, "answer": "4"}, "f1", "the model takes 512"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused(preview, row, metric, problem):
    data = {"train": [{"source": write_rows(preview.folder / "rows.jsonl", [row])}]}
    assert problem in preview(fails=True, **grpo({"metric": metric}) | {"data": data})
