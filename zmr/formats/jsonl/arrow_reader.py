"""The fast path that parses JSON Lines with Arrow."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from zmr.formats.arrow.text_rendering import find_line_ends
from zmr.formats.arrow.type_rules import ARROW_ERRORS
from zmr.serialization.arrow_values import is_list, iter_leaf_arrays

_MAX_EXACT_INT = 2**53
_MAX_BRACKETS = 500


def parse_json_batch(data: bytes) -> pa.RecordBatch | None:
    """Parse the UTF-8 `data`. Return None if the result could differ from that of the record parser."""
    line_count = count_object_lines(data)
    if not line_count:
        return None
    options = pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pa.json.read_json(pa.BufferReader(data), options)
        # Arrow infers a timestamp for any string that resembles a date.
        schema = pa.schema(_replace_timestamp_types(pa.struct(table.schema)).fields)
        if schema != table.schema:
            table = pa.json.read_json(pa.BufferReader(data), options, pa.json.ParseOptions(explicit_schema=schema))
        table.validate(full=True)
    except ARROW_ERRORS:
        return None
    if len(table) != line_count or not table.num_columns:
        return None
    batch = table.combine_chunks().to_batches()[0]
    floats = (leaf for column in batch.columns for leaf in iter_leaf_arrays(column) if pa.types.is_floating(leaf.type))
    return None if any((pc.max(pc.abs(leaf)).as_py() or 0) >= _MAX_EXACT_INT for leaf in floats) else batch


def count_object_lines(data: bytes) -> int:
    """Return the line count, or 0 if a line is not in braces or could nest deeply enough to overflow Arrow's stack."""
    byte_values, ends = np.frombuffer(data, np.uint8), find_line_ends(data)
    starts = np.append(0, ends[:-1] + 1)
    last_offsets = ends - 1 - (byte_values[ends - 1] == ord("\r"))
    if not ((byte_values[starts] == ord("{")).all() and (byte_values[last_offsets] == ord("}")).all()):
        return 0
    is_long = ends - starts > 2 * _MAX_BRACKETS
    bounds = zip(starts[is_long].tolist(), ends[is_long].tolist(), strict=True)
    is_deep = any(data.count(b"[", start, end) + data.count(b"{", start, end) > _MAX_BRACKETS for start, end in bounds)
    return 0 if is_deep else len(ends)


def _replace_timestamp_types(arrow_type: pa.DataType) -> pa.DataType:
    """Return `arrow_type` with each timestamp type in it replaced by string."""
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_replace_timestamp_types(field.type)) for field in arrow_type])
    if is_list(arrow_type):
        return pa.list_(_replace_timestamp_types(arrow_type.value_type))
    return pa.string() if pa.types.is_timestamp(arrow_type) else arrow_type
