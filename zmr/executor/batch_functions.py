"""Converts the arguments and the results of `map_batch` and `reduce_batch` to and from Arrow."""

import gc
import reprlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set, ValuesView
from functools import partial
from itertools import batched, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zmr.errors import FatalError
from zmr.executor.attempt_context import add_engine_counters
from zmr.executor.cogroup import CogroupBatch
from zmr.formats.arrow.conversion import make_array, make_record_batch
from zmr.formats.arrow.type_rules import resolve_type
from zmr.formats.base import Block, Sink
from zmr.graph.operators import PerBatch
from zmr.graph.stage import ValueOrder
from zmr.serialization.record_repr import format_record
from zmr.shuffle import arrow_buffers, key_column, value_column
from zmr.shuffle.arrow_buffers import Array, NumpyArray
from zmr.shuffle.grouping import GroupBatch
from zmr.shuffle.key_codec import MAX_KEY_BYTES, InvalidOutputError, validate_key_size
from zmr.shuffle.pair_batch import PairBatch
from zmr.shuffle.sort import sort_within_groups
from zmr.shuffle.spilled_values import SpilledValues
from zmr.shuffle.value_order import ValueSorter
from zmr.spill import compute_memory_budget
from zmr.units import format_size

_GROUP_MEMORY_FRACTION = 0.3
_DEFAULT_BATCH_RECORDS, _DEFAULT_BATCH_BYTES = 1024, 16_000_000
_MAX_UNMEASURED_RECORDS = 32
_MAX_MEASURED_DEPTH = 4

type LocatedBatch = tuple[Any, Callable[[], str]]
"""A list or an Arrow batch, and a function that describes the location of its first record."""


def iter_result_batches(result: Any, function_name: str) -> Iterator[pa.RecordBatch]:
    """Yield the non-empty batches of `result`: a batch, a table, a dict of columns, a sequence of these, or None."""
    if isinstance(result, pa.RecordBatch):
        yield from filter(len, [result])
    elif isinstance(result, dict) or hasattr(result, "__arrow_c_stream__"):
        table = result if isinstance(result, pa.Table) else _convert_to_table(result)
        yield from filter(len, table.to_batches())
    elif isinstance(result, Iterator | list):
        for item in result:
            yield from iter_result_batches(item, function_name)
    elif result is not None:
        expected = "an Arrow table or batch, or a dict of columns"
        raise InvalidOutputError(f"{function_name} must return {expected}, not {reprlib.repr(result)}")


def iter_batch_outputs(operator: PerBatch, batch: Any, name: str) -> Iterator[Any]:
    """Call the function of `operator`, and yield its non-empty lists or Arrow batches."""
    result = operator.function(batch) if len(batch) else None
    if operator.batch_format == "arrow":
        yield from iter_result_batches(result, name)
    elif isinstance(result, str | bytes | dict) or not isinstance(result, Iterable | None):
        raise InvalidOutputError(f"{name} must return a list of records, not {reprlib.repr(result)}")
    elif result is not None:
        yield from filter(None, [list(result)])


def iter_record_lists(records: Iterator[Any], batch_size: int | None) -> Iterator[list[Any]]:
    """Yield `records` in lists of `batch_size`, or by default in lists with a bounded length and size."""
    if batch_size:
        yield from map(list, batched(records, batch_size, strict=False))
        return
    for first_record in records:
        batch, size_bytes = [first_record], _estimate_size(first_record)
        while len(batch) < _DEFAULT_BATCH_RECORDS and size_bytes < _DEFAULT_BATCH_BYTES:
            # Measuring every record would cost more than many batch functions do.
            if not (chunk := list(islice(records, min(len(batch), _MAX_UNMEASURED_RECORDS)))):
                break
            batch += chunk
            size_bytes += _estimate_size(chunk[-1]) * len(chunk)
        yield batch


def _estimate_size(record: Any) -> int:
    """Return the memory that `record` takes, up to a nesting depth. Classes, modules and functions are shared."""
    size_bytes, objects = 0, [record]
    for _ in range(_MAX_MEASURED_DEPTH):
        size_bytes += sum(map(sys.getsizeof, objects))
        objects = gc.get_referents(*(item for item in objects if not (callable(item) or type(item) is type(sys))))
    return size_bytes


