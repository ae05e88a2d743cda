"""The layout of one CSV file: its dialect, its columns and the offset of its data."""

import csv
import io
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from zmr.formats.csv.detection import find_table, looks_like_data
from zmr.formats.csv.dialect import Dialect, get_dialect
from zmr.formats.csv.fields import FieldParser, create_field_parsers
from zmr.formats.csv.options import CsvOptions
from zmr.formats.csv.sample import Row, Sample, Table
from zmr.formats.text.reader import TextRangeReader


@dataclass
class Layout:
    """What the options and the sample determine about a file."""

    dialect: Dialect
    data_offset: int
    names: list[str]
    """The name of each field of a row. Empty if rows are tuples."""
    field_count: int
    """The usual number of fields in a row, which differs from the number of `names` by trailing separators."""
    unused_indexes: list[int] = field(default_factory=list)
    """The columns with no name and no value in the sample. A record has such a field only if it is not empty."""
    header_row: bytes = b""
    """For detecting a repeated header in concatenated files. Empty if `header=` is set or there is one column."""
    parsers: dict[int, FieldParser] = field(default_factory=dict)
    """By field index, for the columns in `types`."""
    has_preamble: bool = False
    """Whether a title, empty rows, a byte order mark or `sep=` precede the first row."""

    def list_omitted_indexes(self) -> list[int]:
        """Return the indexes of the fields that a usual row has, but its record does not."""
        if not self.names:
            return []
        unused_indexes = [index for index in self.unused_indexes if index < self.field_count]
        return unused_indexes + list(range(len(self.names), self.field_count))


def detect_layout(
    source: TextRangeReader, sample: Sample, options: CsvOptions, partition_columns: Collection[str], is_exact: bool
) -> Layout:
    """Return the layout of the file that starts with `sample`. With `is_exact`, zmr wrote it, so its header is intact.

    Raise ValueError if the layout is ambiguous.
    """
    encoding = source.chunk_encoding
    if is_exact:
        dialect = get_dialect(options.delimiter, options.quote_character, options.escape)
        table, index = Table(sample, dialect, encoding), 0
    else:
        table, index = find_table(sample, options, encoding)
    names = list(options.names or ())
    if is_exact and options.header and sample.lines and (not table.rows or table.rows[0].first_line):
        table.rows.insert(0, Row(["_"], 0, 1, False))  # The header has only blank names.
    if not table.rows:
        layout = Layout(
            table.dialect,
            sample.offset,
            names,
            len(names) or 1 + b"".join(sample.lines[:1]).count(table.dialect.separator.encode()),
        )
        if options.header is not False and not names:
            if sample.remainder:
                raise ValueError("the file starts with too many empty rows to find its header: set skip_lines=")
            layout.data_offset += sum(map(len, sample.lines))
        layout.parsers = _resolve_types(layout, sample, table, 0, options, partition_columns, encoding)
        return layout
    row = table.rows[index]
    raw_row = source.strip_byte_order_mark(b"".join(sample.lines[row.first_line : row.end_line]))
    has_header = options.header is not False
    if names and options.header is None:
        has_header = [name.casefold() for name in row.fields[: row.used_count]] == [
            name.strip().casefold() for name in names
        ]
    is_padded = options.separator is None and _is_padded(table, index, sample, has_header)
    dialect = get_dialect(table.dialect.separator, options.quote_character, options.escape, is_padded)
    if dialect != table.dialect and table.dialect.is_padded:
        table = _reparse_table(table, index, sample, dialect, encoding)
    layout = Layout(dialect, sample.offset, names, len(names) or len(row.fields))
    layout.has_preamble = bool(sample.offset or (has_header and row.first_line))
    if has_header:
        layout.data_offset += sum(map(len, sample.lines[: row.end_line]))
        if options.header is None and len(row.fields) > 1:
            layout.header_row = raw_row.rstrip(b"\r\n")
    if has_header and not names:
        layout.names = _parse_header(source.decode_text(dialect.standardize_rows(raw_row)), dialect)
        if not is_exact:
            _validate_header(table, index, options)
            _repair_names(layout, table, index, options)
        layout.field_count = len(layout.names)
    if layout.names and not is_exact:
        _allow_trailing_separators(layout, table.rows[index + has_header :], table.width)
    layout.parsers = _resolve_types(layout, sample, table, index + has_header, options, partition_columns, encoding)
    return layout


def _reparse_table(table: Table, index: int, sample: Sample, dialect: Dialect, encoding: str) -> Table:
    """Parse the rows after `index` again, without the padding that detection assumed."""
    rows, table = table.rows[: index + 1], Table(sample, dialect, encoding)
    table.rows = rows + [row for row in table.rows if row.first_line >= rows[-1].end_line]
    return table


