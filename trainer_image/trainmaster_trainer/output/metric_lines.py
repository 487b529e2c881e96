"""Reads metrics.jsonl."""

import contextlib
import json

from trainmaster.api.base import Json
from trainmaster_trainer.storage.paths import StoragePath

NAME = "metrics.jsonl"


def _parsed(line: bytes) -> Json | None:
    with contextlib.suppress(ValueError, RecursionError):
        entry = json.loads(line)
        if isinstance(entry, dict) and type(entry.get("step")) is int and "gradNorm" in entry and line.endswith(b"\n"):
            return entry
    return None


def read_lines(root: StoragePath) -> list[tuple[bytes, Json | None]]:
    """Each with what it says, or None if it is not a step's."""
    if not (root / NAME).exists():
        return []
    with (root / NAME).open() as lines:
        return [(line, _parsed(line)) for line in lines]


def last_logged_step(root: StoragePath) -> int:
    return max((entry["step"] for _, entry in read_lines(root) if entry), default=0)


def validation_losses(root: StoragePath) -> dict[int, float]:
    return {
        entry["step"]: entry["validationLoss"] for _, entry in read_lines(root) if entry and "validationLoss" in entry
    }
