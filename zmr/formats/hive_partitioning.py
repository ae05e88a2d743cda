"""Hive partitioning: `by=` moves columns into `column=value` directory names, and readers restore them.

Other engines read the same names. The names have no type information, so the types are stored in `_SUCCESS`.
Spark rejects `column=`, so an empty string has the directory of None, as in Hive, and a marker in the file's name.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote, unquote

import msgspec

from zmr.errors import FatalError, UsageError
from zmr.formats.base import Block, Part, Reader, Sink, Writer, describe_value
from zmr.formats.blocks import ListBlock, LocatedBlock
from zmr.formats.file_sequence import FileSequence, parse_max_file_size
from zmr.formats.output_metadata import read_output_metadata
from zmr.formats.record_buffer import RecordSpillBuffer
from zmr.formats.scalars import PARSERS
from zmr.model.stages import FileRange

if TYPE_CHECKING:
    import pyarrow as pa

MAX_PARTITION_DIRECTORIES = 10_000
"""The limit for one part."""
_MAX_NAME_BYTES = 255
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_RESERVED_CHARACTER = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\\[\]^{}]""")
_EMPTY_STRING_MARKER = re.compile(r"part-\d+\.empty((?:-\d+)+)\.")
"""Lists the depth of each directory that stands for an empty string. The file's own directory has depth 0."""
_TYPES_BY_NAME = {value_type.__name__: value_type for value_type in PARSERS}

type PartitionColumns = dict[str, tuple[Any, Any]]
"""The value and Python type of each partition column, by name."""


@dataclass(frozen=True, kw_only=True)
class PartitionedFormat(Reader, Writer):
    """A format that supports Hive partitioning."""

    by: str | Sequence[str] = ()
    """For writing: the columns whose values name the directories, as in `day=2024-05-01/`."""
    max_file_size: int | str | None = None
    """For writing: divides each part into files of at most this size, as in `"256MB"`."""

    def __post_init__(self) -> None:
        parse_max_file_size(self.max_file_size)
        columns = self.by_columns
        has_valid_names = all(isinstance(column, str) and column[:1] not in ("", "_", ".") for column in columns)
        if not has_valid_names or len(set(columns)) < len(columns):
            raise UsageError(f"by= takes unique column names that do not start with _ or a dot, not {self.by!r}")

    @property
    def by_columns(self) -> tuple[str, ...]:
        """The names in `by`, as a tuple."""
        return tuple(self.by) if isinstance(self.by, list | tuple) else (self.by,)  # type: ignore[return-value]

    def is_splittable(self, path: str) -> bool:
        """Return True. Text formats override this for compressed files and some encodings."""
        return True

    def _create_file_sequence(self, part: Part) -> FileSequence:
        return FileSequence(part, parse_max_file_size(self.max_file_size))


class _PartMetadata(msgspec.Struct):
    types: dict[str, str]
    """The type name of each partition column."""
    files: list[bytes]
    """The distinct `file_metadata` of the part's files."""


class HivePartitionedWriter(Writer):
    """Writes each part as one file of `file_format` in each partition directory."""

    def __init__(self, file_format: PartitionedFormat) -> None:
        self.name = file_format.name
        self.by_columns = file_format.by_columns
        self._format = file_format

    def open_sink(self, part: Part) -> Sink:
        """Return a sink that groups records by partition directory."""
        return _PartitioningSink(self._format, part)

    def create_record_validator(self) -> Callable[[Any], None] | None:
        """Return the validator of the file format."""
        return self._format.create_record_validator()

    @property
    def may_rewrite_files(self) -> bool:
        """Whether the file format may rewrite files."""
        return self._format.may_rewrite_files

    def get_format_options(self, file_metadata: Sequence[bytes] = ()) -> dict[str, Any]:
        """Return the options of the file format, and the types of the partition columns."""
        merged = _merge_part_metadata(file_metadata)
        return self._format.get_format_options(merged.files) | {"by": merged.types}

    def merge_metadata(self, file_metadata: list[bytes]) -> bytes | None:
        """Merge the metadata of the files in all directories."""
        merged = _merge_part_metadata(file_metadata)
        return _encode_common_metadata(merged, self._format.merge_metadata(merged.files))

    def match_existing_file(self, file_metadata: list[bytes], reader: Reader, file_range: FileRange) -> bytes | None:
        """Match the metadata of the files in all directories with `file_range`."""
        merged = _merge_part_metadata(file_metadata)
        return _encode_common_metadata(merged, self._format.match_existing_file(merged.files, reader, file_range))

    def rewrite_file(self, source: BinaryIO, target: BinaryIO, metadata: bytes) -> None:
        """Copy `source` to `target` with the file format's entry in `metadata`."""
        self._format.rewrite_file(source, target, _merge_part_metadata([metadata]).files[0])


