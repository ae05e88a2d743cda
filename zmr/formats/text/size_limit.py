"""Divides the text of one part into files of at most `max_file_size`, at record boundaries."""

import codecs
import re
from typing import Any

from zmr.formats.compression import get_codec
from zmr.formats.file_sequence import FileSequence
from zmr.formats.text.writer import TextFileWriter, TextOutput

_MAX_ENCODING_RATIO = 4
_MAX_COMPRESSION_RATIO, _MAX_MEMBER_OVERHEAD_BYTES = 1.02, 600
"""How far any codec expands incompressible data."""
_MIN_FREE_FRACTION = 1 / 16
"""A compressed file with less free space is complete, since further members would compress poorly."""


class SizeLimitedTextOutput(TextOutput):
    """Starts a new file before the first record that might not fit. `record_pattern` matches one record in UTF-8.

    A compressor buffers its input, so the size of a file is known only at the end of a member. Each member therefore
    gets the records that would fit without compression.
    """

    _has_records: bool

    def __init__(self, files: FileSequence, extension: str, encoding: str, record_pattern: bytes) -> None:
        assert files.max_bytes
        self._files, self._max_bytes = files, files.max_bytes
        self._extension, self._encoding = extension, encoding
        self._match_record = re.compile(record_pattern, re.DOTALL).match
        self._match_records = re.compile(b"(?:%b)*+" % record_pattern, re.DOTALL).match
        self._is_compressed = bool(get_codec(extension))
        self._encoding_ratio = 1 if codecs.lookup(encoding).name == "utf-8" else _MAX_ENCODING_RATIO
        self._pending = bytearray()
        self._header = b""
        self._open_file()

    def write(self, data: Any) -> int:
        """Write the UTF-8 `data`, which may end inside a record."""
        pending = self._pending
        pending += data
        while first_record := self._match_record(pending):
            end = first_record.end()
            if self.has_header and not self._header:
                self._header = bytes(pending[:end])
            elif end <= (free_bytes := self._compute_free_bytes()) or not self._has_records:
                records = self._match_records(pending, end, max(end, free_bytes))
                assert records
                end, self._has_records = records.end(), True
            else:
                self._end_member_or_file()
                continue
            self._file.write(pending[:end])
            del pending[:end]
        return len(data)

    def finish_file(self) -> None:
        """Stage the last file."""
        assert not self._pending, "the output ends inside a record"
        self._file.finish_file()

    def _open_file(self) -> None:
        extension = self._files.get_next_extension(self._extension)
        self._file = TextFileWriter(self._files.part, extension, self._encoding)
        self._has_records = False
        self._stored_bytes = self._member_start = 0
        if self._header:
            self._file.write(self._header)

    def _compute_free_bytes(self) -> int:
        """Return how much UTF-8 certainly fits in the current file."""
        capacity = self._max_bytes - self._stored_bytes
        if self._is_compressed:
            capacity = int((capacity - _MAX_MEMBER_OVERHEAD_BYTES) / _MAX_COMPRESSION_RATIO)
        return (capacity - (self._file.tell() - self._member_start)) // self._encoding_ratio

    def _end_member_or_file(self) -> None:
        if self._is_compressed and self._file.tell() > self._member_start:
            self._stored_bytes, self._member_start = self._file.end_member(), self._file.tell()
            if self._max_bytes - self._stored_bytes >= self._max_bytes * _MIN_FREE_FRACTION:
                return
        self._file.finish_file()
        self._open_file()
