"""What a sampler is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

GiveUp = Callable[[], bool]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    most_tokens: int
    seeds: tuple[int, ...] = (0,)  # one for each answer. The requests of one call have equally many


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # with its stop token, if it came to one
    log_probs: np.ndarray  # of each token, at the temperature of its sampling
    entropy: float  # summed over the tokens
    is_cut: bool

    @classmethod
    def of(cls, tokens: list[int], log_probs: np.ndarray, entropies: np.ndarray, stops: Sequence[int]) -> "Answer":
        """Leaves out what follows the first stop token."""
        end = next((place + 1 for place, token in enumerate(tokens) if token in stops), None)
        return cls(tokens[:end], log_probs[:end].copy(), float(entropies[:end].sum()), end is None)

    @property
    def text_tokens(self) -> list[int]:
        return self.tokens if self.is_cut else self.tokens[:-1]
