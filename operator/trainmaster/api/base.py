"""Base classes of the API's models."""

import difflib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, GetJsonSchemaHandler, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

Json = dict[str, Any]
_MOST_PROBLEMS = 50


class Record(BaseModel):
    """Written by programs. Unknown keys are ignored, since stored records hold more than any one reader needs."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, allow_inf_nan=False)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


@dataclass(frozen=True)
class Rule:
    """A constraint across fields, stated for the API server (CEL) and for Python side by side."""

    field: str
    message: str
    cel: str
    holds: Callable[[Any], object]


def at_most_one(first: str, second: str) -> Rule:
    one, other = to_camel(first), to_camel(second)
    return Rule(
        other,
        f"set {one} or {other}, not both",
        f"!(has(self.{one}) && has(self.{other}))",
        lambda section: getattr(section, first) is None or getattr(section, second) is None,
    )


class Section(Record):
    """Written by people. As strict as the API server, so that the CLI and `kubectl apply` agree."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise PydanticCustomError("rule", "{message}", {"message": rule.message, "field": rule.field})
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> Json:
        schema = handler(core_schema)
        if cls.rules:
            handler.resolve_ref_schema(schema)["x-kubernetes-validations"] = [
                {"rule": rule.cel, "message": rule.message, "fieldPath": f".{rule.field}"} for rule in cls.rules
            ]
        return schema

    def stated(self) -> Json:
        """What the user wrote, without defaults."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


def _field_paths(model: type[BaseModel], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        yield (path := (*prefix, field.alias or name))
        kinds = [field.annotation]
        while kinds:
            if isinstance(kind := kinds.pop(), type) and issubclass(kind, Section):
                yield from _field_paths(kind, path)
            kinds += get_args(kind)


def _did_you_mean(model: type[BaseModel], place: list[Any]) -> str:
    """A near spelling in the same section, or the same name in another."""
    *section, typed = (part for part in place if isinstance(part, str))
    paths, wanted = list(_field_paths(model)), re.sub(r"[_-]", "", typed[:64]).lower()
    beside = {path[-1].lower(): path[-1] for path in paths if list(path[:-1]) == section}
    elsewhere = {path[-1].lower(): ".".join(path) for path in reversed(paths)}
    for names, cutoff in ((beside, 0.8), (elsewhere, 1.0), (beside, 0.6), (elsewhere, 0.8)):
        for close in difflib.get_close_matches(wanted, names, n=1, cutoff=cutoff):
            return f"; did you mean {names[close]}?"
    return ""


def describe_errors(error: ValidationError, root: str = "", model: type[BaseModel] | None = None) -> list[str]:
    """One `path: problem` line per error. Values are left out, because they may be secrets."""
    lines = []
    for problem in error.errors()[:_MOST_PROBLEMS]:
        parts, message = list(problem["loc"]), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "rule":
            parts.append(problem["ctx"]["field"])
        elif problem["type"] == "extra_forbidden":
            message = "unknown field" + (_did_you_mean(model, parts) if model else "")
        path = root + "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in parts)
        lines.append(f"{path.lstrip('.')}: {message}")
    return lines