def convert_records(records: list[Any], operator: PerBatch) -> LocatedBatch:
    """Return `records` in the batch format of `operator`."""
    location = f"the record {format_record(records[0])}"
    try:
        return make_record_batch(
            records, "value", {}
        ) if operator.batch_format == "arrow" else records, lambda: location
    except FatalError as error:
        message = f"{operator.origin} cannot convert the batch that starts at {location} to Arrow"
        raise FatalError(f"{message}: {error}. Use batch_format='list'") from None


def resize_batches(batches: Iterable[tuple[pa.RecordBatch, Block]], batch_size: int | None) -> Iterator[LocatedBatch]:
    """Yield the rows of `batches`, each of which comes with its block, in batches of `batch_size`."""
    pending: list[LocatedBatch] = []
    pending_row_count = 0
    for batch, block in batches:
        if batch_size is None:
            yield batch, partial(block.describe_location, 0)
        start = 0
        while batch_size and start < len(batch):
            rows = batch.slice(start, batch_size - pending_row_count)
            pending.append((rows, partial(block.describe_location, start)))
            start, pending_row_count = start + len(rows), pending_row_count + len(rows)
            if pending_row_count == batch_size:
                yield _concat_batches(pending)
                pending, pending_row_count = [], 0
    if pending:
        yield _concat_batches(pending)


def _concat_batches(batches: list[LocatedBatch]) -> LocatedBatch:
    if len(batches) == 1:
        return batches[0]
    # A reader that infers types may infer different ones for each block.
    table = pa.concat_tables([pa.Table.from_batches([batch]) for batch, _ in batches], promote_options="permissive")
    return table.combine_chunks().to_batches()[0], batches[0][1]


def _convert_to_table(result: Any) -> pa.Table:
    """Convert `result`, and raise if Arrow changed a value in a pandas column of Python objects."""
    if isinstance(result, dict):
        result = {name: _convert_result_column(column, name) for name, column in result.items()}
        if all(isinstance(column, pa.Array | pa.ChunkedArray) for column in result.values()):
            return pa.Table.from_arrays(list(result.values()), list(result))
    table = pa.table(result)
    for (name, column), field in zip(result.items() if hasattr(result, "items") else (), table.schema, strict=False):
        if hasattr(column, "dropna") and column.dtype == object:
            resolve_type(column.dropna().tolist(), str(name), field.type)
    return table


def _convert_result_column(column: Any, name: str) -> Any:
    """Convert a column of Python objects, whose type Arrow would otherwise infer. Return a typed column unchanged."""
    if isinstance(column, np.ndarray) and column.ndim > 1:  # Each row is a list, such as an embedding.
        row_count, row_length, *item_shape = column.shape
        items = _convert_result_column(column.reshape(row_count * row_length, *item_shape), name)
        return pa.ListArray.from_arrays(np.arange(row_count + 1) * row_length, pa.array(items))
    if isinstance(column, np.ndarray):
        return make_array(column.tolist(), name) if len(column) and column.dtype.kind in "OSU" else column
    if isinstance(column, str | bytes):
        raise InvalidOutputError(f"column {name!r} must be a list or an array, not {reprlib.repr(column)}")
    if isinstance(column, list | tuple | Iterator | ValuesView | Set | deque):
        return make_array(list(column), name)
    return column


def convert_to_pair_batch(batch: pa.RecordBatch) -> PairBatch:
    """Encode a result of `map_batch` for the shuffle."""
    if sorted(batch.schema.names) != ["key", "value"]:
        raise InvalidOutputError(f"map_batch must return the columns 'key' and 'value', not {batch.schema.names}")
    keys = key_column.from_arrow(batch["key"])
    if keys.data.nbytes > MAX_KEY_BYTES:
        validate_key_size(pc.max(pc.binary_length(keys.data)).as_py())
    return PairBatch(keys, value_column.from_arrow(batch["value"]))


def write_batches(batches: Iterable[pa.RecordBatch], sink: Sink) -> None:
    """Write `batches` to `sink`, and count their rows as output records."""
    for batch in batches:
        sink.write_batch(batch)
        add_engine_counters(output_records=len(batch))


