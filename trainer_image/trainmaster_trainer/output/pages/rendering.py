"""Fills the templates. In a page, all text is escaped; in all of them, secrets are blanked."""

import json
import re

import jinja2

from trainmaster.api.units import format_bytes, format_duration
from trainmaster_trainer.output.scores import interval_text
from trainmaster_trainer.runtime.redaction import redact


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def setting(value: object) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 300 else f"{text[:300]}\u2026"


def _code(value: object) -> str:
    """Markdown in which nothing can end the span or the table's cell."""
    return "`" + re.sub(r"[`|\s]+", " ", setting(value)) + "`"


def _blanked(value: object) -> object:
    """Before escaping, which would hide a secret from the search."""
    return type(value)(redact(value)) if isinstance(value, str) else value


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=template.endswith(".html"),
        finalize=_blanked,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": number,
        "setting": setting,
        "code": _code,
        "interval": interval_text,
        "bytes": format_bytes,
        "duration": format_duration,
    }
    return environment.get_template(template).render(values)
