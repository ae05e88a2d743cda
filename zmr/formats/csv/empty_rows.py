"""Decides whether a row of only separators is a spreadsheet's padding, or a record in which every value is null."""

from functools import cached_property

from zmr.formats.csv.layout import Layout
from zmr.formats.csv.options import CsvOptions
from zmr.formats.csv.sample import Sample
from zmr.formats.text.reader import TextRangeReader
from zmr.task_context import current_task


class EmptyRowPolicy:
    """Applies `empty_rows`. Without it, decides from the file, and counts each decision for the job's report."""

    def __init__(self, source: TextRangeReader, options: CsvOptions, layout: Layout, sample: Sample) -> None:
        self._source, self._options, self._layout = source, options, layout
        # Spreadsheets end lines with CRLF, and data frame libraries write no preamble and no semicolons by default.
        has_carriage_return = any(line.endswith((b"\r\n", b"\r")) for line in sample.lines[:1])
        self._is_spreadsheet_export = has_carriage_return or layout.has_preamble or layout.dialect.separator == ";"

    def should_keep_row(self, field_count: int, offset: int) -> bool:
        """Return whether the row at `offset`, which has `field_count` empty fields, is a record."""
        if self._options.empty_rows:
            return self._options.empty_rows == "keep"
        if self._is_spreadsheet_export or field_count != self._layout.field_count:
            is_record = False
        elif self._is_part_file:
            return True
        else:
            is_record = offset < self._padding_offset
        current_task.engine_counters["zmr.kept_empty_rows" if is_record else "zmr.skipped_empty_rows"] += 1
        return is_record

    def should_keep_line(self, offset: int) -> bool:
        """Return whether the empty line at `offset`, in a file of one column, is a record. Raise if it is ambiguous."""
        if self._options.empty_rows:
            return self._options.empty_rows == "keep"
        # Databases write a null as an empty line, and editors add empty lines that are not rows.
        if self._is_part_file or offset < self._padding_offset:
            suggestion = "set empty_rows='keep' if it is an empty value, or empty_rows='skip' if it is not a row"
            raise ValueError(f"the line is empty, and the file has one column: {suggestion}")
        current_task.engine_counters["zmr.skipped_empty_rows"] += 1
        return False

    @property
    def _is_part_file(self) -> bool:
        """Whether the file is named as Spark, Hadoop and zmr name their outputs, which have no padding."""
        return self._source.path.rpartition("/")[2].startswith("part-")

    @cached_property
    def _padding_offset(self) -> int:
        empty_fields = self._layout.dialect.separator.encode() + b" " if self._layout.field_count > 1 else b""
        return self._source.find_content_end(empty_fields + b"\r\n")
