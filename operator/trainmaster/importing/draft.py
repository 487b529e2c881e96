"""The job as it is being translated, with all that must be said about it."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmaster.api.base import Json

_WIDTH = 116


class Refused(Exception):
    """Its text has one `key: why, and the fix` line for each offending key."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__("\n".join(f"{key}: {problem}" for key, problem in problems.items()))
        self.problems = problems


@dataclass(frozen=True)
class Options:
    """What the result depends on, and no config says."""

    gpus: int | None = None
    gpu: str | None = None
    row_tokens: int | None = None


@dataclass
class Draft:
    file: Path
    options: Options
    spec: Json = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # for each field, the key that it came from
    refusals: dict[str, str] = field(default_factory=dict)
    to_check: list[str] = field(default_factory=list)
    differences: dict[str, str] = field(default_factory=dict)
    defaults: list[str] = field(default_factory=list)
    read: dict[str, None] = field(default_factory=dict)
    not_needed: dict[str, str] = field(default_factory=dict)

    def put(self, path: str, value: Any, key: str) -> None:
        *sections, name = path.split(".")
        holder = self.spec
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[name], self.origins[path] = value, key

    def put_default(self, path: str, value: Any, key: str) -> None:
        """A default of the other tool that is not ours."""
        self.put(path, value, key)
        self.defaults.append(path)

    def get(self, path: str) -> Any:
        value: Any = self.spec
        for name in path.split("."):
            value = (value or {}).get(name)
        return value

    def warnings(self) -> Iterator[str]:
        """What must not be missed."""
        yield from _section("To fill in or check", list(dict.fromkeys(self.to_check)))
        yield from _section("Not quite the same here", [f"{key}: {how}" for key, how in self.differences.items()])

    def comments(self) -> Iterator[str]:
        reasons = dict.fromkeys(self.not_needed.values())
        grouped = [(why, [key for key, own in self.not_needed.items() if own == why]) for why in reasons]
        translated = [key for key in self.read if key not in self.not_needed and key not in self.differences]
        yield from self.warnings()
        yield from _section("Its defaults, written out", [", ".join(self.defaults)])
        yield from _section("Not needed here", [f"{', '.join(keys)} ({why})" for why, keys in grouped])
        yield from _section("Translated", [", ".join(translated)])


def _section(title: str, entries: list[str]) -> Iterator[str]:
    if any(entries):
        yield f"{title}:"
    for entry in entries:
        yield from textwrap.wrap(entry, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
