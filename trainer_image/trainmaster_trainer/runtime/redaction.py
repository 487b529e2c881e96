"""Keeps secrets out of logs and status."""

import functools
import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL|_KEY|CONNECTION_STRING", re.IGNORECASE)
_SECRET_PART = re.compile(r"(?:AccountKey|\bsig)=([^;&\s]+)", re.IGNORECASE)  # of a connection string or a SAS token
_SECRET_FORMS = (
    r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)",
    r"(?<=Signature=)[^&\s]+|(?<=Credential=)[^&\s]+",
    r"(?i:(?<=AccountKey=)|(?<=[?&]sig=)|(?<=upload_id=))[^;&\s'\"]+",  # whoever has an upload's id may write to it
    r"(?<=Bearer )[\w.~+/=-]{20,}|\bya29\.[\w.-]{20,}",
    r"(?<=PRIVATE KEY-----)(?:[A-Za-z0-9+/=\r\n]|\\+n){40,}",
)
_SECRET_TEXT = re.compile("|".join(_SECRET_FORMS))
_SHORTEST_SECRET = 8


@functools.cache
def _in_key_file(path: str) -> list[str]:
    """Of Google's. Line by line, since logs are redacted that way."""
    try:
        key = json.loads(Path(path).read_bytes())
        secrets = [key.get(name, "") for name in ("private_key", "refresh_token", "client_secret")]
        return [line for secret in secrets for line in secret.splitlines() if not line.startswith("-----")]
    except (OSError, ValueError, AttributeError):
        return []


def _secrets() -> list[str]:
    # A Secret made from a file often ends in a newline, which an error message then shows escaped.
    values = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    parts = [form for value in values for part in _SECRET_PART.findall(value) for form in (part, unquote(part))]
    key_file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    return [*values, *parts, *(_in_key_file(key_file) if key_file else ())]


def redact(text: str) -> str:
    for secret in _secrets():
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _SECRET_TEXT.sub("***", text)
