"""Keeps secrets out of logs and status."""

import os
import re

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE)
_URL_SECRET = re.compile(r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)|(?<=Signature=)[^&\s]+|(?<=Credential=)[^&\s]+")
_SHORTEST_SECRET = 8


def redact(text: str) -> str:
    for name, value in os.environ.items():
        # A Secret made from a file often ends in a newline, which an error message then shows escaped.
        if _SECRET_NAME.search(name) and len(secret := value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _URL_SECRET.sub("***", text)
