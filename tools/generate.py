"""Writes the files that are derived from the API's models: `make generate`."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from tools.dashboard import dashboard
from trainmaster.api.base import Json
from trainmaster.api.crd import custom_resource_definition, spec_schema, status_schema
from trainmaster.api.documents import dump_documents
from trainmaster.api.job import TrainingJob
from trainmaster.api.site import ClusterDefaults

ROOT = Path(__file__).parent.parent
_VALUES_SCHEMA = ROOT / "helm/trainmaster/values.schema.json"
_NOTICE = "Generated from operator/trainmaster/api by `make generate`."


def _kind(schema: Json) -> str:
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if schema.get("type") == "array":
        return f"list of {_kind(schema['items'])}"
    return schema.get("type", "quantity")


def _rows(schema: Json, prefix: str, seen: dict[str, str]) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        path, inner = prefix + name, field.get("items", field)
        required = " Required." if name in schema.get("required", ()) and not prefix.startswith("status") else ""
        twin = seen.setdefault(repr(inner["properties"]), path) if "properties" in inner else path
        same = f" Same keys as `{twin}`." if twin != path else ""
        description = field["description"].replace("|", "\\|")
        yield f"| `{path}` | {_kind(field)} | {description}{required}{same} |"
        if not same:
            yield from _rows(inner, f"{path}[]." if "items" in field else f"{path}.", seen)


def _field_reference() -> str:
    lines = [
        f"<!-- {_NOTICE} -->",
        "# Fields",
        "",
        "`kubectl explain trainingjob.spec` shows the same. A duration is written as `45s`, `10m` or `1h30m`.",
    ]
    for title, schema, prefix in (("spec", spec_schema(), ""), ("status", status_schema(), "status.")):
        lines += ["", f"## {title}", "", "| Field | Type | Meaning |", "|---|---|---|", *_rows(schema, prefix, {})]
    return "\n".join(lines) + "\n"


def _plain_schema(model: type[BaseModel]) -> Json:
    text = json.dumps(model.model_json_schema())
    return json.loads(text.replace('"x-kubernetes-int-or-string": true', '"type": ["integer", "string"]'))


def editor_schema() -> Json:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | _plain_schema(TrainingJob)


def _values_schema() -> Json:
    """The chart's, with the parts that the operator reads brought up to date."""
    schema, site = json.loads(_VALUES_SCHEMA.read_bytes()), _plain_schema(ClusterDefaults)
    schema["$defs"], reference = site.pop("$defs") | {"ClusterDefaults": site}, {"$ref": "#/$defs/ClusterDefaults"}
    schema["properties"] |= {"jobs": reference, "namespaceJobs": {"type": "object", "additionalProperties": reference}}
    return schema


def generated_files() -> dict[Path, str]:
    crd = f"# {_NOTICE}\n" + dump_documents([custom_resource_definition()])
    return {
        ROOT / "crds/trainingjobs.yaml": crd,
        ROOT / "helm/trainmaster/files/trainingjobs.yaml": crd,  # a chart cannot read outside its folder
        _VALUES_SCHEMA: json.dumps(_values_schema(), indent=2) + "\n",
        ROOT / "docs/fields.md": _field_reference(),
        ROOT / "schemas/trainingjob.json": json.dumps({"$comment": _NOTICE} | editor_schema(), indent=1) + "\n",
        ROOT / "helm/trainmaster/files/dashboard.json": json.dumps(dashboard(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for file, content in generated_files().items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(content, encoding="utf-8")
