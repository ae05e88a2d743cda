"""The `delta` format: the rows of a Delta Lake table at one version.

The planner evaluates the transaction log. Tasks then read Parquet files, and need neither the log nor deltalake.
"""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa

from zmr.errors import FatalError, UsageError, make_missing_extra_error
from zmr.formats.arrow.schemas import deserialize_schema
from zmr.formats.base import Block, TableReader
from zmr.formats.blocks import ArrowBlock
from zmr.formats.parquet.format import iter_parquet_blocks, validate_column_names
from zmr.formats.parquet.projection import find_field_path, project_batch
from zmr.model.stages import FileRange
from zmr.storage import get_store, make_absolute
from zmr.storage.base import FileInfo

_LOG_DIRECTORY = "_delta_log"
_LOG_FILE = re.compile(r"(?P<version>\d{20})\.(json|(?P<checkpoint>checkpoint)(\.\d{10}\.(?P<parts>\d{10}))?\.parquet)")
_SUPPORTED_FEATURES = {"timestampNtz", "typeWidening", "vacuumProtocolCheck"}
_ABSOLUTE_PATH = re.compile(r"/|[a-z][a-z0-9]*:/")


class _FileMetadata(msgspec.Struct, array_like=True):
    """What the log says about one data file."""

    schema: bytes
    """The table's selected top-level columns, serialized and compressed."""
    partition_values: dict[str, Any]
    """As text, or None."""


@dataclass(frozen=True, kw_only=True)
class Delta(TableReader):
    """Reads each row of a Delta Lake table as a dict."""

    is_columnar = True

    version: int | None = None
    """The version of the table. By default, the latest one when the job starts."""
    columns: Sequence[str] | None = None
    """The columns to decode, or fields of structs as in `user.name`. By default, all columns."""

    def __post_init__(self) -> None:
        if not find_spec("deltalake"):
            raise make_missing_extra_error("Reading Delta Lake", "delta")
        if not (self.version is None or (type(self.version) is int and self.version >= 0)):
            raise UsageError(f"version must be an integer that is not negative, not {self.version!r}")
        validate_column_names(self.columns)

    def is_splittable(self, path: str) -> bool:
        """Return True, since each data file is read by row group."""
        return True

    def list_table_files(self, path: str, report_progress: Callable[[], None]) -> dict[str, bytes]:
        """Return the data files of the table in the directory `path`, each with its schema and partition values."""
        import deltalake

        # The copy gives deltalake every store, with zmr's credentials, timeouts and retries.
        with tempfile.TemporaryDirectory() as directory:
            _copy_log(path, self.version, Path(directory, _LOG_DIRECTORY), report_progress)
            try:
                table = deltalake.DeltaTable(directory, self.version)
                _reject_unsupported_features(path, table)
                schema, actions = pa.schema(table.schema().to_arrow()), pa.table(table.get_add_actions(flatten=False))
            except (deltalake.exceptions.DeltaError, OSError) as error:
                reason = str(error).replace(directory, path)
                raise UsageError(f"cannot read the log of the Delta Lake table {path}: {reason}") from None
        schema_bytes = zstd.compress(self._select_columns(schema, path).serialize())
        files = {}
        for uri, values in zip(actions["path"].to_pylist(), _iter_partition_values(actions), strict=False):
            files[_resolve_uri(path, uri)] = msgspec.msgpack.encode(_FileMetadata(schema_bytes, values))
        return files

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the rows of the row groups that start in `file_range`, in the schema of the table."""
        metadata = msgspec.msgpack.decode(file_range.table_metadata, type=_FileMetadata)
        schema, values = deserialize_schema(zstd.decompress(metadata.schema)), metadata.partition_values
        scalars = {
            field.name: pa.scalar(values[field.name]).cast(field.type) for field in schema if field.name in values
        }
        paths = {name: find_field_path(schema, name, file_range.path) for name in self.columns or ()}
        stored_names = [name for name in schema.names if name not in scalars]
        for block in iter_parquet_blocks(file_range, stored_names, (), arrow):
            columns = [
                pa.repeat(scalars[field.name], len(block)) if field.name in scalars else _cast_column(block, field)
                for field in schema
            ]
            batch = pa.RecordBatch.from_arrays(columns, schema.names)
            yield ArrowBlock(project_batch(batch, paths) if paths else batch, block.locator)

    def _select_columns(self, schema: pa.Schema, table_path: str) -> pa.Schema:
        selected_names = set()
        for name in self.columns or schema.names:
            if not (field_path := find_field_path(schema, name, table_path)):
                raise UsageError(f"the table {table_path} has no column {name!r}: its columns are {schema.names}")
            selected_names.add(field_path[0])
        return pa.schema([field for field in schema if field.name in selected_names])


def _cast_column(block: ArrowBlock, field: pa.Field) -> pa.Array:
    """A file may predate a wider type or a new field, and Spark's INT96 timestamps are in UTC but have no zone."""
    try:
        return block.batch[field.name].cast(field.type)
    except (pa.ArrowException, ValueError) as error:
        raise FatalError(f"{block.locator.path}: column {field.name!r} is not {field.type}: {error}") from None


