"""Marks that pass through a chat template inside a message's text, and are removed before it is tokenized.

They are pairs of letters from two dead scripts: no text has them, and neither JSON nor Python's repr escapes them.
"""

import json

ESCAPE, HIDE, ANCHOR, MASK_START, MASK_END = ALL = tuple(f"\U0001237f{chr(0x1342A + number)}" for number in range(5))


def restored(text: str) -> str:
    """After a template that writes JSON in ASCII."""
    if "\\ud808" in text:
        for mark in ALL:
            text = text.replace(json.dumps(mark)[1:-1], mark)
    return text


def unmasked(text: str) -> str:
    return text.replace(MASK_START, "").replace(MASK_END, "")
