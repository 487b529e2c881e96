"""Parquet and Arrow."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from trainmaster.api.reasons import Failure, Reason


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives every object the keys of all the others, as nulls, and keeps values of mixed types as JSON text."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    is_nested_list = (
        isinstance(value, list) and hasattr(kind, "value_type") and not pyarrow.types.is_primitive(kind.value_type)
    )
    return [_as_written(item, kind.value_type) for item in value] if is_nested_list else value


def rows_of(batches: Iterable[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    number = 0
    for batch in batches:
        kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        for values in batch.to_pylist():
            number += 1
            yield f"row {number}", {name: _as_written(value, kinds[name]) for name, value in values.items()}


def read_columnar(kind: str, content: IO[bytes], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        if kind == "parquet":
            file = pyarrow.parquet.ParquetFile(
                content, pre_buffer=False, buffer_size=1 << 20, arrow_extensions_enabled=True
            )
            yield from rows_of(file.iter_batches(512))
        else:
            yield from rows_of(pyarrow.ipc.open_stream(content))
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError, KeyError, RecursionError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # not the file's fault
            raise
        raise Failure(Reason.BAD_DATA, f"{name} is not a whole {kind} file ({error}). Copy it again.") from error