def _is_padded(table: Table, index: int, sample: Sample, has_header: bool) -> bool:
    """Return whether spaces surround the fields of the header or, without one, those of every row."""
    separator, quote = table.dialect.separator.encode(), (table.dialect.quote or "\n").encode()

    def has_padding(row: Row, padding: bytes) -> bool:
        unquoted_parts = b"".join(sample.lines[row.first_line : row.end_line]).split(quote)[::2]
        return any(padding in part for part in unquoted_parts)

    first, *others = table.rows[index:]
    if separator == b" " or len(first.fields) == 1:
        return False
    if not has_header:
        return all(has_padding(row, separator + b" ") or has_padding(row, b" " + separator) for row in [first, *others])
    if has_padding(first, separator + b" "):
        return True
    return has_padding(first, b" " + separator) and any(has_padding(row, b" " + separator) for row in others)


def _parse_header(text: str, dialect: Dialect) -> list[str]:
    if text.startswith(('{"', '[{"')):
        raise ValueError(f"the header looks like JSON: set read={'jsonl' if text[0] == '{' else 'json'!r}")
    try:
        return next(csv.reader([text], **dialect.reader_options))
    except csv.Error as error:
        raise ValueError(f"the header has invalid quoting ({error}): check separator=, quote= and escape=") from None


def _validate_header(table: Table, index: int, options: CsvOptions) -> None:
    names = table.rows[index].fields
    summary = f"{names!r:.200}"
    if len(names) == 1 and table.width > 1 and len(table.rows[index + 1].fields) > 1:
        raise ValueError(
            f"the header {summary} has one column, but the next row has more: set skip_lines= if a title precedes "
            "the header, header=False if there is none, or separator= if the values are not separated"
        )
    is_known_header = options.header or not names[0] or not options.types.keys().isdisjoint(names)
    if not is_known_header and looks_like_data(table, index):
        suggestion = "set header=False or names= if it is, skip_lines= if it precedes the header, otherwise header=True"
        raise ValueError(f"{summary} looks like data: {suggestion}")


def _repair_names(layout: Layout, table: Table, index: int, options: CsvOptions) -> None:
    """Give each column a unique name, spelled as in `types`."""
    names = layout.names if options.separator else [name.strip() for name in layout.names]
    for key in options.types:
        if isinstance(key, str) and (key not in names or names.count(key) > 1):
            matches = [column for column, name in enumerate(names) if name.strip().casefold() == key.casefold()]
            if len(matches) > 1:
                raise ValueError(f"types= names {key!r}, which matches several columns: set names= with header=True")
            if matches and names[matches[0]] not in options.types:
                names[matches[0]] = key
    has_index_column = index == 0 and "" not in names[1:]
    reserved_names, unique_names = set(names), dict[str, None]()
    for column, name in enumerate(names):
        if not name and not has_index_column and not table.list_values(column, index + 1):
            layout.unused_indexes.append(column)
        # The first column of a data frame is its index, and keeps the empty name.
        base_name = name if name or column == 0 else f"column{column}"
        unique_name, suffix = base_name, 0
        while unique_name in unique_names or (unique_name != name and unique_name in reserved_names):
            suffix += 1
            unique_name = f"{base_name}_{suffix if suffix < 100 else column + suffix}"
        unique_names[unique_name] = None
    layout.names = list(unique_names)


def _allow_trailing_separators(layout: Layout, rows: list[Row], width: int) -> None:
    """Accept the usual field count of `rows` if it differs from that of the names only by unused columns."""
    name_count = len(layout.names)
    if width > name_count:
        if all(row.used_count <= name_count for row in rows if len(row.fields) == width):
            layout.field_count = width
    elif rows and set(range(width, name_count)) <= set(layout.unused_indexes):
        layout.field_count = width


def _resolve_types(
    layout: Layout,
    sample: Sample,
    table: Table,
    first_data_index: int,
    options: CsvOptions,
    partition_columns: Collection[str],
    encoding: str,
) -> dict[int, FieldParser]:
    names, columns = layout.names, dict[int, Any]()
    for column in options.types:
        if column in partition_columns or (not table.rows and not names and not isinstance(column, int)):
            continue
        if not (column in names if names else isinstance(column, int)):
            raise ValueError(f"types= names {column!r}, but the columns are {names or 'numbered'}")
        columns[names.index(column) if names else column] = column
    layout.unused_indexes = [index for index in layout.unused_indexes if index not in columns]
    if not columns:
        return {}
    # A value that decides the decimal mark or the order of day and month may come after many that do not.
    first_line = table.rows[first_data_index - 1].end_line if first_data_index else 0
    text = layout.dialect.standardize_rows(b"".join(sample.lines[first_line:])).decode(encoding, "replace")
    reader_options: dict[str, Any] = {**layout.dialect.reader_options, "strict": False}
    rows = list(csv.reader(io.StringIO(text, newline=""), **reader_options))
    return create_field_parsers(dict(sorted(columns.items())), options, layout.dialect.separator, rows)