def _merge_part_metadata(file_metadata: Sequence[bytes]) -> _PartMetadata:
    parts = [msgspec.msgpack.decode(encoded, type=_PartMetadata) for encoded in dict.fromkeys(file_metadata)]
    type_names: dict[str, str] = {}
    for part in parts:
        for column, type_name in part.types.items():
            _register_type(type_names, column, type_name)
    return _PartMetadata(type_names, list(dict.fromkeys(metadata for part in parts for metadata in part.files)))


def _encode_common_metadata(merged: _PartMetadata, metadata: bytes | None) -> bytes | None:
    return None if metadata is None else msgspec.msgpack.encode(_PartMetadata(merged.types, [metadata]))


def _register_type(type_names: dict[str, str], column: str, type_name: str) -> None:
    if type_names.setdefault(column, type_name) != type_name:
        raise FatalError(f"by={column!r} needs values of one type, but has both {type_names[column]} and {type_name}")


class _PartitioningSink(Sink):
    """Buffers the records and then writes one directory at a time, so that at most one file is open."""

    def __init__(self, file_format: PartitionedFormat, part: Part) -> None:
        self._format = file_format
        self._part = part
        self._columns = file_format.by_columns
        self._type_names: dict[str, str] = {}
        self._directories: dict[tuple[str, ...], tuple[str, str]] = {}
        """The directory and the marker of empty strings, by the repr of each value."""
        self._current_directory = self._current_marker = ""
        self._buffer = RecordSpillBuffer()

    def write_records(self, records: Iterable[Any]) -> None:
        for record in records:
            try:
                fields = {**record}
                values = [fields.pop(column) for column in self._columns]
            except TypeError, KeyError:
                names = ", ".join(self._columns)
                raise FatalError(f"by= needs a dict with {names}, not {describe_value(record)}") from None
            key = tuple(map(repr, values))  # Equal values, such as 1 and True, can have different directory names.
            self._buffer.add_record(fields, self._directories.get(key) or self._add_directory(key, values))

    def close(self) -> None:
        file_metadata: dict[bytes, None] = {}
        for group in sorted(set(self._directories.values())):
            self._current_directory, self._current_marker = group
            sink = self._format.open_sink(self)
            sink.write_records(self._buffer.iter_records(group))
            sink.close()
            file_metadata[sink.file_metadata] = None
        self._buffer.close()
        self.file_metadata = msgspec.msgpack.encode(_PartMetadata(self._type_names, list(file_metadata)))

    def create_file(self, extension: str, directory: str = "") -> BinaryIO:
        """Implement `Part` for the file format's sink, by creating its file in the current partition directory."""
        return self._part.create_file(self._current_marker + extension, self._current_directory)

    def _add_directory(self, key: tuple[str, ...], values: list[Any]) -> tuple[str, str]:
        if len(self._directories) >= MAX_PARTITION_DIRECTORIES:
            message = f"by={self._format.by!r} creates more than {MAX_PARTITION_DIRECTORIES:,} directories"
            raise FatalError(f"{message}: choose a column with fewer distinct values")
        values = [value.value if isinstance(value, Enum) else value for value in values]
        directory = "/".join(map(self._format_directory_name, self._columns, values, strict=False))
        depths = "".join(f"-{depth}" for depth, value in enumerate(reversed(values)) if value == "")
        self._directories[key] = directory, depths and f".empty{depths}"
        return self._directories[key]

    def _format_directory_name(self, column: str, value: Any) -> str:
        if value is None:
            return f"{_escape_name(column)}={_NULL_PARTITION}"
        if type(value).__module__ == "numpy":
            value = value.tolist()
        value_type = next((candidate for candidate in PARSERS if isinstance(value, candidate)), None)
        if value_type is None:
            raise FatalError(f"by={column!r} cannot use {describe_value(value)} as a directory name")
        _register_type(self._type_names, column, value_type.__name__)
        text = _escape_name(str(value).lower() if value_type is bool else str(value))
        name = f"{_escape_name(column)}={'%5F' + text[1:] if text == _NULL_PARTITION else text or _NULL_PARTITION}"
        if len(name.encode(errors="replace")) > _MAX_NAME_BYTES or not name.isprintable():
            raise FatalError(f"by={column!r}: {describe_value(value)} is too long or unprintable for a directory name")
        return name


