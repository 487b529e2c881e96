"""BERT's examples: whole words masked, and two segments that may be swapped."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.examples import IGNORED, Example, Group, GroupSize, Tokens
from trainmaster_trainer.runtime.seeds import random_state

_MASKED_SHARE = 0.15
_SHORTEST = 8


@dataclass(frozen=True)
class WordPieces:
    cls: int
    sep: int
    mask: int
    continues_word: np.ndarray  # by token id
    ends_sentence: np.ndarray
    ordinary: np.ndarray  # the ids that may stand in for a masked token

    @staticmethod
    def of(tokenizer: Any, vocabulary: int, mock: bool) -> "WordPieces":
        if tokenizer is None and mock:
            return WordPieces(0, 1, 2, np.zeros(vocabulary, bool), np.zeros(vocabulary, bool), np.arange(3, vocabulary))
        ids = [getattr(tokenizer, f"{name}_token_id", None) for name in ("cls", "sep", "mask")]
        if any(number is None or number >= vocabulary for number in ids):
            raise Failure(
                Reason.INVALID_SPEC,
                "spec.model.tokenizer: BERT needs a WordPiece tokenizer with CLS, SEP and MASK tokens.",
            )
        known = min(vocabulary, len(tokenizer))
        pieces = [piece or "" for piece in tokenizer.convert_ids_to_tokens(range(known))] + [""] * (vocabulary - known)
        return WordPieces(
            tokenizer.cls_token_id,
            tokenizer.sep_token_id,
            tokenizer.mask_token_id,
            continues_word=np.array([piece.startswith("##") for piece in pieces]),
            ends_sentence=np.array([piece in (".", "!", "?", "\N{IDEOGRAPHIC FULL STOP}") for piece in pieces]),
            ordinary=np.setdiff1d(np.arange(known), tokenizer.all_special_ids),
        )


class MaskedSequences:
    """Each example's randomness comes from seed, epoch and index, so no layout or restart can change it."""

    def __init__(self, tokens: Tokens, length: int, pieces: WordPieces, seed: int, paired: bool) -> None:
        if length < _SHORTEST:
            raise Failure(Reason.INVALID_SPEC, f"spec.training.sequenceLength: BERT needs at least {_SHORTEST}.")
        self._tokens, self._pieces, self._seed, self._paired = tokens, pieces, seed, paired
        self._body_length = length - (3 if paired else 2)

    def __len__(self) -> int:
        return len(self._tokens) // self._body_length

    def size(self, index: int, epoch: int) -> GroupSize:
        return (self.example(index, epoch).size,)

    def group(self, index: int, epoch: int) -> Group:
        return (self.example(index, epoch),)

    def example(self, index: int, epoch: int) -> Example:
        pieces, random = self._pieces, random_state(self._seed, "mask", epoch, index)
        body = self._tokens.read(index * self._body_length, self._body_length)
        masked, targets = self._mask(body, random)
        segments, swapped = [slice(None)], None
        if self._paired:
            cut, swapped = self._cut(body, random), int(random.randint(2))
            segments = [slice(None, cut), slice(cut, None)][:: -1 if swapped else 1]

        def framed(values: np.ndarray, first: int, separator: int) -> np.ndarray:
            return np.concatenate([[first], *(np.append(values[segment], separator) for segment in segments)])

        tokens = framed(masked, pieces.cls, pieces.sep)
        types = (np.arange(len(tokens)) >= len(body[segments[0]]) + 2).astype(np.int64)
        return Example(tokens, framed(targets, IGNORED, IGNORED), types, swapped)

    def _mask(self, body: np.ndarray, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        starts = ~self._pieces.continues_word[body]
        starts[0] = True
        word_of = np.cumsum(starts) - 1
        sizes = np.bincount(word_of)
        order = random.permutation(len(sizes))
        count = max(1, int(np.searchsorted(np.cumsum(sizes[order]), round(_MASKED_SHARE * len(body)), side="right")))
        chosen = np.isin(word_of, order[:count])
        # Of the chosen words 80% are masked, 10% replaced and 10% left as they are.
        fate = random.random_sample(len(sizes))[word_of]
        shown = np.where(
            fate < 0.8, self._pieces.mask, np.where(fate < 0.9, random.choice(self._pieces.ordinary, len(body)), body)
        )
        return np.where(chosen, shown, body), np.where(chosen, body, IGNORED)

    def _cut(self, body: np.ndarray, random: np.random.RandomState) -> int:
        """After a sentence if there is one, else between words."""
        for allowed in (self._pieces.ends_sentence[body[:-1]], ~self._pieces.continues_word[body[1:]]):
            if allowed.any():
                return int(random.choice(np.flatnonzero(allowed))) + 1
        return len(body) // 2
