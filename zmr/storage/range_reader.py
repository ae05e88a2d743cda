"""A remote file as a seekable stream."""

import io
from abc import abstractmethod
from functools import partial
from typing import Any, BinaryIO, Protocol

from urllib3.exceptions import HTTPError

from zmr.storage.base import FileInfo, Store, make_input_changed_error
from zmr.storage.retry import RetryableError, ServerBusyError, call_with_retries, report_progress

_INITIAL_RANGE_BYTES = 64 * 1024
_MAX_RANGE_BYTES = 64 * 1024 * 1024
_RANGE_GROWTH_FACTOR = 8
_READ_BUFFER_BYTES = 8192
"""Python's default exceeds the first range of a `RangeReader`, whose requests are what checks the file's version."""
_MAX_READ_BYTES = 1024 * 1024
"""Progress is reported after each read, so this bounds the time between two reports on a slow connection."""


class ResponseBody(Protocol):
    """The streaming body of an HTTP response."""

    def read(self, size: int, /) -> bytes:
        """Return up to `size` bytes."""

    def close(self) -> None:
        """Release the connection."""


class RangeReader(io.RawIOBase):
    """Reads consecutive byte ranges, and continues an interrupted response at the same offset.

    Ranges start small and grow, because a map task reads slightly past its split, where the data may be remote.
    """

    retryable_errors: tuple[type[Exception], ...] = (HTTPError, ConnectionError, TimeoutError)

    def __init__(self, file: FileInfo) -> None:
        self.file, self.name = file, file.path
        self._position = self._range_end = 0
        self._next_range_bytes = _INITIAL_RANGE_BYTES
        self._body: ResponseBody | None = None

    @abstractmethod
    def _request_range(self, start: int, end: int) -> ResponseBody: ...

    def _get_block_end(self, position: int) -> int:
        """Return the offset that a range starting at `position` must not cross."""
        return self.file.size

    def _handle_failure(self) -> None:
        """Called when a request fails or its response is truncated."""

    def _check_version(self, store: Store) -> None:
        current_file = store.stat_file(self.name)
        if current_file != self.file:
            raise make_input_changed_error(self.name, is_missing=not current_file) from None

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to a new position, and close the current response."""
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError(f"negative seek position {position}")
        if position != self._position:
            self._close_response()
            self._position, self._next_range_bytes = position, _INITIAL_RANGE_BYTES
        return position

    def readinto(self, buffer: Any) -> int:
        """Read from the current range into `buffer`, and return the number of bytes."""
        data = self._read_with_retries(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        """Read to the end of the file."""
        return b"".join(iter(lambda: self._read_with_retries(_MAX_RANGE_BYTES), b""))

    def close(self) -> None:
        """Close the stream and its current response."""
        self._close_response()
        super().close()

    def _read_with_retries(self, max_bytes: int) -> bytes:
        if not max_bytes or self._position >= self.file.size:
            return b""
        location = f"{self.name} at byte {self._position:,}"
        data = call_with_retries("the server", location, partial(self._try_read_range, max_bytes))
        if self.file.size > _INITIAL_RANGE_BYTES:  # A background thread's read of a lease must not hide a hung task.
            report_progress()
        return data

    def _try_read_range(self, max_bytes: int) -> bytes:
        try:
            return self._read_range(max_bytes)
        except self.retryable_errors as error:
            self._handle_failure()
            self._close_response()
            if isinstance(error, RetryableError):
                raise
            raise ServerBusyError(type(error).__name__) from None  # Its message may contain a URL with a token.

    def _read_range(self, max_bytes: int) -> bytes:
        if self._body is None:
            block_end = self._get_block_end(self._position)
            self._range_end = min(self._position + max(max_bytes, self._next_range_bytes), block_end)
            self._body = self._request_range(self._position, self._range_end)
            larger_range_bytes = min((self._range_end - self._position) * _RANGE_GROWTH_FACTOR, _MAX_RANGE_BYTES)
            self._next_range_bytes = _INITIAL_RANGE_BYTES if self._range_end == block_end else larger_range_bytes
        data = self._body.read(min(max_bytes, _MAX_READ_BYTES, self._range_end - self._position))
        if not data:
            raise ConnectionResetError
        self._position += len(data)
        if self._position == self._range_end:
            self._close_response()
        return data

    def _close_response(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None


def buffer_reader(reader: RangeReader) -> BinaryIO:
    """Return a buffered stream of `reader`."""
    return io.BufferedReader(reader, _READ_BUFFER_BYTES)
