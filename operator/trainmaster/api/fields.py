"""Fields by their paths, such as `data.train[0].weight`."""

import re
from typing import Any

from trainmaster.api.base import Json


def keys_of(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path.removeprefix("spec."))


def set_field(spec: Json, path: str, value: object) -> None:
    """Makes the sections on its way. Raises LookupError where that is neither a section nor a list's entry."""
    keys = keys_of(path)
    parent: Any = spec
    for depth, key in enumerate(keys):
        index: Any = key
        if isinstance(parent, list) and key.isdecimal() and len(key) < 9 and int(key) < len(parent):
            index = int(key)
        elif not isinstance(parent, dict):
            raise LookupError(f"spec.{'.'.join(keys[:depth])} has no entry {key}")
        if depth == len(keys) - 1:
            parent[index] = value
        else:
            parent = parent[index] if isinstance(parent, list) else parent.setdefault(index, {})
