"""What `trainmaster generate` asks of the trainer's libraries, and what it gets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from trainmaster.api.base import Json


@dataclass(frozen=True)
class Decoding:
    max_tokens: int | None = None
    temperature: float = 0  # greedy
    top_p: float = 1
    seed: int | None = None


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut: bool = False


class Answerer(Protocol):
    """A loaded model."""

    @property
    def is_chat(self) -> bool: ...

    def answer(self, prompt: str, system: str | None) -> Reply:
        """The prompt is text, or a row as JSON."""

    def answer_file(self, source: str, system: str | None) -> Iterator[tuple[Json, Reply]]:
        """Each row, in order, with its reply."""
