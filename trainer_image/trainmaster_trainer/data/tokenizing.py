"""Calls the tokenizer on many texts at once, which it spreads over all cores."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from transformers import TokenizersBackend

from trainmaster_trainer.data.rows import Row

_ROWS_PER_CALL = 1024
_CHARACTERS_PER_CALL = 1 << 20
_MARGIN = 256  # tokens, since those next to a cut may differ from the whole text's

T = TypeVar("T")


def in_chunks(items: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
    """Bounded in both rows and characters, so that memory is too."""
    chunk: list[T] = []
    characters = 0
    for item in items:
        chunk.append(item)
        characters += length(item)
        if len(chunk) == _ROWS_PER_CALL or characters >= _CHARACTERS_PER_CALL:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    # The first call also clears any truncation and padding, which the Rust tokenizer would remember.
    wrapped = texts[:1] if _only_wraps_rust(type(tokenizer)) else texts
    found = tokenizer(wrapped, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
    if rest := texts[len(wrapped) :]:
        # A third faster, since it works out no offsets.
        found += [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(rest, add_special_tokens=False)]
    return found


def _only_wraps_rust(kind: type) -> bool:
    """Some classes, such as Code Llama's, change the text on its way."""
    return all(getattr(kind, name, None) is getattr(TokenizersBackend, name) for name in ("__call__", "_encode_plus"))


def clipped(tokenizer: Any, row: Row, text: str, most: int) -> str:
    """The text, or a start of it that still has more than `most` tokens. Tokenizing takes 200 bytes a character."""
    size = 6 * (most + _MARGIN)
    while size < len(text):
        if len(encode(tokenizer, [text[:size]])[0]) > most + _MARGIN:
            return text[:size]
        if size > max(_CHARACTERS_PER_CALL, 64 * most):
            raise row.error(f"{size:,} of its characters make under {most} tokens. Remove its white space or junk.")
        size *= 2
    return text


def opening_tokens(tokenizer: Any) -> list[int]:
    """BOS, if this tokenizer puts one before a prompt when the model is used."""
    bos = tokenizer.bos_token_id
    return [bos] if tokenizer("a")["input_ids"][0] == bos else []


def without_space_after(endings: tuple[str, ...], text: str) -> str:
    """Chat templates write a line break after the stop token. A model never does, since it has stopped."""
    return stripped if (stripped := text.rstrip()).endswith(endings) else text


def check_vocabulary(row: Row, tokens: list[int], vocabulary: int) -> None:
    if (largest := max(tokens, default=0)) >= vocabulary:
        raise row.error(
            f"token {largest} is past the model's vocabulary of {vocabulary}. "
            "Use the model's own tokenizer, or with random weights set model.config.vocab_size."
        )
