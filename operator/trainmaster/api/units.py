"""Durations and Kubernetes quantities."""

import math
import re
from typing import Annotated

from pydantic import Field, PlainValidator, WithJsonSchema

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_FACTORS = {"": 1.0, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_FACTORS |= {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_QUANTITY = r"^([0-9]+(?:\.[0-9]+)?)(m|k|M|G|T|Ki|Mi|Gi|Ti)?$"


def seconds(duration: str) -> int:
    return sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)([dhms])", duration))


def format_duration(total: float) -> str:
    """The two largest units, as in `1h5m`."""
    left = max(0, round(total))
    parts: list[str] = []
    for unit, size in _SECONDS.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def format_bytes(size: float) -> str:
    """As a quantity that Kubernetes reads too, rounded up."""
    if size < 2**30:
        return f"{math.ceil(size / 2**20)}Mi"
    return f"{math.ceil(size / 2**30 * 10) / 10:.1f}".removesuffix(".0") + "Gi"


def amount(quantity: object) -> float:
    match = re.fullmatch(_QUANTITY, str(quantity))
    if not match or not isinstance(quantity, int | str):
        raise ValueError("must be a whole number or a quantity such as 500m or 64Gi")
    return float(match[1]) * _FACTORS[match[2] or ""]


def _checked_quantity(value: int | str) -> int | str:
    if amount(value) >= 2**63:
        raise ValueError("is larger than any quantity that Kubernetes takes")
    return value


Duration = Annotated[str, Field(pattern=r"^([0-9]{1,5}[dhms]){1,4}$")]
Quantity = Annotated[
    int | str,
    PlainValidator(_checked_quantity),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": _QUANTITY, "minimum": 0}),
]
