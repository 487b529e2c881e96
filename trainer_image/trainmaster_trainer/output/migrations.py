"""Brings a stored run record up to today's format, one version at a time."""

from collections.abc import Callable

from trainmaster.api.base import Json
from trainmaster_trainer.storage.markers import FORMAT_VERSION

# What an entry of `history` holds besides its first step. The last entry's are repeated at the top.
_SETTINGS = ("spec", "plan", "maxSteps", "schedule", "libraries")


def _from_1(record: Json) -> Json:
    """It kept only its last launch's settings."""
    history = [{"firstStep": 1} | {key: record[key] for key in _SETTINGS if key in record}]
    return record | {"history": history, "reading": 1, "beganInFormat": 1}


def _from_2(record: Json) -> Json:
    """A run keeps the defaults of the release that began it."""
    return {"beganInFormat": 2} | record


_STEPS: dict[int, Callable[[Json], Json]] = {1: _from_1, 2: _from_2}


def migrated(record: Json, stated_version: int) -> Json:
    """`stated_version`: that of run.json, or of the marker that holds this copy of it."""
    # The files of version 2 say 1 too, and only they have a history.
    version = 2 if stated_version == 1 and "history" in record else stated_version
    for each in range(version, FORMAT_VERSION):
        record = _STEPS[each](record)
    return {key: value for key, value in record.items() if key != "formatVersion"}
