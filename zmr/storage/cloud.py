"""The stores for Google Cloud Storage and Azure Blob Storage, on obstore.

A file is staged as a temporary object, and committed by a copy on the server. That copy fails once the temporary object
is deleted, which fences off a paused process as a rename does.
"""

import errno
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from obstore import exceptions, store

from zmr.errors import UsageError, ZmrError
from zmr.storage import base
from zmr.storage.base import FileInfo, describe_user_and_host
from zmr.storage.http import BUSY_STATUSES, CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
from zmr.storage.object_store import ObjectStore
from zmr.storage.range_reader import RangeReader, ResponseBody
from zmr.storage.remote import RenamingStore, compute_part_size, iter_upload_parts
from zmr.storage.retry import RetryableError, ServerBusyError, call_with_retries

if TYPE_CHECKING:
    from obstore import GetResult, ObjectMeta
    from obstore.store import ClientConfig, RetryConfig

_MAX_PART_UPLOADS = 2
_STREAM_CHUNK_BYTES = 256 * 1024
_CLIENT_OPTIONS: ClientConfig = {
    "allow_http": True,  # The default endpoints use HTTPS, so this affects only an endpoint that the user sets.
    "connect_timeout": timedelta(seconds=CONNECT_TIMEOUT_SECONDS),
    "read_timeout": timedelta(seconds=2 * READ_TIMEOUT_SECONDS),  # It also limits the upload of one part.
    "timeout": timedelta(days=1),  # It includes the time in which a slow map function consumes the response.
}
_RETRY_CONFIG: RetryConfig = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
"""obstore's retries report no progress, so they are short. They keep one failed part from restarting an upload."""
_HTTP_STATUS = re.compile(r"status code: (\d{3})")
_MISSING_BUCKET = re.compile(r"ContainerNotFound|NoSuchBucket")


class _PreconditionError(ZmrError):
    """The condition of a conditional request is false."""


