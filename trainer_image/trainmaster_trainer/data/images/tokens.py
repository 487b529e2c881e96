"""Gives each image its tokens in a prompt."""

from dataclasses import replace

from trainmaster_trainer.data.chats import marks
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.models.images.processor import ImageProcessor


def expanded(row: Row, text: str, processor: ImageProcessor | None) -> str:
    """For text that goes through no chat template."""
    if not (row.images and processor):
        return text
    return marks.AN_IMAGE.sub(
        lambda mark: processor.in_plain_text.replace(processor.token, row.images[-int(mark[1], 16)].text), text
    )


def with_keys(row: Row, tokens: list[int], texts: list[str], processor: ImageProcessor | None) -> list[int]:
    """Each image token becomes its image's key. The tokens are those of `texts`, or of a start of them."""
    if not (row.images and processor):
        return tokens
    keys = (key for key in marks.image_keys(*texts) for _ in range(row.images[key].tokens))
    found = [next(keys, None) if token == processor.token_id else token for token in tokens]
    if None in found:
        raise row.error("its text has more of the model's image tokens than it has images. Remove those.")
    return found  # type: ignore[return-value]


def keyed(row: Row, sequence: Tokenized, texts: list[str], processor: ImageProcessor | None) -> Tokenized:
    if not row.images:
        return sequence
    tokens = with_keys(row, sequence.tokens, texts, processor)
    if any(token < 0 and is_trained for token, is_trained in zip(tokens, sequence.trained, strict=True)):
        raise row.error("an image is part of an answer, which the model cannot write. Put it in the prompt.")
    return replace(sequence, tokens=tokens)
