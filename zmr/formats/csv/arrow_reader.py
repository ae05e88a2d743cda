"""The fast path that parses CSV with Arrow."""

import codecs
from contextlib import suppress
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from zmr.errors import FatalError
from zmr.formats.arrow.conversion import ARROW_TYPES, make_array
from zmr.formats.arrow.text_rendering import make_string_scalar
from zmr.formats.arrow.type_rules import ARROW_ERRORS
from zmr.formats.csv.fields import FieldParser
from zmr.formats.csv.layout import Layout


def parse_csv_batch(data: bytes, encoding: str, layout: Layout, null_texts: tuple[str, ...]) -> pa.RecordBatch | None:
    """Parse the standardized `data`. Return None if the result could differ from that of Python's parser."""
    # Arrow would drop a byte order mark that is part of a row.
    if not data or data.startswith((codecs.BOM_UTF8, b"\r", b"\n")):
        return None
    if "" in null_texts and not data.endswith((b"\r", b"\n")):
        data += b"\n"  # Arrow would treat an empty last field as quoted if the field before it is.
    keys = list(map(str, range(layout.field_count)))
    read_options = csv.ReadOptions(use_threads=False, block_size=4 * len(data), column_names=keys, encoding=encoding)
    convert_options = csv.ConvertOptions(
        column_types=dict.fromkeys(keys, pa.string()),
        null_values=[""],
        strings_can_be_null="" in null_texts,
        quoted_strings_can_be_null=False,
    )
    dialect = {"delimiter": layout.dialect.separator, "quote_char": layout.dialect.quote or False}
    with suppress(*ARROW_ERRORS, FatalError):
        parse_options = csv.ParseOptions(**dialect, newlines_in_values=True, ignore_empty_lines=False)
        table = csv.read_csv(pa.BufferReader(data), read_options, parse_options, convert_options)
        # Unlike a column, a table does not copy a single chunk to combine it.
        columns = table.combine_chunks().to_batches()[0].columns
        # The search for a row of only empty fields stops at the first column that rules it out.
        if all(mask.true_count for mask in accumulate(map(_mask_empty_fields, columns), pc.and_)):
            return None
        omitted_indexes = layout.list_omitted_indexes()
        if any(_mask_empty_fields(columns[index]).false_count for index in omitted_indexes):
            return None
        if any(null_texts):
            null_values = make_array(list(filter(None, null_texts)), "null")
            columns = [_replace_with_nulls(column, pc.is_in(column, null_values)) for column in columns]
        for index, parser in layout.parsers.items():
            columns[index] = _convert_column(columns[index], parser)
        used_indexes = [index for index in range(len(columns)) if index not in omitted_indexes]
        return pa.record_batch({layout.names[index]: columns[index] for index in used_indexes})
    return None


def get_arrow_type(column_type: Any) -> pa.DataType | None:
    """Return the Arrow type for an entry of `types`, or None if it depends on the values, as a time zone does."""
    arrow_type = ARROW_TYPES.get(column_type)
    return None if arrow_type is None or pa.types.is_timestamp(arrow_type) else arrow_type


def _mask_empty_fields(column: pa.Array) -> pa.Array:
    mask = pc.equal(column, make_string_scalar("").cast(column.type))
    return pc.or_kleene(mask, column.is_null()) if column.null_count else mask


def _replace_with_nulls(column: pa.Array, mask: pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.nulls(1, column.type)[0], column)


def _convert_column(column: pa.Array, parser: FieldParser) -> pa.Array:
    if parser.column_type is str:
        return column
    arrow_type = get_arrow_type(parser.column_type)
    # Arrow parses numbers as Python does, but also accepts 0x10 and nan(1).
    if parser.parse_standard in (int, float) and not any(byte in column.buffers()[2].to_pybytes() for byte in b"xX("):
        with suppress(pa.ArrowInvalid):
            return _replace_with_nulls(column, _mask_empty_fields(column)).cast(arrow_type)
    return make_array(list(map(parser.convert_field, column.to_pylist())), parser.column, arrow_type)
