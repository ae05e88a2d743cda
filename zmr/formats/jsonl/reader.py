"""The `jsonl` format, which has one JSON value on each line, and its reader."""

import json
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import msgspec

from zmr.errors import FatalError, UsageError
from zmr.formats.base import Block, Part, Sink, describe_value
from zmr.formats.blocks import ArrowBlock, ListBlock, LocatedBlock
from zmr.formats.hive_partitioning import add_partition_columns, get_partition_columns
from zmr.formats.jsonl.array_detection import reject_array_document
from zmr.formats.jsonl.writer import JsonlSink
from zmr.formats.text.reader import TextFormat, TextRangeReader, TextRecordLocator
from zmr.formats.text.splitter import is_long_line
from zmr.model.stages import FileRange

if TYPE_CHECKING:
    import pyarrow as pa

# msgspec decodes, since orjson converts large integers to floats.
_decode_json = msgspec.json.Decoder().decode
_UNESCAPED_NAME = re.compile(r'[^"\\\x00-\x1f\ud800-\udfff]*')


@dataclass(frozen=True, kw_only=True)
class Jsonl(TextFormat):
    """Reads and writes each line as a JSON value. Blank lines are skipped."""

    name = "jsonl"

    columns: Sequence[str] | None = None
    """For reading: the fields to decode from each object. A missing field is None."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (names := self.columns) is None:
            return
        if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
            raise UsageError(f"columns must be a list of names, as in ['user', 'time'], not {names!r}")
        if not all(map(_UNESCAPED_NAME.fullmatch, names)):
            raise UsageError(f"names in columns cannot contain a quote, a backslash or a control character: {names!r}")

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the values of the lines that start in `file_range`."""
        partition_columns = get_partition_columns(file_range, self.columns)
        source = TextRangeReader(file_range, self.encoding, self.errors)
        reader = _JsonlRangeReader(source, self.columns, partition_columns)
        return add_partition_columns(reader.read_blocks(arrow), partition_columns)

    def open_sink(self, part: Part) -> Sink:
        """Return a sink that writes one `.jsonl` file."""
        return JsonlSink(self._create_file(part, ".jsonl"))


class _JsonlRangeReader:
    """Reads one file range. With `columns`, it decodes only those fields, and checks only the syntax of the others.

    A missing field is None, unless it is a partition column: then it is omitted, so that the directory's value applies.
    """

    def __init__(self, source: TextRangeReader, columns: Sequence[str] | None, partition_columns: Collection[str]):
        self._source = source
        self._partition_columns = partition_columns
        # Column names need not be identifiers, so the struct's attributes are numbered.
        self._columns = {f"field{index}": name for index, name in enumerate(dict.fromkeys(columns or ()))}
        if self._columns:
            defaults = [msgspec.UNSET if name in partition_columns else None for name in self._columns.values()]
            fields: list[Any] = [(field, Any, default) for field, default in zip(self._columns, defaults, strict=True)]
            self._row_decoder = msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=self._columns, gc=False))

    def read_blocks(self, arrow: bool) -> Iterator[LocatedBlock]:
        is_first_chunk = True
        for offset, data in self._source.read_chunks(arrow=arrow):
            if is_first_chunk and not data.isspace():
                reject_array_document(self._source, data)
                is_first_chunk = False
            block = self._parse_chunk(data, TextRecordLocator(self._source, offset, data), arrow)
            # A line can be very long, so no reference to it outlives its use.
            del data
            yield block
            del block

    def _parse_chunk(self, data: bytes, locator: TextRecordLocator, arrow: bool) -> LocatedBlock:
        source = self._source
        with suppress(ValueError, RecursionError):
            # msgspec validates the text that it decodes, but not the fields that it skips or the input of Arrow.
            utf8 = source.to_utf8(data) if self._columns or arrow or source.chunk_encoding != "utf-8" else data
            if is_long_line(utf8):
                lines = [utf8]
            elif arrow and (batch := self._parse_batch(utf8)) is not None:
                return ArrowBlock(batch, locator)
            else:
                lines = utf8.splitlines() if b"\r" in utf8 else utf8.removesuffix(b"\n").split(b"\n")
            if self._columns:
                return ListBlock(msgspec.to_builtins(list(map(self._row_decoder.decode, lines))), locator)
            return ListBlock(list(map(_decode_json, lines)), locator)
        return self._parse_each_line(data, locator)

    def _parse_batch(self, utf8: bytes) -> pa.RecordBatch | None:
        """Parse a chunk into columns, or return None if it must be parsed as records."""
        from zmr.formats.jsonl.arrow_reader import parse_json_batch

        batch = self._parse_selected_columns(utf8) if self._columns else parse_json_batch(utf8)
        if batch is None:
            return None
        # Only records distinguish an explicit null from a missing field, which takes the directory's value.
        is_ambiguous = any(batch[name].null_count for name in batch.column_names if name in self._partition_columns)
        return None if is_ambiguous else batch

    def _parse_selected_columns(self, utf8: bytes) -> pa.RecordBatch | None:
        import pyarrow as pa

        from zmr.formats.arrow.conversion import make_array
        from zmr.formats.jsonl.arrow_reader import count_object_lines

        rows = self._row_decoder.decode_lines(utf8)
        if not 0 < len(rows) == count_object_lines(utf8):
            return None
        arrays = {}
        for field, name in self._columns.items():
            values = list(map(attrgetter(field), rows))
            if name in self._partition_columns and (missing_count := values.count(msgspec.UNSET)):
                if missing_count < len(values):
                    return None
                continue
            try:
                arrays[name] = make_array(values, name)
            except FatalError:  # `ListBlock.to_batch` raises this error again, with a location.
                return None
        return pa.record_batch(arrays) if arrays else None

    def _parse_each_line(self, data: bytes, locator: TextRecordLocator) -> LocatedBlock:
        """Parse a chunk line by line, and record an error for each invalid line."""
        records: list[Any] = []
        decode_errors: dict[int, Exception] = {}
        locator.record_indexes = []
        for line_index, line in enumerate(map(self._source.strip_byte_order_mark, data.splitlines())):
            if not line.strip():
                continue
            locator.record_indexes.append(line_index)
            try:
                value = _parse_line(self._source.decode_text(line))
                records.append(self._select_fields(value) if self._columns else value)
            except ValueError as error:
                decode_errors[len(records)] = error
                records.append(line)
        return ListBlock(records, locator, decode_errors)

    def _select_fields(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError(f"columns= needs a JSON object on each line, not {describe_value(value)}")
        names = self._columns.values()
        return {name: value.get(name) for name in names if name in value or name not in self._partition_columns}


def _parse_line(line: str) -> Any:
    try:
        try:
            return _decode_json(line)
        except ValueError:
            return json.loads(line)  # It also accepts the NaN and lone surrogates that `json.dumps` writes.
    except json.JSONDecodeError as error:
        message = f"not one complete JSON value: {error.msg} (column {error.colno})"
        if line.strip() in ("[", "{") or line.startswith("[{"):
            message += ". The file looks like one JSON document: set read='json'"
        elif line.lstrip().startswith(("//", "#", "```")):
            message += f". JSON has no comments or code fences, but the line is {line!r:.80}"
        raise ValueError(message) from None
    except RecursionError:
        raise ValueError(f"JSON nested deeper than Python's recursion limit of {sys.getrecursionlimit()}") from None
