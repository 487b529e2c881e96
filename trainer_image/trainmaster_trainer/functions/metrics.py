"""Our own metrics of an answer against the expected ones, each from 0 to 100."""

import contextlib
import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainmaster_trainer.functions.pool import Call, TimedOut, Worker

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
_MATH_SECONDS = 20
_CHOICES = (
    re.compile(r"\\boxed\{\W*(?:text(?:bf)?\{\W*)?([A-Z])(?![\w'])"),
    re.compile(
        r"(?i:answer|option|choice)\W*(?i:is|would be)?\W*(?i:option\W*)?"
        r"(?<!\w)(?!(?:A|I) (?!or |and )[a-z])([A-Z])(?![\w'])"
    ),
    re.compile(r"\A\W*([A-Z])(?=[).:,\]*]|\s*\n|\s+-|\s+(?:or|and)\s)(?![\s\S]*(?:^|\s)\(?[A-Z][).]\s)"),
)
_OR_ANOTHER = re.compile(r"\W*(?:or|and|[,/])\W*[A-Z](?![\w']| [a-z])")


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


@functools.cache
def _mathematician() -> Worker:
    return Worker(Path(__file__).with_name("math_answers.py"), "is_right")


def _math(answer: str, right: list[str]) -> float:
    try:
        return 100.0 * bool(
            _mathematician().call(Call({"completions": [answer], "right": right}), _MATH_SECONDS).values[0]
        )
    except TimedOut:  # the model's doing: an answer that cannot be worked out is not shown to be right
        return 0.0


def _letter(text: str) -> str | None:
    """The option that a text settles on. One that offers two has chosen none."""
    if alone := re.fullmatch(r"\W*([A-Za-z])\W*", text):
        return alone[1].upper()
    for pattern in _CHOICES:
        if found := list(pattern.finditer(text)):
            return None if _OR_ANOTHER.match(text, found[-1].end(1)) else found[-1][1]
    named = set(re.findall(r"(?<!\w)([A-Z])\)", text))
    return named.pop() if len(named) == 1 else None


_METRICS: dict[str, Callable[[str, list[str]], float]] = {
    "exactMatch": lambda answer, right: 100.0 * (_tokens(answer) in map(_tokens, right)),
    "f1": _f1,
    "rougeL": _rouge_l,
    "validJson": lambda answer, _: 100.0 * _is_json(answer),
    "toolCall": lambda answer, right: 100.0 * (tool_calls(answer) == tool_calls(right[0])),
    "math": _math,
    "choice": lambda answer, right: 100.0 * (_letter(answer) in {_letter(each) or "" for each in right}),
}
# Its rule deletes all punctuation and the English articles, which suits spans of English prose alone.
_OF_SQUAD = _METRICS | {"exactMatch": _by_squad("exact_match"), "f1": _by_squad("f1")}


def without_reasoning(text: str) -> str:
    """Reasoning that never ended has led to no answer."""
    return _END_OF_REASONING.split(text)[-1].partition("<think>")[0].strip()


def score(metric: str, answer: str, right: Sequence[str], is_squad: bool) -> float:
    """Reasoning is no part of either side."""
    answer, *wanted = map(without_reasoning, (answer, *right))
    return (_OF_SQUAD if is_squad else _METRICS)[metric](answer, wanted)


def problem_with_reference(metric: str, right: Sequence[str]) -> str | None:
    """If no answer could ever match it."""
    if metric == "choice" and not all(_letter(without_reasoning(each)) for each in right):
        return (
            f"the metric choice needs the letter of the right option, such as B, and the answer is {right[0][:60]!r}."
        )
    return None
