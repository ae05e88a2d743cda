"""Resolves the names in `columns=`, which may be missing from a file or select a field of a struct."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from zmr.errors import FatalError
from zmr.serialization.arrow_values import EMPTY_DICT_TYPE

type FieldPath = tuple[str, ...]


def find_field_path(fields: pa.Schema | pa.StructType, name: str, file_path: str) -> FieldPath | None:
    """Return the path of the field `name`, or None. A dot selects a struct's field, unless it is part of a name."""
    if name in fields.names:
        return (name,)
    for field in fields:
        if not name.startswith(f"{field.name}.") or field.type in (pa.null(), EMPTY_DICT_TYPE):
            continue
        if not pa.types.is_struct(field.type):
            raise FatalError(
                f"{file_path}: cannot select {name!r}, because {field.name!r} is {field.type}, not a struct"
            )
        if inner_path := find_field_path(field.type, name[len(field.name) + 1 :], file_path):
            return field.name, *inner_path
    return None


def project_batch(batch: pa.RecordBatch, paths: dict[str, FieldPath | None]) -> pa.RecordBatch:
    """Return a batch with the field at each of `paths`, by name. A column whose path is None is null."""
    columns = [_select_field(batch, path) if path else pa.nulls(len(batch)) for path in paths.values()]
    return pa.RecordBatch.from_arrays(columns, list(paths))


def _select_field(batch: pa.RecordBatch, path: Sequence[str]) -> pa.Array:
    column = batch[path[0]]
    for name in path[1:]:
        column = pc.struct_field(column, [column.type.get_field_index(name)])
    return column
