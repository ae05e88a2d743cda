"""Readers and writers, selected by format name or passed as objects."""

from functools import cache
from importlib import import_module
from typing import Any

from zmr.errors import UsageError
from zmr.formats.archives.reader import ArchiveReader
from zmr.formats.auto import AutoReader
from zmr.formats.base import Reader, Writer
from zmr.formats.custom import CustomReader, CustomWriter, RecordReader, RecordWriter
from zmr.formats.hive_partitioning import HivePartitionedWriter, PartitionedFormat
from zmr.graph.stage import AUTO_FORMAT, INTERMEDIATE_FORMAT
from zmr.report import Report

# The module of each format, which is imported on first use. The class name is the capitalized format name.
_MODULES = {
    "lines": "lines",
    "json": "json.reader",
    "jsonl": "jsonl.reader",
    "csv": "csv.format",
    "tsv": "csv.format",
    "parquet": "parquet.format",
    "delta": "delta",
    "warc": "warc",
    "wet": "warc",
    "wat": "warc",
    "files": "files",
    "zmr": "native",
}
_WRITABLE_FORMATS = [name for name in _MODULES if name not in ("json", "delta", "warc", "wet", "wat", "files")]


def get_reader(read: object) -> Reader:
    """Return the reader for a job's `read` option: a format name, a format object or a custom reader."""
    if isinstance(read, str) and read == AUTO_FORMAT:
        return AutoReader(get_reader("lines"), _find_untrusted_reader)
    if isinstance(read, str) and read in _MODULES:
        read = _get_default_format(read)
    if not isinstance(read, Reader | type) and isinstance(read, RecordReader):
        read = CustomReader(read)
    if isinstance(read, Reader):
        return ArchiveReader(read) if read.unpacks_archives else read
    raise _make_usage_error("read", read, list(_MODULES), "a read(stream) method")


def get_writer(write: object) -> Writer:
    """Return the writer for a job's `write` option: a format name, a format object or a custom writer."""
    if write == INTERMEDIATE_FORMAT:
        from zmr.formats.intermediate.format import Intermediate

        return Intermediate()
    if isinstance(write, str) and write in _WRITABLE_FORMATS:
        write = _get_default_format(write)
    if isinstance(write, PartitionedFormat) and write.by_columns:
        return HivePartitionedWriter(write)
    if isinstance(write, Writer):
        return write
    if isinstance(write, RecordWriter) and not isinstance(write, type):
        return CustomWriter(write)
    raise _make_usage_error("write", write, _WRITABLE_FORMATS, "an extension and a write(stream, records) method")


def get_output_reader(report: Report) -> Reader:
    """Return a reader for the part files of the completed job that `report` describes."""
    if report.format not in _MODULES:
        raise UsageError(f"{report.output} was written by a custom writer, so only a custom reader can read it")
    return _create_output_reader(report.format, report.format_options)


def _create_output_reader(name: str, stored_options: dict[str, Any]) -> Reader:
    return get_reader(_create_format(name, **{key: value for key, value in stored_options.items() if key != "by"}))


def _find_untrusted_reader(name: str, stored_options: dict[str, Any]) -> Reader | None:
    """Return a reader for a format that the input itself names, and that therefore must not run the input's code."""
    if name == "zmr":
        from zmr.formats.native import UntrustedZmr

        return UntrustedZmr()
    return _create_output_reader(name, stored_options) if name in _WRITABLE_FORMATS else None


def _create_format(name: str, **options: Any) -> object:
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name.capitalize())(**options)


_get_default_format = cache(_create_format)


def _make_usage_error(option: str, value: object, format_names: list[str], protocol: str) -> UsageError:
    if isinstance(value, type):
        return UsageError(f"{option} takes an object, not its class: write {value.__name__}()")
    choices = f"{', '.join(format_names)}; a format with options, such as zmr.Csv(separator=';')"
    return UsageError(f"{option} must be one of {choices}; or an object with {protocol}. It is {value!r}")
