"""Puts a mark into a row's text wherever an image belongs, so that every row format can be read as it is without."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from trainmaster_trainer.data.rows import Row

MOST_IMAGES = 256  # in a row
_TYPED = re.compile(r"<image>\n?|\n<image>\s*$")  # LLaVA's, whose line break the template writes
_PARTS = ("image", "image_url", "input_image")
_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "data", "source")
_USERS = ("user", "human")
_AS_JSON = re.compile(r"""\s*[\[{][\s{]*"(role|from|content|value|messages)"\s*:""")
# The columns of a group are one prompt, and share its images. Each group has all, since one may restate another.
_GROUPS = (("prompt",), ("messages",), ("conversations",), ("conversation",), ("instruction", "input"))
_OTHERWISE = (("context", "question"), ("text",))
_SIDES = ("chosen", "rejected")

Mark = Callable[[str | bytes], str]  # from a path, a URL or a file's content


def _reference(value: Any, depth: int = 3) -> str | bytes | None:
    if isinstance(value, dict) and depth:
        key = next((key for key in _KEYS if value.get(key)), "")
        found = _reference(value.get(key), depth - 1)
        is_bare = key in ("base64", "data") and isinstance(found, str) and not found.startswith("data:")
        return f"data:;base64,{found!s}" if is_bare else found
    return (value.strip() if isinstance(value, str) else value) or None if isinstance(value, str | bytes) else None


def _listed(row: Row) -> list[str | bytes]:
    found: list[Any] = []
    for column in ("images", "image"):
        value = row.get(column)
        value = (
            row.structured(value, column) if isinstance(value, str) and value.lstrip()[:2] in ('["', "[]") else value
        )
        values = value if isinstance(value, list) else [] if value is None or value in ("", {}) else [value]
        if not all(own := list(map(_reference, values))):
            raise row.error(f"{column} must hold a path, a data: URL or an image's bytes, or a list of those.")
        if found and own and own != found:
            raise row.error("it has both image and images. Keep one, or name the other in ignoreColumns.")
        found = own or found
    return found


@dataclass
class _Filling:
    """Of one group of columns."""

    row: Row
    listed: list[str]  # the marks of the row's own column
    mark: Mark
    asked: int = 0  # how often the text has asked for the next of those
    inline: list[str] = field(default_factory=list)

    def _next(self, _: object = None) -> str:
        self.asked += 1
        return self.listed[self.asked - 1] if self.asked <= len(self.listed) else ""

    def filled(self, value: Any, depth: int = 6) -> Any:
        if isinstance(value, str):
            return _TYPED.sub(self._next, value) if self.listed else value
        if isinstance(value, dict) and value.get("type") in _PARTS:
            if (own := _reference(value)) is None:
                return {"type": "text", "text": self._next()}
            self.inline.append(self.mark(own))
            return {"type": "text", "text": self.inline[-1]}
        if isinstance(value, dict) and depth:
            return {key: self.filled(item, depth - 1) for key, item in value.items()}
        return [self.filled(item, depth - 1) for item in value] if isinstance(value, list) and depth else value

    def unplaced(self) -> str:
        if self.asked not in (0, len(self.listed)):
            raise self.row.error(
                f"its text has a place for {self.asked} images, and it lists {len(self.listed)}. Make them agree."
            )
        return "" if self.asked else "".join(each for each in self.listed if each not in self.inline)


def _before_the_question(value: Any, marks: str, is_answer: bool) -> Any:
    """None if it has no place for them."""
    if not isinstance(value, list | dict):
        return None if is_answer or value is None else f"{marks}{value}"
    turns = list(value) if isinstance(value, list) else [value]
    for number, turn in enumerate(turns):
        if isinstance(turn, dict) and str(turn.get("role", turn.get("from"))).strip().lower() in _USERS:
            said = turn.get(key := "value" if "value" in turn else "content") or ""
            turns[number] = turn | {key: [marks, *said] if isinstance(said, list) else f"{marks}{said}"}
            return turns
    return None


def _parsed(value: Any) -> Any:
    """In a table, messages are JSON text. If it is broken, the format's own reader says so."""
    try:
        return json.loads(value) if isinstance(value, str) and _AS_JSON.match(value) else value
    except (ValueError, RecursionError):
        return value


def with_marks(row: Row, mark: Mark) -> Row:
    """Images for which the text has no place come first in the user's first message."""
    references, values, placed = _listed(row), dict(row.values), False
    if len(references) > MOST_IMAGES:
        raise row.error(f"it has more than {MOST_IMAGES} images. Split it into several rows.")
    listed = list(map(mark, references))
    groups = [group for group in _GROUPS if row.has(group[0])] or [group for group in _OTHERWISE if row.has(*group)][:1]
    for group in (*groups, *((side,) for side in _SIDES if row.has(side))):
        names = [name for ours in group for name in row.columns.find(tuple(values), ours)[:1]]
        filling = _Filling(row, listed, mark)
        filled = {name: filling.filled(_parsed(values[name])) for name in names}
        if (marks := filling.unplaced()) and (
            first := _before_the_question(filled[names[0]], marks, group[0] in _SIDES)
        ):
            filled[names[0]] = first
        elif not (filling.asked or filling.inline):
            continue
        values, placed = values | filled, True
    if listed and not placed:
        raise row.error("it has an image, but no prompt or user's message to put it in.")
    return replace(row, values=values)
