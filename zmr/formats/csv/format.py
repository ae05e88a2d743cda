"""The `csv` and `tsv` formats."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from zmr.errors import FatalError, UsageError
from zmr.formats.base import Block, MemoryPart, Part, Reader, Sink
from zmr.formats.csv.fields import create_standard_parser
from zmr.formats.csv.options import CsvOptions
from zmr.formats.csv.reader import CsvRangeReader
from zmr.formats.csv.writer import DICT_ROWS, TUPLE_ROWS, CsvSink
from zmr.formats.hive_partitioning import add_partition_columns, get_partition_columns
from zmr.formats.output_metadata import read_output_metadata
from zmr.formats.streams import MAX_RECORD_BYTES
from zmr.model.stages import FileRange


@dataclass(frozen=True, kw_only=True)
class Csv(CsvOptions):
    """Reads each row as a dict by column name, or as a tuple if the columns have no names."""

    name = "csv"

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the rows that start in `file_range`."""
        partition_columns = get_partition_columns(file_range)
        for name, (value, value_type) in partition_columns.items():
            if value_type is str and name in self.types:
                try:
                    parser = create_standard_parser(name, self.types[name])
                    partition_columns[name] = parser.convert_field(value), parser.column_type
                except ValueError as error:
                    raise FatalError(f"{file_range.path}: {error}") from None
        metadata = read_output_metadata(file_range.path)
        is_job_output = metadata.format == self.name
        options = self._resolve_options(metadata.format_options) if is_job_output else self
        reader = CsvRangeReader(options, file_range, list(partition_columns), is_job_output)
        return add_partition_columns(reader.read_blocks(arrow), partition_columns)

    def open_sink(self, part: Part) -> Sink:
        """Return a sink that writes `.csv` or `.tsv` files."""
        return CsvSink(self._create_file(part, f".{self.name}", self._get_row_pattern()), self)

    def match_existing_file(self, file_metadata: list[bytes], reader: Reader, file_range: FileRange) -> None:
        """Raise UsageError unless each part has the columns of `file_range`, or as many if those have no names."""
        row = next((row for block in reader.read_blocks(file_range) for row in block.to_records()), None)
        for metadata in file_metadata if row is not None else ():
            if metadata.startswith(DICT_ROWS):
                names = json.loads(metadata.removeprefix(DICT_ROWS))
                existing, new = (list(row), names) if isinstance(row, dict) else (len(row or ()), len(names))
                if existing != new:
                    raise UsageError(f"{file_range.path} has {existing} as columns, and the job writes {new}")

    def render_empty_file(self, file_metadata: Sequence[bytes]) -> bytes | None:
        """Return the header of the first part that has rows. DuckDB and pandas reject a file without one."""
        metadata = next(filter(None, file_metadata), b"")
        if all(file_metadata) or not metadata.startswith(DICT_ROWS):
            return None
        part = MemoryPart()
        replace(self, names=json.loads(metadata.removeprefix(DICT_ROWS)), by=()).open_sink(part).close()
        return part.content

    def _get_row_pattern(self) -> bytes:
        """Return a pattern for one row as `CsvSink` writes it."""
        if not self.quote_character:
            return rb"[^\n]*+\n"
        quote, escape = (re.escape(text.encode()) for text in (self.quote_character, self.escape or ""))
        content = (
            rb"(?:[^%b%b]++|%b.)*+" % (quote, escape, escape) if escape and escape != quote else rb"[^%b]*+" % quote
        )
        return rb"(?:[^%b\n]++|%b%b%b)*+\n" % (quote, quote, content, quote)

    def get_format_options(self, file_metadata: Sequence[bytes] = ()) -> dict[str, Any]:
        """Return the options that read the output back unchanged."""
        if any(metadata.startswith(DICT_ROWS) for metadata in file_metadata) and TUPLE_ROWS in file_metadata:
            raise FatalError(f"some parts of the {self.name} output have dicts and some have tuples: yield one type")
        options = {"separator": self.delimiter, "header": self.header is not False and TUPLE_ROWS not in file_metadata}
        options |= {"quote": self.quote_character, "names": self.stored_column_names, "empty_rows": "keep"}
        if self.escape or self.null_texts:
            options |= {"escape": self.escape, "null": list(self.null_texts[:1])}
        return super().get_format_options() | options | {"max_row_size": MAX_RECORD_BYTES}

    def _resolve_options(self, stored_options: dict[str, Any]) -> Csv:
        """Take unset options from the job that wrote the file, so that a first data row is not read as a header."""
        names = ("separator", "escape", "null", "header", "names", "empty_rows")
        options: dict[str, Any] = {name: stored_options.get(name) for name in names if getattr(self, name) is None}
        if self.quote is ...:
            options["quote"] = stored_options.get("quote", self.quote_character)
        return replace(self, **options)


@dataclass(frozen=True, kw_only=True)
class Tsv(Csv):
    """`Csv`, with a tab as the default separator."""

    name = "tsv"
