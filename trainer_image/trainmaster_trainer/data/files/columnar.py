"""Parquet and Arrow."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.rows import DeclaredLabel


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives every object the keys of all the others, as nulls, and keeps values of mixed types as JSON text."""
    if value is None or (isinstance(value, float) and math.isnan(value)):  # as pandas writes a missing value
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    is_nested_list = (
        isinstance(value, list) and hasattr(kind, "value_type") and not pyarrow.types.is_primitive(kind.value_type)
    )
    return [_as_written(item, kind.value_type) for item in value] if is_nested_list else value


def _class_labels(schema: Any) -> dict[str, dict[int, DeclaredLabel]]:
    """`datasets` stores a ClassLabel as numbers, with their names in the schema. -1 is a missing one."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    features = {
        name: each[0] if isinstance(each, list) else each.get("feature", each) for name, each in features.items()
    }
    named = {name: tuple(each["names"]) for name, each in features.items() if "names" in each and name in schema.names}
    return {
        column: {number: DeclaredLabel.of(names, number) for number in range(-1, len(names))}
        for column, names in named.items()
    }


def _named(value: Any, labels: dict[int, DeclaredLabel]) -> Any:
    if isinstance(value, list):
        return [_named(each, labels) for each in value]
    return labels.get(value, value) if isinstance(value, int) else value


def rows_at_once(schema: Any) -> int:
    return 16 if any("binary" in str(kind) for kind in schema.types) else 512  # which may be photographs


def rows_of(batches: Iterable[Any], schema: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    kinds, labels = dict(zip(schema.names, schema.types, strict=True)), _class_labels(schema)
    for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), start=1):
        row = {name: _as_written(value, kinds[name]) for name, value in values.items()}
        yield f"row {number}", row | {name: _named(row[name], each) for name, each in labels.items()}


def read_columnar(kind: str, content: IO[bytes], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        if kind == "parquet":
            file = pyarrow.parquet.ParquetFile(
                content, pre_buffer=False, buffer_size=1 << 20, arrow_extensions_enabled=True
            )
            yield from rows_of(file.iter_batches(rows_at_once(file.schema_arrow)), file.schema_arrow)
        else:
            yield from rows_of(stream := pyarrow.ipc.open_stream(content), stream.schema)
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError, KeyError, RecursionError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # not the file's fault
            raise
        raise Failure(Reason.BAD_DATA, f"{name} is not a whole {kind} file ({error}). Copy it again.") from error
