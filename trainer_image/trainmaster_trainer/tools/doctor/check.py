"""One finding of `trainmaster doctor`."""

from typing import Literal

from trainmaster.api.base import Json, Record


class Check(Record):
    name: str
    status: Literal["ok", "failed", "skipped", "unfinished"]
    found: str
    change: str | None = None  # what to do about a failure
    figures: Json | None = None
    seconds: int | None = None  # that a trial took

    @classmethod
    def of(cls, name: str, holds: bool, found: str, change: str, figures: Json | None = None) -> "Check":
        status: Literal["ok", "failed"] = "ok" if holds else "failed"
        return cls(name=name, status=status, found=found, change=None if holds else change, figures=figures)

    @classmethod
    def skipped(cls, name: str, why: str) -> "Check":
        return cls(name=name, status="skipped", found=why)

    @classmethod
    def unfinished(cls, name: str) -> "Check":
        found = "Time ran out: a trial hangs, or this machine has too few cores for them all."
        return cls(name=name, status="unfinished", found=found, change=f"Run it alone, with --only '{name}'.")