def _copy_log(table_path: str, version: int | None, target: Path, report_progress: Callable[[], None]) -> None:
    """Copy the log files that describe `version` to `target`: the last complete checkpoint and the later commits."""
    store, log_path = get_store(table_path), f"{table_path}/{_LOG_DIRECTORY}"
    log_info = store.get_file_info(log_path)
    entries = store.list_directory(log_path) if log_info and log_info.file_type == "directory" else []
    log_files = [
        (int(match["version"]), match, entry) for entry in entries if (match := _LOG_FILE.fullmatch(entry.name))
    ]
    if not log_files:
        raise UsageError(f"{table_path} is not the root directory of a Delta Lake table: it has no {_LOG_DIRECTORY}")
    versions = sorted({number for number, _, _ in log_files})
    if version is not None and version not in versions:
        raise UsageError(f"the table {table_path} has the versions {versions[0]} to {versions[-1]}, not {version}")
    last_version = versions[-1] if version is None else version
    part_counts = Counter((number, int(match["parts"] or 1)) for number, match, _ in log_files if match["checkpoint"])
    checkpoints = [number for (number, expected_count), count in part_counts.items() if count == expected_count]
    first_version = max((number for number in checkpoints if number <= last_version), default=0)

    def copy_file(entry: FileInfo) -> None:
        with store.open_file(entry.path, entry.version) as source, (target / entry.name).open("wb") as copy:
            shutil.copyfileobj(source, copy)
        report_progress()

    target.mkdir()
    selected_entries = [entry for number, _, entry in log_files if first_version <= number <= last_version]
    list(store.map_concurrently(copy_file, selected_entries))


def _reject_unsupported_features(path: str, table: Any) -> None:
    features = set(table.protocol().reader_features or ())
    # Before version 3 of the protocol, only the configuration enables column mapping.
    features.discard("columnMapping")
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if unsupported := sorted(features - _SUPPORTED_FEATURES):
        reason = f"it uses the Delta Lake feature {', '.join(unsupported)}, which zmr does not apply"
        raise UsageError(f"cannot read {path}: {reason}. Drop the feature, or export the rows as Parquet")


def _iter_partition_values(actions: pa.Table) -> Iterator[dict[str, Any]]:
    partitions = actions.select({"partition"}.intersection(actions.schema.names)).flatten()
    columns = {}
    for name, column in zip(partitions.schema.names, partitions.columns, strict=True):
        is_binary = pa.types.is_binary(column.type)
        columns[name.removeprefix("partition.")] = (column if is_binary else column.cast(pa.string())).to_pylist()
    for index in range(len(actions)):
        yield {name: values[index] for name, values in columns.items()}


def _resolve_uri(table_path: str, uri: str) -> str:
    """The files of a shallow clone are outside its directory."""
    if _ABSOLUTE_PATH.match(uri):
        return make_absolute(unquote(re.sub(r"^file:/+", "/", uri)))
    return f"{table_path}/{unquote(uri)}"