def _escape_name(text: str) -> str:
    escaped = _RESERVED_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", text)
    return escaped if escaped.isprintable() else quote(text, safe="", errors="surrogatepass")


def get_partition_id(name: str) -> tuple[str, str]:
    """Return a value that is equal for two relative file names of an output if they have the same `by=` values."""
    directory, _, file_name = name.rpartition("/")
    marker = _EMPTY_STRING_MARKER.match(file_name)
    return directory, marker[1] if marker else ""


def parse_column_names(name: str) -> tuple[str, ...]:
    """Return the `by=` columns of an output that has a file with the relative `name`."""
    return tuple(unquote(directory.partition("=")[0]) for directory in name.split("/")[:-1])


def get_partition_columns(file_range: FileRange, selected_names: Sequence[str] | None = None) -> PartitionColumns:
    """Parse the directory names below the input root of `file_range`. Values are text unless zmr wrote the file."""
    path, root = file_range.path, file_range.input_root
    directories = path.removeprefix(root).split("/")[:-1] if root else []
    assignments = [directory.split("=", 1) for directory in directories if "=" in directory[1:]]
    type_names = read_output_metadata(path).format_options.get("by", {}) if assignments else {}
    marker = _EMPTY_STRING_MARKER.match(path.rpartition("/")[2])
    empty_depths = marker[1].split("-") if marker else []
    columns = {}
    for depth, (escaped_name, text) in zip(reversed(range(len(assignments))), assignments, strict=True):
        value_type = _TYPES_BY_NAME[type_names.get(unquote(escaped_name), "str")]
        null_value = "" if str(depth) in empty_depths else None
        value = null_value if text == _NULL_PARTITION else PARSERS[value_type](unquote(text))
        columns[unquote(escaped_name)] = value, value_type
    return {name: column for name, column in columns.items() if selected_names is None or name in selected_names}


def add_partition_columns(blocks: Iterator[LocatedBlock], columns: PartitionColumns) -> Iterator[Block]:
    """Add `columns` to the records of `blocks`. A field that a record already has takes precedence."""
    return (_PartitionedBlock(block, columns) for block in blocks) if columns else blocks


class _PartitionedBlock(LocatedBlock):
    def __init__(self, block: LocatedBlock, columns: PartitionColumns) -> None:
        self._block = block
        self._columns = columns
        self.locator = block.locator
        self.decode_errors = block.decode_errors

    def __len__(self) -> int:
        return len(self._block)

    def to_records(self) -> list[Any]:
        records = self._block.to_records()
        for name, (value, _) in self._columns.items():
            _set_default_field(records, name, value)
        return records

    def to_batch(self) -> pa.RecordBatch:
        import pyarrow as pa

        from zmr.formats.arrow.conversion import ARROW_TYPES, make_array

        if isinstance(self._block, ListBlock):  # Its batch would have nulls in a column that only some records have.
            for name, (value, _) in self._columns.items():
                if any(type(record) is dict and name in record for record in self._block.records):
                    _set_default_field(self._block.records, name, value)
        batch = self._block.to_batch()
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, (value, value_type) in self._columns.items():
            scalar = make_array([value], name, ARROW_TYPES.get(value_type) if value is None else None)[0]
            arrays.setdefault(name, pa.repeat(scalar, len(self) - len(self.decode_errors)))
        return pa.record_batch(arrays)


def _set_default_field(records: list[Any], name: str, value: Any) -> None:
    for record in records:
        if type(record) is dict:
            record.setdefault(name, value)
