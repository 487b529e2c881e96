"""Refuses a row with a column that nothing reads and that may bear on its answer, and spells out what settles that."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainmaster_trainer.data.rows import Row, column_key

# By a name's last word: what says where a row is from, or what it is like, and is no part of it.
_ABOUT_THE_ROW = re.compile(
    r"(\w?u?ids?|idx|index|identifier|key|hash|no|number|unnamed|sources?|src|origin|dataset|subset|split|corpus|config"
    r"|url|link|licen[sc]e|citation|author|annotator|user|model|generator|file(name)?|version|batch|meta(data)?|info"
    r"|categor(y|ies)|type|kind|topics?|subject|domain|genre|tags?|task|skill|level|difficulty|quality|name|title"
    r"|scores?|ratings?|reward|rank|votes|status|flags?|lang(uage)?|country|state|ip|header|moderation|markdown"
    r"|date|time(stamp)?|at|created|updated|year|counts?|len(gth)?|tokens|start|end)s?"
)
_OPENS_ONE = re.compile(r"score|rating|is|has|num|n|meta(data)?|unnamed|plausible|orig(inal)?")
_PART_OF_THE_ROW = re.compile(
    r"(answer|output|target|response|completion|summary|translation|label|solution|result|input|context|choice|option"
    r"|hint|image|img|audio|video|photo|picture)s?"
)
_MAY_RESTATE = re.compile(r"text|prompt|formatted|rendered|messages|conversations?|chat")  # the row, written out
_A_VERDICT = re.compile(r"correct|valid|verified|accepted|approved|passed|good|desirable")
_MEDIA = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|wav|mp[34]|flac|ogg|pdf)$", re.IGNORECASE)
_MOST_WORDS = 30  # of a value that only describes a row

USUAL_NAMES = {
    "prompt": ("question", "query", "problem", "instruction", "input", "inputs"),
    "completion": ("answer", "response", "solution", "output", "target", "targets", "summary"),
    "system": ("system_prompt", "system_message"),
    "context": ("passage", "document", "documents", "article", "background", "input"),
    "reasoning": ("reasoning_content", "thinking", "rationale", "cot"),
}


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.rpartition("[].")[2]).lower())


def _texts(value: Any, depth: int = 6) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in (value.values() if isinstance(value, dict) else value) if depth else ():
            yield from _texts(each, depth - 1)
    elif value is not None and (text := str(value).strip()):
        yield text


def _only_describes(name: str, value: Any, is_classified: bool) -> bool:
    words, is_plain = _words(name), not isinstance(value, dict | list | bytes)
    text = str(value).strip() if is_plain else ""
    if _MEDIA.search(text) or (any(map(_A_VERDICT.fullmatch, words)) and text.lower() in ("false", "0", "no")):
        return False
    if not words:  # such as the index that pandas writes
        return is_plain
    if is_classified and len(words) > 1 and "label" in words:  # its name or number
        return True
    if (is_classified and words[-1] in ("title", "subject")) or (words[0], words[-1][:4]) == ("target", "lang"):
        return False
    if _ABOUT_THE_ROW.fullmatch(words[-1]) or (len(words) > 1 and _OPENS_ONE.fullmatch(words[0])):
        return text.count(" ") < _MOST_WORDS or words[-1].startswith(("meta", "licen", "citation", "info"))
    is_a_mark = text.lower() in ("true", "false") or re.fullmatch(r"\S*\d\S*", text[:200])  # a number, date or id
    return bool(is_a_mark) and not any(map(_PART_OF_THE_ROW.fullmatch, words))


def _repeats(name: str, value: Any, read: list[str], has_an_answer: bool) -> bool:
    own = list(_texts(value))
    if any(map(_MAY_RESTATE.fullmatch, _words(name))) and all(any(text in each for each in own) for text in read):
        return True
    # A summary may well be a part of its text.
    return all(any(each in text if has_an_answer else each == text for text in read) for each in own)


def suggested_mapping(row: Row, wanted: Iterable[str], among: Iterable[str]) -> str:
    """As YAML, with what is mapped already. Empty if no column has a usual name."""
    free, mapping = {column_key(name): name for name in among}, dict[str, str]()
    for ours in (ours for ours in wanted if not row.has(ours)):
        names = USUAL_NAMES["completion" if ours == "output" else ours]
        if key := next((key for key in names if key in free), None):
            mapping[ours] = free.pop(key)
    pairs = ", ".join(f"{ours}: {_in_yaml(theirs)}" for ours, theirs in (row.columns.mapping | mapping).items())
    return f"columns: {{{pairs}}}" if mapping else ""


def _in_yaml(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w-]{3,99}", name) else json.dumps(name[:100])


def check_unread(row: Row, ignored: list[str] | None, task: str, has_an_answer: bool = True) -> None:
    """Called once the row has been read."""
    columns, is_classified = row.columns, task == "classify"
    unread = {name: value for name, value in row.values.items() if name not in columns.used}
    unread |= {name: value for name, value in columns.in_turns.items() if name not in (ignored or ())}
    columns.in_turns.clear()
    # One of our own names, if another column is mapped in its place, is passed over on purpose.
    doubtful = {
        name: value
        for name, value in unread.items()
        if any(_texts(value))
        and value not in ("[]", "{}")
        and columns.theirs(name) == name
        and not _only_describes(name, value, is_classified)
    }
    if not doubtful:
        return
    read = [text for name in columns.used for text in _texts(row.values.get(name))]
    lost = [name for name, value in doubtful.items() if "[]." in name or not _repeats(name, value, read, has_an_answer)]
    if "chosen" in row.values and "chosen" not in lost:  # fine-tuning on the better side
        lost = [name for name in lost if name != "rejected"]
    if lost:
        names = ", ".join(map(_in_yaml, [*(ignored or ()), *lost[:30]]))
        raise row.error(
            f"{', '.join(lost)[:300]} would be left out, and may bear on what is learned. "
            f"{_advice(row, lost, task, has_an_answer)}To leave it out, set ignoreColumns: [{names}] on this source."
        )


def _advice(row: Row, lost: list[str], task: str, has_an_answer: bool) -> str:
    keys, first = set(map(column_key, lost)), _in_yaml(lost[0])
    if any(word in ("image", "images", "img", "audio", "video") for name in lost for word in _words(name)):
        return "A model that sees images reads a column named image or images. Sound and video cannot be trained on. "
    if any(_A_VERDICT.fullmatch(word) for name in lost for word in _words(name)):
        return "If it marks a wrong answer, remove such rows. "
    if task == "classify":
        return f"To read it as a second text, map textPair: {first} in `columns`. "
    if task == "embed":
        return f"If it is a text that does not belong to the anchor, map negative: {first} in `columns`. "
    if "chosen" in keys:
        return "For pairs of answers, set task: preference. "
    if "label" in keys:
        return "To predict it, set task: classify; to write it, map completion: label in `columns`. "
    if not has_an_answer:
        return f"If it is the answer, set columns: {{prompt: text, completion: {first}}}. "
    if mapping := suggested_mapping(row, ("system", "context", "reasoning"), lost):
        return f"To use it, set {mapping}. "
    return "" if "[]." in first else f"To put it before the prompt, map context: {first} in `columns`. "
