"""Where models, data and output live: on the hub, on a claim, in a bucket or at a plain path."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

BUCKET_SCHEMES = ("s3", "gs", "az")  # Azure calls its buckets containers
BUCKET_FORMS = "s3://bucket/path, gs://bucket/path, az://container/path"

_HUB = r"hf://[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$"
_CLAIM = r"pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/|$)"
_BUCKET_NAME = rf"({'|'.join(BUCKET_SCHEMES)})://[A-Za-z0-9][A-Za-z0-9_.-]*"
_BUCKET = rf"{_BUCKET_NAME}(/|$)"
_JOB = r"job://[a-z0-9]([a-z0-9.-]*[a-z0-9])?/?$"
_PLAIN = r"[^:]*$|[^:]*:[^/]|/"
_PARENT = r"(^|/)[.][.](/|$)"


@dataclass(frozen=True)
class Location:
    scheme: str  # "" for a plain path
    root: str  # the claim, the bucket, the hub repository or the job
    path: str

    @classmethod
    def parse(cls, text: str) -> "Location":
        scheme, separator, rest = text.partition("://")
        if not separator or "/" in scheme:
            return cls("", "", text)
        if scheme == "hf":
            return cls(scheme, rest.rstrip("/"), "")
        root, _, path = rest.partition("/")
        return cls(scheme, root, path.strip("/"))

    @property
    def is_in_bucket(self) -> bool:
        return self.scheme in BUCKET_SCHEMES


def _location_checks(forms: str, *patterns: str) -> tuple[object, object]:
    allowed = f"^({'|'.join(patterns)})"
    wrong_form, climbs = f"must be {forms}", "must not contain '..' as a folder; write the path out"

    def check(text: str) -> str:
        if not re.search(allowed, text):
            raise ValueError(wrong_form)
        if re.search(_PARENT, text):
            raise ValueError(climbs)
        return text

    rules: list = [
        {"rule": f"self.matches('{allowed}')", "message": wrong_form},
        {"rule": f"!self.matches('{_PARENT}')", "message": climbs},
    ]
    return Field(min_length=1, max_length=512, json_schema_extra={"x-kubernetes-validations": rules}), AfterValidator(
        check
    )


_INPUT_SCHEMA, _INPUT_CHECK = _location_checks(
    f"hf://org/name, pvc://claim/path, {BUCKET_FORMS} or a path", _HUB, _CLAIM, _BUCKET, _PLAIN
)
_MODEL_SCHEMA, _MODEL_CHECK = _location_checks(
    f"hf://org/name, pvc://claim/path, {BUCKET_FORMS}, job://name or a path", _HUB, _CLAIM, _BUCKET, _JOB, _PLAIN
)
_RESULT_SCHEMA, _RESULT_CHECK = _location_checks(
    f"pvc://claim/path, {BUCKET_FORMS}, job://name or a path", _CLAIM, _BUCKET, _JOB, _PLAIN
)
_OUTPUT_SCHEMA, _OUTPUT_CHECK = _location_checks(f"pvc://claim/path, {BUCKET_FORMS} or a path", _CLAIM, _BUCKET, _PLAIN)
_HUB_SCHEMA, _HUB_CHECK = _location_checks(
    "hf://org/name", r"hf://[A-Za-z0-9][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*/?$"
)
_FUNCTION_SCHEMA, _FUNCTION_CHECK = _location_checks(
    "a file on a claim, in a bucket or at a path, and a function in it, as in pvc://claim/rewards.py:name",
    f"(pvc://[a-z0-9][a-z0-9.-]*/|{_BUCKET_NAME}/)?[^:]+[.]py:[A-Za-z_][A-Za-z0-9_]*$",
)
FunctionLocation = Annotated[str, _FUNCTION_SCHEMA, _FUNCTION_CHECK]
HubLocation = Annotated[str, _HUB_SCHEMA, _HUB_CHECK]
InputLocation = Annotated[str, _INPUT_SCHEMA, _INPUT_CHECK]
ModelLocation = Annotated[str, _MODEL_SCHEMA, _MODEL_CHECK]
ResultLocation = Annotated[str, _RESULT_SCHEMA, _RESULT_CHECK]
OutputLocation = Annotated[str, _OUTPUT_SCHEMA, _OUTPUT_CHECK]


def is_input_location(text: str) -> bool:
    is_known_form = re.match("|".join((_HUB, _CLAIM, _BUCKET, _PLAIN)), text)
    return len(text) <= 512 and bool(is_known_form) and not re.search(_PARENT, text)
