"""Finds the individual records that prevent a conversion to Arrow columns."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import pyarrow as pa

from zmr.errors import FatalError
from zmr.formats.arrow.conversion import make_record_batch
from zmr.formats.arrow.schemas import cast_table, widen_schema
from zmr.formats.base import describe_value

_MAX_CACHED_SIGNATURES = 10_000


def _compute_signature(value: Any) -> Any:
    """Return a key that is equal for values that a column either all accepts or all rejects."""
    if isinstance(value, str):
        return str, value.isascii() or value.encode(errors="ignore").decode() == value
    if isinstance(value, int):
        return type(value), value < 0, max(7, (~value if value < 0 else value).bit_length())
    if isinstance(value, dict):
        return tuple((key, _compute_signature(item)) for key, item in value.items())
    if isinstance(value, list):
        return type(value), frozenset(map(_compute_signature, value))
    if isinstance(value, tuple):
        return type(value), tuple(map(_compute_signature, value))
    return type(value), isinstance(value, float) and value.is_integer(), getattr(value, "tzinfo", None) is None


class RowValidator:
    """Accepts each record whose columns have a common type with those of the records that it accepted earlier.

    `convert_record` returns a table of one row, or raises FatalError.
    """

    def __init__(self, convert_record: Callable[[Any], pa.Table]) -> None:
        self._convert_record = convert_record
        self._schema = pa.schema([])
        self._valid_signatures: set[Hashable] = set()

    def validate_record(self, record: Any) -> None:
        """Raise FatalError if `record` cannot be converted together with the accepted records."""
        if (signature := _compute_signature(record)) in self._valid_signatures:
            return
        table = self._convert_record(record)
        schema = widen_schema(self._schema, table.schema)
        cast_table(table, schema)
        if schema != self._schema or len(self._valid_signatures) >= _MAX_CACHED_SIGNATURES:
            self._valid_signatures.clear()
        self._schema = schema
        self._valid_signatures.add(signature)


def find_unconvertible_records(
    records: Mapping[int, Any], column_name: str, types: Mapping[str, pa.DataType]
) -> dict[int, Exception]:
    """Return an error for each index of `records` that `make_record_batch` cannot take. The most common types win."""
    has_fields = 2 * sum(isinstance(record, dict) for record in records.values()) >= len(records)

    def convert_record(record: Any) -> pa.Table:
        if isinstance(record, dict) != has_fields:
            raise FatalError(f"it is {describe_value(record)}, but most are {'' if has_fields else 'not '}dicts")
        return pa.table(make_record_batch([record], column_name, types))

    indexes_by_signature: dict[Hashable, list[int]] = {}
    for index, record in records.items():
        indexes_by_signature.setdefault(_compute_signature(record), []).append(index)
    validator, errors = RowValidator(convert_record), dict[int, Exception]()
    # The second pass checks each group against the final types, as a large integer that precedes a float needs.
    for indexes in 2 * sorted(indexes_by_signature.values(), key=len, reverse=True):
        try:
            validator.validate_record(records[indexes[0]])
        except FatalError as error:
            errors |= dict.fromkeys(indexes, ValueError(f"the record cannot be a row of an Arrow batch: {error}"))
    return errors
