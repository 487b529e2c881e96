"""Reads a config's keys, and sees to it that each one is translated, listed as not needed, or refused."""

import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from trainmaster.api.base import Json
from trainmaster.importing.draft import Draft

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list of names",
    dict: "a mapping",
}
KERNELS = "kernels and compiling"
MEMORY = "memory and layout, which are planned"
LOADING = "loading and caching"
LOGGING = "logging and monitoring"
SAVING = "when and how to save or validate"
LAUNCHING = "launching"
SECRET = "a secret, which is not copied: give it in envFrom"
GENERATING = "inference and merging"


@dataclass(frozen=True)
class Known:
    """The keys that are not translated. Names are separated by spaces, and may end in *."""

    not_needed: Mapping[str, str] = field(default_factory=dict)  # why: names
    no_equal: Mapping[str, str] = field(default_factory=dict)  # names: what they ask for
    neutral: Mapping[str, Any] = field(default_factory=dict)  # the value at which one does nothing, if not 0 or false

    @property
    def names(self) -> list[str]:
        return " ".join([*self.not_needed.values(), *self.no_equal]).split()


def _is_among(key: str, names: str) -> bool:
    return any(fnmatchcase(key, name) for name in names.split())


def _converted(value: Any, kind: type) -> Any:
    """None if it is not of that kind. Both tools take 1e-4 as a number, though their YAML reads it as text."""
    if kind is bool:
        return bool(value) if value in (0, 1) else _FLAGS.get(str(value).lower())
    if kind in (int, float):
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            return None
        if isinstance(value, bool) or not math.isfinite(number):
            return None
        return int(number) if number.is_integer() else number if kind is float else None
    if kind is list:
        return value if isinstance(value, list) and all(isinstance(each, str) for each in value) else None
    if kind is str and type(value) is int:
        return str(value)
    return value if isinstance(value, kind) else None


class Keys:
    """A config, or a mapping in it. A key without a value counts as left out. No message quotes a value."""

    def __init__(self, values: Mapping[Any, Any], draft: Draft, prefix: str = "") -> None:
        self.values: Json = {str(key): value for key, value in values.items()}
        self.draft, self._prefix = draft, prefix
        self._asked: set[str] = set()

    def name(self, key: str) -> str:
        return self._prefix + (key[:80] if key.isprintable() else ascii(key[:80]))

    def has(self, key: str) -> bool:
        return self.values.get(key) not in (None, "", [], {})

    def get(self, key: str, kind: type = object, default: Any = None, least: float | None = None) -> Any:
        self._asked.add(key)
        if not self.has(key):
            return default
        self.draft.read[self.name(key).partition("[")[0]] = None
        if (value := _converted(self.values[key], kind)) is None:
            self.refuse(key, f"it must be {_KINDS[kind]}.")
        elif least is not None and value < least:
            self.refuse(key, f"it must be at least {least}.")
        else:
            return value
        return default

    def require(self, key: str, kind: type) -> Any:
        if not self.has(key):
            self.refuse(key, "it is missing, and has no default. Set it.")
        return self.get(key, kind)

    def names(self, key: str) -> list[str]:
        """A list, or names with commas between them."""
        if isinstance(self.values.get(key), list):
            return self.get(key, list, [])
        return [each.strip() for each in self.get(key, str, "").split(",") if each.strip()]

    def choice(self, key: str, among: Collection[str], default: str | None = None) -> Any:
        """The default if it is left out, and None if it is refused."""
        value = self.get(key, str, default)
        if value is None or value in among:
            return value
        self.refuse(key, f"this value has no equal here. Choose one of: {', '.join(among)}.")
        return None

    def copy(self, key: str, path: str, kind: type, default: Any = None) -> Any:
        """`default`: the other tool's, if ours is another."""
        if (value := self.get(key, kind)) is not None:
            self.put(key, path, value)
        elif default is not None:
            self.put(key, path, default)
        return default if value is None else value

    def put(self, key: str, path: str, value: Any) -> None:
        (self.draft.put if self.has(key) else self.draft.put_default)(path, value, self.name(key))

    def section(self, key: str) -> "Keys":
        return Keys(self.get(key, dict, {}), self.draft, f"{self.name(key)}.")

    def entries(self, key: str) -> Iterator["Keys"]:
        entries = self.get(key, default=[])
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            if isinstance(entry, dict):
                yield Keys(entry, self.draft, f"{self.name(key)}[{number}].")
            else:
                self.refuse(key, "it must be a list of mappings, each with a path.")

    def refuse(self, key: str, problem: str) -> None:
        self._asked.add(key)
        self.draft.refusals.setdefault(self.name(key), problem)

    def differs(self, key: str, how: str) -> None:
        self._asked.add(key)
        known = self.draft.differences.get(self.name(key), "")
        self.draft.differences[self.name(key)] = known if how in known else f"{known} {how}".strip()

    def skip(self, names: str, why: str) -> None:
        for key in (key for key in self.values if _is_among(key, names) and self.has(key)):
            self._asked.add(key)
            self.draft.not_needed[self.name(key)] = why

    def skip_unread(self, names: str, why: str) -> None:
        self.skip(" ".join(key for key in self.values if _is_among(key, names) and key not in self._asked), why)

    def settle(self, known: Known) -> None:
        """Accounts for the keys that nothing has asked for."""
        for key, value in self.values.items():
            if not self.has(key):
                self.draft.not_needed[self.name(key)] = "empty"
            elif key in self._asked:
                continue
            elif what := next((what for names, what in known.no_equal.items() if _is_among(key, names)), None):
                neutral = known.neutral.get(key, False)
                if _converted(value, type(neutral)) == neutral:
                    self.draft.not_needed[self.name(key)] = "off"
                else:
                    self.refuse(key, f"{what}, which has no equal here. Remove it to train without that.")
            elif why := next((why for why, names in known.not_needed.items() if _is_among(key, names)), None):
                self.draft.not_needed[self.name(key)] = why
            else:
                close = difflib.get_close_matches(key[:80], sorted({*self._asked, *known.names} - {key}), 1, 0.75)
                guess = f" Is it {close[0]}?" if close else ""
                self.refuse(key, f"not known, so it may change the result.{guess} Correct it, or remove it.")
