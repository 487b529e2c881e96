"""Marks that pass through a chat template inside a message's text, and are removed before it is tokenized.

They are pairs of letters from two dead scripts: no text has them, and neither JSON nor Python's repr escapes them.
"""

import json
import re

ESCAPE, HIDE, ANCHOR, MASK_START, MASK_END, IMAGE = ALL = tuple(
    f"\U0001237f{chr(0x1342A + number)}" for number in range(6)
)
AN_IMAGE = re.compile(f"{IMAGE}([0-9a-f]{{16}})")


def image_mark(key: int) -> str:
    return f"{IMAGE}{-key:016x}"


def image_keys(*texts: str) -> list[int]:
    return [-int(digits, 16) for text in texts for digits in AN_IMAGE.findall(text)]


def restored(text: str) -> str:
    """After a template that writes JSON in ASCII."""
    if "\\ud808" in text:
        for mark in ALL:
            text = text.replace(json.dumps(mark)[1:-1], mark)
    return text


def unmasked(text: str) -> str:
    return text.replace(MASK_START, "").replace(MASK_END, "")