def iter_tables(
    cogroup: CogroupBatch, order: ValueOrder | None, memory_bytes: int
) -> Iterator[tuple[key_column.KeyColumn, dict[int, pa.Table]]]:
    """Yield consecutive key ranges of `cogroup`, each with a table by input index for every input that has rows in it.

    A range is bisected while its keys or values have no common Arrow type. Success thus depends only on each key's
    values, and not on which keys share a batch.
    """
    try:
        inputs = enumerate(cogroup.inputs)
        tables = {index: _build_group_table(batch, order, memory_bytes) for index, batch in inputs if batch}
    except Exception as error:
        if len(cogroup.keys) == 1 or not isinstance(error, FatalError):
            first_key, last_key = (reprlib.repr(cogroup.keys.get_key(index)) for index in (0, -1))
            error.add_note(f"in reduce_batch, on the table from key {first_key} to key {last_key}")
            raise
    else:
        yield cogroup.keys, tables
        return
    for half in cogroup.bisect_keys():
        yield from iter_tables(half, order, memory_bytes)


def _build_group_table(batch: GroupBatch, order: ValueOrder | None, memory_bytes: int) -> pa.Table:
    """Return a `key` and a `value` column with one row for each value in `batch`."""
    values = batch.values
    if isinstance(values, SpilledValues):
        if batch.sizes_bytes[0] > compute_memory_budget(memory_bytes, _GROUP_MEMORY_FRACTION):
            raise FatalError(
                f"key {reprlib.repr(batch.keys.get_key(0))} has {len(values):,} values "
                f"({format_size(batch.sizes_bytes[0])}), too many for reduce_batch in "
                f"{format_size(memory_bytes)} of memory. Increase --memory, or use reduce or combine"
            )
        values = value_column.concat_values(list(values.iter_columns()))
    group_ids = np.repeat(np.arange(len(batch), dtype=np.int32), batch.value_counts)
    if order:
        values = arrow_buffers.take_rows(values, _argsort_values(values, batch, group_ids, order.sort_key))
    if (keys := batch.keys.to_typed_column()) is None:
        keys = _convert_objects(batch.keys.to_python(), "key")
    columns = [arrow_buffers.take_rows(keys, group_ids), _unpickle_column(values, "value")]
    return pa.Table.from_arrays(columns, ["key", "value"])


def _unpickle_column(column: Array, name: str) -> Array:
    if not value_column.contains_opaque(column.type):
        return column
    if value_column.is_opaque(column.type) or column.null_count:
        return _convert_objects(value_column.to_python(column), name)
    fields = enumerate(value_column.get_tuple_fields(column))
    return value_column.make_tuple_column([_unpickle_column(field, f"{name}.{index}") for index, field in fields])


def _convert_objects(objects: Sequence[Any], name: str) -> Array:
    """Convert keys or values. Tuples of one length become a struct, as they do in a column that was never pickled."""
    non_null = [item for item in objects if item is not None]
    if not non_null or not all(isinstance(item, tuple) and 0 < len(item) == len(non_null[0]) for item in non_null):
        return make_array(objects, name)
    fields = [
        _convert_objects([None if item is None else item[index] for item in objects], f"{name}.{index}")
        for index in range(len(non_null[0]))
    ]
    null_mask = arrow_buffers.from_numpy(np.array([item is None for item in objects]))
    return pa.StructArray.from_arrays(fields, [str(index) for index in range(len(fields))], mask=null_mask)


def _argsort_values(
    values: Array, batch: GroupBatch, group_ids: NumpyArray, sort_key: Callable[[Any], Any] | None
) -> NumpyArray:
    """Return the row indices that sort `values` within each group."""
    if sort_key is None and not (values.null_count or pa.types.is_nested(values.type)):
        return sort_within_groups(group_ids, values)
    sort_keys = value_column.to_python(values)
    if sort_key is not None:
        sort_keys = [sort_key(value) for value in sort_keys]
    sorter, group_bounds = ValueSorter(sort_keys.__getitem__), pairwise(batch.starts.tolist())
    return np.array([row for start, end in group_bounds for row in sorter.sort_values(range(start, end))])
