"""The writer of CSV and TSV files."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from zmr.errors import FatalError
from zmr.formats.base import describe_value, iter_batch_records
from zmr.formats.csv.options import CsvOptions
from zmr.formats.text.writer import TextOutput, TextSink

if TYPE_CHECKING:
    import pyarrow as pa

DICT_ROWS, TUPLE_ROWS = b"dicts", b"tuples"
"""`file_metadata`, which for dicts ends with their names as JSON. Without `names`, only dicts get a header."""
_NUMBER_TYPES = frozenset({int, float, bool})


class CsvSink(TextSink):
    """Writes rows with the same quoting as the `csv` module, but faster."""

    def __init__(self, file: TextOutput, options: CsvOptions) -> None:
        super().__init__(file)
        self._separator = options.delimiter
        self._quote = options.quote_character
        self._escape = options.escape
        self._null_text = options.null_texts[0] if options.null_texts else None
        self._is_standard = self._escape is None and self._null_text is None
        """Whether the fast paths apply."""
        self._has_header = options.header is not False
        self._special_characters = self._separator + "\r\n" + (self._quote or "")
        self._find_special_character = re.compile(f"[{re.escape(self._special_characters)}]").search
        self._names: tuple[Any, ...] | None = None
        self._row_template, self._column_count = "", -1
        if names := options.stored_column_names:
            self._set_column_names(names)

    def write_records(self, records: Iterable[Any]) -> None:
        """Write each dict or tuple in `records` as a row."""
        if not self._is_standard:
            self._write_each_record(records)
            return
        append, remaining_bytes = self._lines.append, self._remaining_bytes
        separator, quote = self._separator, self._quote or "\n"
        separator_free_types = frozenset() if separator.isalnum() or separator in "+-." else _NUMBER_TYPES
        for record in records:
            if type(record) is tuple and len(record) == self._column_count and self.file_metadata is not DICT_ROWS:
                row = record
            elif type(record) is dict and tuple(record) == self._names:
                row = tuple(record.values())
            else:
                row = self._convert_to_row(record)
            for value in row:  # This loop is hot, so its test is inline.
                if (separator in value) if type(value) is str else (type(value) not in separator_free_types):
                    line = ""
                    break
            else:
                # Pairs are the most common rows, and an f-string is faster than a template.
                line = f"{row[0]}{separator}{row[1]}" if len(row) == 2 else self._row_template % row
            if not line or quote in line or "\n" in line or "\r" in line:
                line = self._format_row(row)
            append(line)
            remaining_bytes -= len(line)
            if remaining_bytes < 0:
                remaining_bytes = self._flush_lines()
        self._remaining_bytes = remaining_bytes

    def _write_each_record(self, records: Iterable[Any]) -> None:
        for record in records:
            fields = list(map(self._format_nullable_field, self._convert_to_row(record)))
            self._lines.append(line := self._separator.join(fields))
            self._remaining_bytes -= len(line) + 1
            if self._remaining_bytes < 0:
                self._remaining_bytes = self._flush_lines()

    def _format_nullable_field(self, value: Any) -> str:
        if value is None:
            return self._null_text or ""
        [text] = self._format_fields([value])
        if text and text == self._null_text:
            raise FatalError(f"{describe_value(value)} would be read as None, since null={text!r}: set another null=")
        return text or self._quote_field("") if self._null_text == "" else text

    def write_batch(self, batch: pa.RecordBatch) -> None:
        """Write the rows of `batch`. The first is written as a dict, which sets or validates the column names."""
        self.write_records(iter_batch_records(batch[:1]))
        if tuple(batch.schema.names) == self._names and self._can_render_columns(batch.num_columns):
            self._render_columns(batch[1:].columns)
        else:
            self.write_records(iter_batch_records(batch[1:]))

    def write_columns(self, columns: Sequence[pa.Array]) -> bool:
        """Write `columns` as tuple rows if no value needs quotes, and return whether they were written."""
        from zmr.formats.arrow.text_rendering import is_renderable

        matches_rows = self.file_metadata is not DICT_ROWS and (not self._names or len(columns) == self._column_count)
        if not (matches_rows and self._can_render_columns(len(columns))):
            return False
        if not all(is_renderable(column, self._special_characters) for column in columns):
            return False
        self._convert_to_row(tuple(columns))  # Records that this part has tuple rows.
        self._render_columns(columns)
        return True

    def close(self) -> None:
        """Write the buffered rows and stage the file."""
        super().close()
        if self.file_metadata is DICT_ROWS:
            self.file_metadata += json.dumps(list(map(str, self._names or ()))).encode()

    def _can_render_columns(self, column_count: int) -> bool:
        """Return whether numbers and empty fields never need quotes."""
        return self._is_standard and column_count > 1 and set(self._special_characters).isdisjoint("-+.e0123456789")

    def _render_columns(self, columns: Sequence[pa.Array]) -> None:
        from zmr.formats.arrow import text_rendering

        if not len(columns[0]):
            return
        text_columns: list[pa.Array] = []
        for column in columns:
            if text_rendering.is_plain_text(column, self._special_characters):
                text_columns.append(column)
            elif self._quote and text_rendering.is_string_type(column.type):
                text_columns.append(text_rendering.quote_column(column, self._special_characters, self._quote))
            else:
                text_columns.append(text_rendering.render_as_text(column, self._format_fields, null_text=""))
        self._flush_lines()
        self._file.write(text_rendering.render_delimited_rows(text_columns, self._separator))

    def _convert_to_row(self, record: Any) -> tuple[Any, ...]:
        """Validate `record`, and return its values in column order. The first record determines the columns."""
        if isinstance(record, Mapping) and record and self.file_metadata is not TUPLE_ROWS:
            if self._names is None:
                self.file_metadata = DICT_ROWS
                self._set_column_names(list(record))
            names = self._names or ()
            if unknown_names := record.keys() - names:
                message = f"{describe_value(record)} has {min(map(repr, unknown_names))}"
                raise FatalError(f"{message}, which is not among the columns {list(names)}: list them all with names=")
            return tuple(map(record.get, names))
        if isinstance(record, tuple | list) and record and self.file_metadata is not DICT_ROWS:
            if self._names is None:
                self.file_metadata = TUPLE_ROWS
                self._set_column_count(len(record))
            elif len(record) != self._column_count:
                raise FatalError(f"{describe_value(record)} does not match the columns {list(self._names)}")
            return tuple(record)
        raise FatalError(f"rows must be either all dicts or all tuples, but one is {describe_value(record)}")

    def _set_column_names(self, names: Sequence[Any]) -> None:
        self._names = tuple(names)
        self._set_column_count(len(names))
        if self._has_header:
            self._file.has_header = True
            self._lines.append(self._format_row(names))

    def _set_column_count(self, column_count: int) -> None:
        self._column_count = column_count
        self._row_template = self._separator.replace("%", "%%").join(["%s"] * column_count)

    def _format_row(self, row: Iterable[Any]) -> str:
        # Readers skip a blank line, so a single empty field is quoted.
        return self._separator.join(self._format_fields(row)) or self._quote_field("")

    def _format_fields(self, values: Iterable[Any]) -> list[str]:
        texts = [value if type(value) is str else _format_value(value) for value in values]
        return [self._quote_field(text) if self._find_special_character(text) else text for text in texts]

    def _quote_field(self, text: str) -> str:
        if not self._quote:
            raise FatalError(f"{describe_value(text)} needs quotes, but the writer has quote=None")
        if self._escape:
            text = text.replace(self._escape, 2 * self._escape)
        return self._quote + text.replace(self._quote, (self._escape or self._quote) + self._quote) + self._quote


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    if type(value) in _NUMBER_TYPES or isinstance(value, str | tuple):
        return str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        raise FatalError(f"cannot write {describe_value(value)} as a text field: decode it, or write parquet")
    # `str` abbreviates a long NumPy array, and the `values` argument of reduce.
    if type(value).__module__ == "numpy" and value.ndim:
        return str(value.tolist())
    return str(list(value) if isinstance(value, Sequence) else value)
