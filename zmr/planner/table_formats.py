"""Detects directory layouts in which some files are replaced, uncommitted or still being written."""

import re
from collections import defaultdict
from typing import NamedTuple

import msgspec

from zmr.errors import UsageError
from zmr.planner.directory_index import DirectoryIndex, iter_ancestors
from zmr.storage import get_store


class _TableFormat(NamedTuple):
    name: str
    data_file: re.Pattern[str]
    log_directory: str
    log_file: re.Pattern[str] | None = None
    """Required in `log_directory`, where that name alone does not identify the format."""


_COLUMNAR_FILE = re.compile(r".*\.(parquet|orc|avro)")
_ICEBERG_METADATA_FILE = re.compile(r"(v\d+|\d+-.*|[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")
_TABLE_FORMATS = (
    _TableFormat("Delta Lake", _COLUMNAR_FILE, "_delta_log"),
    _TableFormat("Apache Hudi", re.compile(r".*\.(parquet|orc|hfile)"), ".hoodie"),
    _TableFormat("Apache Iceberg", _COLUMNAR_FILE, "metadata", _ICEBERG_METADATA_FILE),
    _TableFormat("Apache Paimon", re.compile(r"(data|changelog)-.*"), "snapshot", re.compile(r"snapshot-\d+")),
    _TableFormat("Lance", re.compile(r".*\.lance"), "_versions", re.compile(r".*\.manifest")),
    _TableFormat("Spark Structured Streaming", re.compile(r"part-\d+-.*"), "_spark_metadata"),
)
# DuckLake stores its log in a database, so only the names of its files identify it.
_DUCKLAKE_FILE = re.compile(r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet")
_HIVE_ACID_DIRECTORY = re.compile(r"(base|(delete_)?delta_\d+)_(?P<write_id>\d+)(_\d+)?(_v\d+)?")
_HIVE_DATA_FILE = re.compile(r"bucket_\d+(_\d+)?|\d{6}_\d+(\..*)?")
_HIVE_WRITE_ID = re.compile(r"0\d{6}")
_DATABRICKS_FILE = re.compile(r"part-\d+-tid-(\d+)-.*")
_IN_PROGRESS_SUFFIX = re.compile(
    r"\.(_COPYING_|crdownload|opdownload|filepart|gstmp|aria2|in-?progress)(\.[0-9a-f-]{36})?$"
)
_AMBIGUOUS_SUFFIX = re.compile(r"(?:\.[a-z]\w*|\.[0-9a-f]{8}|^FlumeData\.\d+)\.(part|partial|tmp|download)$")
"""These words mark an incomplete file only after another extension, as in `events.csv.part`."""
_STATUS_SUFFIX = re.compile(r"\.(?:w?arc|gz|zst|[ct]sv|jsonl?|txt|parquet)\.(open|pending)$")
"""These words also name data sets, as in `orders.eu.pending`, so they need the extension of a file format."""
_SEPARATE_INPUTS = "pass each current file as a separate --input"


class _DatabricksCommit(msgspec.Struct):
    added: list[str] = []
    removed: list[str] = []


def reject_uncommitted_files(file_paths: list[str], input_path: str, index: DirectoryIndex) -> None:
    """Raise `UsageError` if the files that the directory or glob `input_path` selects may not all be current."""
    names_by_directory = defaultdict(list)
    for path in file_paths:
        directory, _, name = path.rpartition("/")
        names_by_directory[directory].append(name)
    for directory, names in names_by_directory.items():
        if table := _find_table(directory, names, index):
            format_name, table_directory = table
            reason = f"{table_directory} is in the {format_name} format, in which files can be replaced or uncommitted"
            suggestion = f"Export the current rows, or {_SEPARATE_INPUTS}"
            if format_name == "Delta Lake":
                suggestion = f"Read {table_directory} with read='delta' or zmr.read_delta"
            raise UsageError(f"cannot read {input_path}: {reason}. {suggestion}")
        _reject_stale_databricks_files(directory, names, index)
        for name in names:
            suffix = _IN_PROGRESS_SUFFIX.search(name) or _AMBIGUOUS_SUFFIX.search(name) or _STATUS_SUFFIX.search(name)
            if suffix and not input_path.endswith(suffix[1]):
                raise UsageError(
                    f"{directory}/{name} has the suffix .{suffix[1]} of a file that is still being written. "
                    "Wait for it, remove it, or use a glob that excludes it. To read it, pass it as a separate --input"
                )


def _find_table(directory: str, names: list[str], index: DirectoryIndex) -> tuple[str, str] | None:
    """Return the format and the root of the table that the files `names` in `directory` belong to."""
    if any(map(_DUCKLAKE_FILE.fullmatch, names)):
        return "DuckLake", directory
    ancestors = list(iter_ancestors(directory))
    for ancestor in ancestors:
        parent, _, name = ancestor.rpartition("/")
        match = _HIVE_ACID_DIRECTORY.fullmatch(name)
        if match and (_HIVE_WRITE_ID.fullmatch(match["write_id"]) or any(map(_HIVE_DATA_FILE.fullmatch, names))):
            return "Hive ACID", parent
    for table_format in _TABLE_FORMATS:
        if not any(map(table_format.data_file.fullmatch, names)):
            continue
        for ancestor in ancestors:
            log_directory = f"{ancestor}/{table_format.log_directory}"
            # The log's own files, such as Delta Lake's checkpoints, are valid input.
            if log_directory in ancestors or not index.has_entry(ancestor, table_format.log_directory):
                continue
            if not table_format.log_file or any(map(table_format.log_file.fullmatch, index.list_names(log_directory))):
                return table_format.name, ancestor
    return None


def _reject_stale_databricks_files(directory: str, names: list[str], index: DirectoryIndex) -> None:
    """Most directories with Databricks' markers contain only current files, so the markers are read."""
    transaction_ids = {name: match[1] for name in names if (match := _DATABRICKS_FILE.fullmatch(name))}
    if not transaction_ids and not index.is_listed(directory):
        return
    store, all_names = get_store(directory), index.list_names(directory)
    added_names, removed_names = set[str](), set[str]()
    for marker in all_names:
        if marker.startswith("_committed_"):
            try:
                commit = msgspec.json.decode(store.read_file(f"{directory}/{marker}") or b"{}", type=_DatabricksCommit)
            except msgspec.DecodeError:
                raise UsageError(f"{directory}/{marker} is not a valid Databricks commit marker") from None
            added_names.update(commit.added)
            removed_names.update(commit.removed)
    for name in names:
        has_marker = any(f"_{state}_{transaction_ids.get(name)}" in all_names for state in ("started", "committed"))
        if name in removed_names or (has_marker and name not in added_names):
            reason = "is replaced or uncommitted, according to the Databricks commit markers in its directory"
            raise UsageError(f"{directory}/{name} {reason}. Run VACUUM, or {_SEPARATE_INPUTS}")
