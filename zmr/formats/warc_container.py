"""Splits a WARC or ARC file into records, and rejects a truncated file."""

import datetime
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal, NamedTuple

from zmr.errors import FatalError
from zmr.formats.streams import MAX_RECORD_BYTES, open_file_range, reject_empty_file
from zmr.model.stages import FileRange
from zmr.units import format_size

type FormatName = Literal["warc", "wet", "wat"]

_MAX_HEADER_BYTES = 1 << 20
_ARC_SIGNATURE = b"filedesc:"
# Version 1 has a content type before the length, and version 2 has five more fields. Old URLs contain spaces.
_ARC_DATE_FIELD = re.compile(rb" [^ ]+ (\d{14}|\d{12})\d{0,4} ")
_FILE_DESCRIPTIONS = {"warc": "a WARC or ARC file", "wet": "a WET file", "wat": "a WAT file"}


class ContainerRecord(NamedTuple):
    """A record whose content is not yet decoded."""

    offset: int
    url: str
    date: datetime.datetime | None
    headers: Any
    """The WARC headers, with a `get` method. An ARC record has none."""
    content: bytes


def iter_container_records(file_range: FileRange, format_name: FormatName) -> Iterator[ContainerRecord]:
    """Yield the records that `format_name` reads. Raise FatalError if the file only has those of another format."""
    reject_empty_file(file_range, "a WARC file")
    with open_file_range(file_range) as stream:
        source = _MonitoredStream(stream)
        iter_records = _iter_arc_records if source.prefix == _ARC_SIGNATURE else _iter_warc_records
        try:
            yield from iter_records(source, format_name)
        except OSError as error:
            summary = f"{file_range.path} is truncated, corrupt or not WARC"
            location = f"in or after the record at byte {source.record_offset:,}"
            raise source.error or FatalError(f"{summary}, {location}: {error}") from None
    if source.formats and format_name not in source.formats:
        actual_name = next(name for name in _FILE_DESCRIPTIONS if name in source.formats)
        summary = f"{file_range.path} is {_FILE_DESCRIPTIONS[actual_name]}, not {_FILE_DESCRIPTIONS[format_name]}"
        raise FatalError(f"{summary}: use the format {actual_name!r}")


def _iter_warc_records(source: _MonitoredStream, format_name: FormatName) -> Iterator[ContainerRecord]:
    """Lengths are checked here because fastwarc ignores truncation."""
    from fastwarc.warc import ArchiveIterator, WarcRecordType

    stream: Any = source
    for record in ArchiveIterator(stream, parse_http=False, stream_detect=False, max_header_len=_MAX_HEADER_BYTES):
        source.record_offset, expected_bytes = record.stream_pos, record.content_length
        headers, record_type = record.headers, record.record_type
        url = (headers.get("WARC-Target-URI") or "").strip("<>")
        record_format = None
        if record_type == WarcRecordType.conversion:
            record_format = "wet"
        elif record_type == WarcRecordType.response:
            record_format = "warc" if record.is_http or url.startswith(("http:", "https:")) else None
        elif record.is_http:
            source.formats.add("warc")
        elif record_type == WarcRecordType.metadata and "json" in (headers.get("Content-Type") or ""):
            record_format = "wat"
        if record_format:
            source.formats.add(record_format)
        if record_format == format_name:
            _check_content_limit(expected_bytes)
            content = record.reader.read(expected_bytes)
            _check_content_length(len(content), expected_bytes)
        else:
            _check_content_length(record.consume(), expected_bytes)
        if not (expected_bytes or "Content-Length" in headers):
            raise OSError("the record is incomplete: it has no Content-Length")
        if record_format == format_name:
            date = _parse_date(headers.get("WARC-Date") or "")
            yield ContainerRecord(source.record_offset, url, date, headers, content)
    if source.last_bytes and not source.last_bytes.endswith((b"\r\n\r\n", b"\n\n")):
        raise OSError("the record is incomplete: it does not end with two line terminators")


def _iter_arc_records(source: _MonitoredStream, format_name: FormatName) -> Iterator[ContainerRecord]:
    """fastwarc does not read ARC. warcio misreads the headers of version 2, and ignores truncation."""
    source.formats.add("warc")
    offset = 0
    while format_name == "warc" and (line := source.read_line(_MAX_HEADER_BYTES)):
        source.record_offset = offset
        offset += len(line)
        if line.isspace():
            continue
        date_field, length_text = _ARC_DATE_FIELD.search(line), line.rpartition(b" ")[2].rstrip()
        if not (date_field and line.endswith(b"\n") and length_text.isdigit() and len(length_text) < 20):
            raise OSError("the ARC record's header line is incomplete or invalid")
        expected_bytes = int(length_text)
        _check_content_limit(expected_bytes)
        content = source.read(expected_bytes)
        _check_content_length(len(content), expected_bytes)
        offset += expected_bytes
        url = line[: date_field.start()].decode(errors="backslashreplace")
        if url.lower().startswith(("http:", "https:")):
            digits = date_field[1].decode()
            yield ContainerRecord(source.record_offset, url, _parse_date(f"{digits[:8]}T{digits[8:]}Z"), {}, content)


def _check_content_limit(content_bytes: int) -> None:
    if content_bytes > MAX_RECORD_BYTES:
        raise OSError(f"it is longer than the limit of {format_size(MAX_RECORD_BYTES)}")


def _check_content_length(actual_bytes: int, expected_bytes: int) -> None:
    if actual_bytes < expected_bytes:
        raise OSError(f"the record is incomplete: it has {actual_bytes} of {expected_bytes} content bytes")


def _parse_date(text: str) -> datetime.datetime | None:
    try:
        date = datetime.datetime.fromisoformat(text)
    except ValueError:
        return None
    return date if date.tzinfo else date.replace(tzinfo=datetime.UTC)


class _MonitoredStream:
    """Records the progress of a read, and the stream's error, which fastwarc would replace with an OSError."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.prefix = stream.read(len(_ARC_SIGNATURE))
        self._unread_prefix = self.prefix
        self.last_bytes = b""
        self.error: Exception | None = None
        self.record_offset = 0
        self.formats: set[str] = set()
        """The formats of the records so far."""

    def tell(self) -> int:
        return self._stream.tell() - len(self._unread_prefix)

    def read(self, size: int) -> bytes:
        return self._call_stream(self._stream.read, size)

    def read_line(self, max_bytes: int) -> bytes:
        return self._call_stream(self._stream.readline, max_bytes)

    def _call_stream(self, method: Any, size: int) -> bytes:
        prefix, self._unread_prefix = self._unread_prefix[:size], self._unread_prefix[size:]
        try:
            data: bytes = prefix + method(size - len(prefix))
        except Exception as error:
            self.error = error
            raise
        self.last_bytes = (self.last_bytes + data[-4:])[-4:]
        return data
