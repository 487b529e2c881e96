"""Scores written answers against the expected ones, each from 0 to 100."""

import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainmaster_trainer.evaluation.intervals import Measurement, jackknife

_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")
_CALL_MARK = re.compile(
    r"(?i:<[^<>\s]{0,30}tool.?call|\[TOOL_CALLS\])|<function=|<function_?call>|<invoke |to=functions\."
)
_NAME_BEFORE = re.compile(r"functions\.([\w.-]+)|([\w.-]+)(?:\s|```json|\[ARGS\]|<[^<>]*>)*$")
_JSON_START = re.compile(r'\{\s*["}]')
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # scripts without spaces between words
# A number with its sign and its point, a word with an ending such as C++'s, or any other character.
_TOKEN = re.compile(rf"(?:(?<![\w)\]])[-+])?\.?\d+(?:[.,/:]\d+)*|[^\W{_UNSPACED}]+(?:[+#]+(?!\w))?|\S")
_PAUSE = re.compile(r"(?<!\d)[!?]+(?=\s|$)|[.,;:]+(?=\s|$)|[\u3001\u3002]")


def _objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each JSON object, with the text that leads to it."""
    end = place = 0
    while found := _JSON_START.search(text, place):
        place = found.end()
        with contextlib.suppress(ValueError, RecursionError):
            value, place = json.JSONDecoder().raw_decode(text, found.start())
            yield text[end : found.start()][-200:], value
            end = place


def _parsed(value: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def tool_calls(text: str) -> list[Any]:
    """Names and arguments, in order. Calls that a template writes in no JSON count by their text, without spaces."""
    mark, calls = _CALL_MARK.search(text), list[Any]()
    if mark and re.search(r"<parameter[ =]|<arg_key>", text):
        return ["".join(text[mark.start() :].split())]
    for before, value in _objects(text):
        value = inner if isinstance(inner := value.get("function"), dict) else value
        if "name" in value and (key := next((key for key in ("arguments", "parameters") if key in value), None)):
            calls.append((value["name"], _parsed(value[key])))
        elif mark and (name := _NAME_BEFORE.search(before)):
            calls.append((name[1] or name[2], value))
    return calls or (["".join(text[mark.start() :].split())] if mark else [])


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True


def _tokens(text: str) -> list[str]:
    """Only case, spacing and the punctuation that ends a clause do not count."""
    text = unicodedata.normalize("NFC", text).casefold().replace("\u2212", "-")
    return _TOKEN.findall(_PAUSE.sub(" ", text)) or _TOKEN.findall(text)


def _f1(answer: str, right: list[str]) -> float:
    given = Counter(_tokens(answer))
    pairs = ((given & (wanted := Counter(_tokens(each))), given + wanted) for each in right)
    return max(200 * shared.total() / both.total() if both else 100.0 for shared, both in pairs)


def _by_squad(key: str) -> Callable[[str, list[str]], float]:
    def score(answer: str, right: list[str]) -> float:
        from torchmetrics.functional.text import squad

        return float(squad({"prediction_text": answer, "id": "0"}, {"answers": {"text": right}, "id": "0"})[key])

    return score


def _rouge_l(answer: str, right: list[str]) -> float:
    from torchmetrics.functional.text import rouge_score

    # Its own tokenizer drops all that is not Latin.
    options = {"rouge_keys": "rougeL", "normalizer": str, "tokenizer": _tokens}
    return 100 * float(rouge_score([answer], [right], **options)["rougeL_fmeasure"])


_METRICS: dict[str, Callable[[str, list[str]], float]] = {
    "exactMatch": lambda answer, right: 100.0 * (_tokens(answer) in map(_tokens, right)),
    "f1": _f1,
    "rougeL": _rouge_l,
    "validJson": lambda answer, _: 100.0 * _is_json(answer),
}
# Its rule deletes all punctuation and the English articles, which suits spans of English prose alone.
_OF_SQUAD = _METRICS | {"exactMatch": _by_squad("exact_match"), "f1": _by_squad("f1")}


def without_reasoning(text: str) -> str:
    return _END_OF_REASONING.split(text)[-1].strip()


def _of_calls(answer: str, right: str) -> dict[str, tuple[float, bool, bool]]:
    """A call where none was due is a miss too."""
    made, due = tool_calls(answer), tool_calls(right)
    return {"toolCall": (100.0 * bool(due and made == due), bool(due or made), bool(due))} | (
        {} if due else {"undueCalls": (100.0 * bool(made), True, True)}
    )


def measure_answers(
    metrics: Sequence[str],
    answers: Sequence[str],
    right: Sequence[Sequence[str]],
    is_squad: bool = False,
    rows: Sequence[int] | None = None,
    key: str = "",
) -> Measurement:
    """`rows`: the row of each answer. Calls are scored in all of a row's answers, and the rest in its last."""
    rules, rows = _OF_SQUAD if is_squad else _METRICS, rows or range(len(answers))
    names = [*metrics, *(["undueCalls"] if "toolCall" in metrics else [])]
    # For each row and score: points, answers that they are divided by, and answers that the rows ask for.
    table = np.zeros((rows[-1] + 1, len(names), 3))
    for answer, each, row, following in zip(answers, right, rows, [*rows[1:], None], strict=True):
        answer, *wanted = map(without_reasoning, (answer, *each))
        found = _of_calls(answer, wanted[0]) if "toolCall" in metrics else {}
        if row != following:
            found |= {name: (rules[name](answer, wanted), True, True) for name in metrics if name in rules}
        for name, values in found.items():
            table[row, names.index(name)] += values

    def means(total: np.ndarray) -> dict[str, float]:
        return {name: float(points / count) for name, (points, count, asked) in zip(names, total, strict=True) if asked}

    measured = jackknife(table, means, len(table), key)
    measured.rows = {name: int(table[:, names.index(name), 2].sum()) for name in measured.scores}
    return measured
