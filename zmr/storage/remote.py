"""Base classes for remote stores.

These stores either create missing directories implicitly or have no directories, so a marker file identifies a staging
directory. Deletion removes the marker first, and a writer checks for the marker after each write. Either the deleting
process sees the new file, or the writer rolls it back.
"""

import io
import math
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from typing import IO, BinaryIO

from zmr.errors import FatalError, ZmrError
from zmr.storage import base
from zmr.storage.base import FileInfo, Store, Upload, decode_token, get_parent
from zmr.storage.http import MAX_CONNECTIONS
from zmr.storage.range_reader import RangeReader, buffer_reader

DIRECTORY_MARKER = ".workspace"
_MAX_PENDING_CALLS = 256
_MAX_READ_ATTEMPTS = 5
_UPLOAD_MEMORY_BYTES = 256 * 1024
_MIN_PART_BYTES = 8 * 1024 * 1024
_MAX_PART_COUNT = 10_000


class RemoteStore(Store):
    """Implements staging directories on a few primitive operations."""

    _root_url: str

    @abstractmethod
    def _iter_entries(self, directory: str) -> Iterable[FileInfo]: ...

    @abstractmethod
    def _open_reader(self, path: str) -> RangeReader | None:
        """Return a reader of the file's current version, which fails if the file changes."""

    @abstractmethod
    def _put_file(self, path: str, body: IO[bytes]) -> None: ...

    @abstractmethod
    def _put_if_absent(self, path: str, data: bytes) -> bool: ...

    @abstractmethod
    def _delete_path(self, path: str) -> None:
        """Delete `path` if it is a file or an empty directory."""

    @abstractmethod
    def _delete_tree(self, directory: str) -> None: ...

    def _delete_empty_directory(self, directory: str) -> None:
        self._delete_path(directory)

    def list_directory(self, directory: str) -> list[FileInfo]:
        """Return the entries of `directory`, without its marker."""
        return [entry for entry in self._iter_entries(directory) if entry.name != DIRECTORY_MARKER]

    def open_file(self, path: str, version: str = "") -> BinaryIO:
        """Open a buffered stream of range requests."""
        reader = self._open_reader(path)
        if version and (not reader or reader.file.version != version):
            raise base.make_input_changed_error(path, is_missing=not reader)
        if not reader:
            raise FileNotFoundError(path)
        return buffer_reader(reader)

    def read_file(self, path: str) -> bytes | None:
        """Return the content of `path`, retrying if it is replaced or deleted between two requests."""
        for _ in range(_MAX_READ_ATTEMPTS):
            with suppress(FatalError):
                return super().read_file(path)
        raise ZmrError(f"cannot read {path}: it changed during each of {_MAX_READ_ATTEMPTS} attempts")

    def make_staging_directory(self, path: str, *, parents: bool = False) -> None:
        """Write the marker of the staging directory `path`."""
        rollback = partial(self.delete_entry, FileInfo(path, file_type="directory"))
        with nullcontext() if parents else self._fence_writes(get_parent(path), rollback):
            if not self.has_staging_directory(path):
                self._put_file(f"{path}/{DIRECTORY_MARKER}", io.BytesIO())

    def has_staging_directory(self, path: str) -> bool:
        """Return whether `path` contains a marker."""
        return bool(self.stat_file(f"{path}/{DIRECTORY_MARKER}"))

    def create_exclusive(self, path: str, data: bytes) -> bool:
        """Create `path` unless it exists. An existing file with the same `data` counts as created by this call."""

        def delete_created_file() -> None:
            if self.read_file(path) == data:
                self._delete_path(path)

        with self._fence_writes(get_parent(path), delete_created_file):
            # A retried request may conflict with the success of its first attempt.
            return self._put_if_absent(path, data) or self.read_file(path) == data

    def delete_if_fenced(self, path: str, staging_directory: str) -> None:
        """Check `staging_directory`, then delete `path`. The two requests are not atomic."""
        self._check_staging_directory(staging_directory)
        self._delete_path(path)

    def delete_entry(self, entry: FileInfo) -> None:
        """Delete a file, or a directory's marker and then its contents."""
        if entry.file_type == "directory":
            self._delete_path(f"{entry.path}/{DIRECTORY_MARKER}")
            self._delete_tree(entry.path)
        else:
            self._delete_path(entry.path)

    def delete_if_empty(self, directory: str) -> None:
        """Delete `directory` if it contains at most its marker."""
        entries = list(islice(self._iter_entries(directory), 2))
        if any(entry.name != DIRECTORY_MARKER for entry in entries):
            return
        if entries:
            self._delete_path(entries[0].path)
            if self.list_directory(directory):  # Another process has created an entry, so restore the marker.
                self._put_file(entries[0].path, io.BytesIO())
                return
        self._delete_empty_directory(directory)

    def map_concurrently[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Call `function` on `items` in a thread pool, and yield the results in order."""
        return map_in_threads(function, items)

    def _get_server_path(self, path: str) -> str:
        return path.removeprefix(self._root_url) or "/"

    def _check_staging_directory(self, staging_directory: str) -> None:
        if not self.has_staging_directory(staging_directory):
            raise FileNotFoundError(staging_directory)

    @contextmanager
    def _fence_writes(self, staging_directory: str, rollback: Callable[[], None]) -> Iterator[None]:
        """Call `rollback` and raise `FileNotFoundError` if `staging_directory` is deleted before the block ends."""
        try:
            yield
        finally:
            if not self.has_staging_directory(staging_directory):
                rollback()
                directory = staging_directory
                while base.TEMPORARY_DIRECTORY in directory.split("/"):
                    self._delete_empty_directory(directory)
                    directory = get_parent(directory)
                raise FileNotFoundError(staging_directory)


class RenamingStore(RemoteStore):
    """A remote store that stages a file under a temporary name, and commits it by renaming."""

    @abstractmethod
    def _replace_file(self, source: str, target: str) -> None:
        """Rename `source`, creating the parent of `target`. A missing `source` raises `FileNotFoundError`."""

    def stage_file(self, path: str, staging_directory: str, *, readable: bool = False) -> Upload:
        """Start a temporary file in `staging_directory`. It is always readable."""
        staged_path = base.make_temporary_path(staging_directory)
        delete_staged_file = partial(self._delete_path, staged_path)

        def send_body(body: IO[bytes]) -> str:
            with self._fence_writes(staging_directory, delete_staged_file):
                self._put_file(staged_path, body)
            return base.encode_token(staged_path, path)

        return BufferedUpload(send_body, delete_staged_file)

    def is_staged(self, token: str) -> bool:
        """Return whether the temporary file of `token` exists."""
        return bool(self.stat_file(decode_token(token)[0]))

    def commit_file(self, token: str) -> None:
        """Rename the temporary file of `token` to its final path."""
        try:
            self._replace_file(*decode_token(token))
        except FileNotFoundError:
            if self.is_staged(token):
                raise


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Call `function` on `items` in one thread for each connection, and yield the results in order."""
    with ThreadPoolExecutor(MAX_CONNECTIONS) as pool:
        yield from pool.map(function, items, buffersize=_MAX_PENDING_CALLS)


def compute_part_size(size_bytes: int) -> int:
    """Return the size of each part but the last in a multipart upload of `size_bytes`."""
    return max(_MIN_PART_BYTES, math.ceil(size_bytes / _MAX_PART_COUNT))


def iter_upload_parts(body: IO[bytes]) -> Iterator[bytes]:
    """Yield the parts of a multipart upload of `body`. An empty body has one part."""
    size_bytes = body.seek(0, io.SEEK_END)
    part_bytes = compute_part_size(size_bytes)
    body.seek(0)
    for _ in range(max(1, math.ceil(size_bytes / part_bytes))):
        yield body.read(part_bytes)


class _UploadBuffer(tempfile.SpooledTemporaryFile[bytes]):
    """Reports each read as progress of its upload."""

    def __init__(self, upload: Upload) -> None:
        super().__init__(_UPLOAD_MEMORY_BYTES)
        self._upload = upload

    def read(self, size: int = -1, /) -> bytes:
        data = super().read(size)
        self._upload.sent_bytes += len(data)
        return data


class BufferedUpload(Upload):
    """Buffers a file on local disk, so that memory is bounded and a failed request can be retried."""

    def __init__(self, send_body: Callable[[IO[bytes]], str], delete_staged_file: Callable[[], None]) -> None:
        self._buffer = _UploadBuffer(self)
        self._send_body, self._delete_staged_file = send_body, delete_staged_file

    def write(self, data: bytes | memoryview) -> None:
        """Append `data` to the local buffer."""
        self._buffer.write(data)

    def finish_upload(self) -> str:
        """Send the buffer to the store, and return the staged file's token."""
        with self._buffer:
            return self._send_body(self._buffer)

    def abort_upload(self) -> None:
        """Delete the buffer and anything that was sent."""
        self._buffer.close()
        self._delete_staged_file()
