"""Arrow schemas that widen to represent every value unchanged, and the casting and spilling of tables."""

from contextlib import suppress
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from zmr.errors import FatalError
from zmr.formats.arrow.conversion import make_array
from zmr.formats.arrow.type_rules import ARROW_ERRORS, get_type_category, widen_fields
from zmr.serialization.arrow_values import to_python_values


def deserialize_schema(data: bytes) -> pa.Schema:
    """Invert `Schema.serialize`."""
    return pa.ipc.read_schema(pa.py_buffer(data))


def widen_schema(left: pa.Schema, right: pa.Schema) -> pa.Schema:
    """Return a schema for the rows of both `left` and `right`, or raise FatalError."""
    return left if left == right else pa.schema(widen_fields(left, right))


def spill_table(file: IO[bytes], table: pa.Table | pa.RecordBatch) -> int:
    """Append `table` to `file` as an Arrow IPC stream, and return the number of bytes written."""
    start = file.tell()
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write(table)
    return file.tell() - start


def cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to `schema`, with nulls for missing columns. Raise FatalError if a value would change."""
    if table.schema == schema:
        return table
    if unknown_names := set(table.schema.names).difference(schema.names):
        raise FatalError(f"column {min(unknown_names)!r} is not in the schema, which has {schema.names}")
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    if len(columns) < table.num_columns:
        raise FatalError(f"the column names must be unique, but are {table.schema.names}")
    arrays = [
        _cast_column(columns[field.name], field) if field.name in columns else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def _cast_column(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    if column.type == field.type:
        return column
    if _is_checked_cast(column.type, field.type):
        with suppress(*ARROW_ERRORS):
            return column.cast(field.type)
    elif pa.types.is_float64(column.type) and pa.types.is_float32(field.type):
        rounded = column.cast(field.type)
        if pc.is_inf(rounded).equals(pc.is_inf(column)):
            return rounded
    # Converting through Python applies the rules for records, and names the invalid value.
    try:
        chunks = [make_array(to_python_values(chunk), field.name, field.type) for chunk in column.chunks]
    except ARROW_ERRORS as error:
        raise FatalError(f"column {field.name!r} cannot be cast to {field.type}: {error}") from None
    return pa.chunked_array(chunks, field.type)


def _is_checked_cast(source: pa.DataType, target: pa.DataType) -> bool:
    """Return whether Arrow's cast from `source` to `target` either preserves each value or raises an error."""
    if source in (target, pa.null()):
        return True
    if pa.types.is_dictionary(source):
        return _is_checked_cast(source.value_type, target)
    if pa.types.is_dictionary(target):
        return _is_checked_cast(source, target.value_type)
    match get_type_category(source), get_type_category(target):
        case "struct", "struct":
            types = {field.name: field.type for field in target}
            return all(field.name in types and _is_checked_cast(field.type, types[field.name]) for field in source)
        case "list", "list":
            return _is_checked_cast(source.value_type, target.value_type)
        case "map", "map":
            keys_are_checked = _is_checked_cast(source.key_type, target.key_type)
            return keys_are_checked and _is_checked_cast(source.item_type, target.item_type)
        case "timestamp", "timestamp":
            return (source.tz is None) == (target.tz is None)
        case "float", "float":
            return bool(source.bit_width <= target.bit_width)
        case "integer", "float":
            return bool(target != pa.float16())
        case ("integer", "decimal") | ("float" | "decimal", "integer"):
            return True
        case source_category, target_category:
            return source_category == target_category
