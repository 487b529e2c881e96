"""The metric `math`. It runs in a worker, since sympy can take for ever on an answer such as 9^9^9^9."""

import logging
import re
from typing import Any

from math_verify import parse, verify

logging.disable()
_HAS_MARKS_OR_WORDS = re.compile(r"\$|\\boxed|\\[(\[]|(?<![\\{\w])[A-Za-z]{2,}:?\s")


def _parsed(text: str) -> Any:
    """GSM8K puts the result after ####. A bare formula is not found unless it is marked as one."""
    text = text.rpartition("####")[2].strip()
    return parse(text if _HAS_MARKS_OR_WORDS.search(text) else f"${text.rstrip('.')}$")


def is_right(completions: list[str], right: list[str]) -> list[bool]:
    return [any(verify(_parsed(each), _parsed(text)) for each in right) for text in completions]