class _CloudStore(ObjectStore, RenamingStore):
    """The objects of one bucket or container."""

    _scheme: str
    _service_name: str
    _client_class: type[store.AzureStore | store.GCSStore]

    def __init__(self, bucket: str) -> None:
        self._root_url = f"{self._scheme}://{bucket}"
        try:
            self.client = self._client_class(bucket, client_options=_CLIENT_OPTIONS, retry_config=_RETRY_CONFIG)
        except exceptions.BaseError, ValueError:  # Its message may quote a key.
            message = f"the {self._service_name} settings of {describe_user_and_host()} are missing or invalid"
            raise UsageError(f"{message}: see docs/storage.md") from None

    def send_request[T](self, path: str, function: Callable[[str], T]) -> T:
        """Call `function` with the key of `path`, with retries."""

        def send_once() -> T:
            try:
                return function(self._get_key(path))
            except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
                raise self._convert_error(path, error) from None

        return call_with_retries(self._service_name, path, send_once)

    def _convert_error(self, path: str, error: Exception) -> Exception:
        """Use nothing but the status from obstore's message, which contains the URL and so a shared access token."""
        message = str(error)
        status = int(match[1]) if (match := _HTTP_STATUS.search(message)) else 0
        if _MISSING_BUCKET.search(message):
            return UsageError(f"{self._root_url} does not exist")
        if isinstance(error, FileNotFoundError | exceptions.NotFoundError) or status == 404:
            return FileNotFoundError(path)
        if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
            return _PreconditionError(f"{self._service_name} returned HTTP {status} for {path}")
        if status in (401, 403):
            return PermissionError(errno.EACCES, f"{self._service_name} returned HTTP {status}", path)
        if isinstance(error, exceptions.InvalidPathError | ValueError):
            return UsageError(f"{path} has a key with an empty, `.` or `..` component or a control character")
        if status in BUSY_STATUSES:
            return ServerBusyError(f"HTTP {status}")
        if 400 <= status < 500:
            return ZmrError(f"{self._service_name} returned HTTP {status} for {path}")
        if "TokenRequest" in message:
            return PermissionError(errno.EACCES, f"no {self._service_name} credentials were found", path)
        if status or "kind: Connect" in message:
            return RetryableError(f"HTTP {status}" if status else "the connection failed")
        return ServerBusyError("the connection was lost") if "HttpError" in message else RetryableError("bad response")

    def _build_file_info(self, metadata: ObjectMeta) -> FileInfo:
        # Azure quotes an ETag in a header, but not in a listing.
        return FileInfo(f"{self._root_url}/{metadata['path']}", metadata["size"], (metadata["e_tag"] or "").strip('"'))

    def _head_object(self, path: str) -> FileInfo | None:
        with suppress(FileNotFoundError):
            return self._build_file_info(self.send_request(path, self.client.head))
        return None

    def _has_descendants(self, directory: str) -> bool:
        return bool(self.send_request(directory, lambda key: next(self.client.list(key, chunk_size=1), None)))

    def _iter_entries(self, directory: str) -> Iterator[FileInfo]:
        listing = self.send_request(directory, self.client.list_with_delimiter)
        for prefix in listing["common_prefixes"]:
            yield FileInfo(f"{self._root_url}/{prefix}", file_type="directory")
        # obstore drops the slash of `directory/`, an object with which web consoles represent a directory.
        yield from (file for file in map(self._build_file_info, listing["objects"]) if file.path != directory)

    def _iter_descendants(self, directory: str) -> Iterator[FileInfo]:
        return map(self._build_file_info, self.send_request(directory, lambda key: self.client.list(key).collect()))

    def _open_reader(self, path: str) -> RangeReader | None:
        file = self.stat_file(path)
        return file and _CloudReader(self, file)

    def _put_file(self, path: str, body: IO[bytes]) -> None:
        size_bytes = body.seek(0, io.SEEK_END)
        part_bytes = compute_part_size(size_bytes)

        def upload_body(key: str) -> None:
            parts = iter_upload_parts(body)
            content = parts if size_bytes > part_bytes else next(parts)
            self.client.put(key, content, chunk_size=part_bytes, max_concurrency=_MAX_PART_UPLOADS)

        self.send_request(path, upload_body)

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        try:
            self.send_request(path, lambda key: self.client.put(key, data, mode="create"))
        except _PreconditionError:
            return False
        return True

    def _replace_file(self, source: str, target: str) -> None:
        source_file = self.stat_file(source)
        if not source_file:
            raise FileNotFoundError(source)
        self.send_request(target, partial(self.client.copy, self._get_key(source)))

        def check_copy() -> None:
            # Azure may copy asynchronously. The target is then empty until the copy ends, and still needs its source.
            target_file = self.stat_file(target)
            if target_file and not target_file.size and self.stat_file(source):
                raise ServerBusyError("the copy is still pending")

        if source_file.size:
            call_with_retries(self._service_name, target, check_copy)
        self._delete_path(source)

    def _delete_path(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.send_request(path, self.client.delete)

    def _delete_objects(self, directory: str, entries: list[FileInfo]) -> None:
        list(self.map_concurrently(self._delete_path, [entry.path for entry in entries]))


class GcsStore(_CloudStore):
    """The objects of one Google Cloud Storage bucket."""

    _scheme, _service_name, _client_class = "gs", "Google Cloud Storage", store.GCSStore


class AzureStore(_CloudStore):
    """The blobs of one container, in the storage account that the environment names."""

    _scheme, _service_name, _client_class = "az", "Azure Blob Storage", store.AzureStore


class _CloudReader(RangeReader):
    retryable_errors = (*RangeReader.retryable_errors, exceptions.BaseError)

    def __init__(self, cloud_store: _CloudStore, file: FileInfo) -> None:
        super().__init__(file)
        self._store = cloud_store

    def _request_range(self, start: int, end: int) -> ResponseBody:
        options: Any = {"range": (start, end), "if_match": f'"{self.file.version}"'}
        try:
            return _StreamedBody(self._store.send_request(self.name, partial(self._store.client.get, options=options)))
        except (FileNotFoundError, _PreconditionError) as error:
            raise base.make_input_changed_error(self.name, is_missing=isinstance(error, FileNotFoundError)) from None
        except ZmrError:
            self._check_version(self._store)  # A server may reject the range of a shorter file before the condition.
            raise


class _StreamedBody:
    def __init__(self, result: GetResult) -> None:
        self._chunks: Iterator[bytes] = iter(result.stream(_STREAM_CHUNK_BYTES))
        self._chunk = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if data := self._chunk.read(size):
            return data
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.read(size)

    def close(self) -> None:
        self._chunks = iter(())
