"""The read-only store for `http://` and `https://` URLs.

A file is read in byte ranges if its server supports them and identifies its version. Any other file is downloaded to a
temporary file first, so that an interrupted response is never continued with the bytes of another version.

A URL's query may be a signature, so it is never part of a path. It is stored in the file's version, which is not shown.
"""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import BinaryIO, NoReturn

import msgspec
from urllib3 import BaseHTTPResponse

from zmr.errors import FatalError, UsageError
from zmr.storage import base
from zmr.storage.base import FileInfo, Store
from zmr.storage.http import discard_response
from zmr.storage.paths import split_query
from zmr.storage.range_reader import RangeReader, ResponseBody, buffer_reader
from zmr.storage.remote import map_in_threads
from zmr.storage.retry import RetryableError, call_with_retries, sleep_with_progress
from zmr.storage.web_client import WebClient
from zmr.storage.web_download import Download, DownloadReader, download_file, get_content_encoding

_CONTENT_RANGE = re.compile(r"bytes (?:(?P<start>\d{1,15})-(?P<last>\d{1,15})|\*)/(?P<size>\d{1,15})")
_TIMESTAMP_RESOLUTION_SECONDS = 1
_MIN_BLOCK_BYTES = 256 * 1024
_FAST_READ_SECONDS = 0.05


class _Version(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content of `FileInfo.version`. A file with neither a `validator` nor a `digest` is not resolved yet."""

    query: str = ""
    validator: str = ""
    size: int = 0
    has_ranges: bool = False
    digest: str = ""


class WebStore(Store):
    """The files of one web server. HTTP has no listings, so the store has no directories."""

    map_concurrently = staticmethod(map_in_threads)

    def __init__(self, authority: str) -> None:
        self._server_name, self._client = authority, WebClient()
        self._last_download: Download | None = None

    def get_file_info(self, path: str) -> FileInfo | None:
        """Return the status of `path`, which is a URL without a query."""
        url, query = split_query(path)
        if query:
            raise UsageError(f"{url} has a query, which only an input may have: paths appear in logs and reports")
        return self.stat_url(url)

    def stat_url(self, url: str) -> FileInfo | None:
        """Return the status of `url`. Its query, if any, is moved from the path to the version."""
        path, query = split_query(url)
        with suppress(FileNotFoundError):
            version = self._fetch_version(path, query)
            return FileInfo(path, version.size, msgspec.json.encode(version).decode())
        return None

    def make_unresolved_file(self, url: str, estimated_bytes: int) -> FileInfo:
        """Return a status for `url` without a request. `resolve_file` completes it."""
        path, query = split_query(url)
        return FileInfo(path, estimated_bytes, msgspec.json.encode(_Version(query)).decode())

    def resolve_file(self, file: FileInfo) -> FileInfo:
        """Request the size and version of a result of `make_unresolved_file`."""
        version = _decode_version(file.version)
        if version.validator or version.digest:
            return file
        if resolved_file := self.stat_url(file.path + version.query):
            return resolved_file
        raise FatalError(f"the input {file.path} does not exist")

    def is_splittable(self, file: FileInfo) -> bool:
        """Return whether the server of `file` is known to support ranges."""
        return _decode_version(file.version).has_ranges

    def list_directory(self, directory: str) -> list[FileInfo]:
        """Return no entries."""
        return []

    def open_file(self, path: str, version: str = "") -> BinaryIO:
        """Open a stream of range requests, or of a temporary copy."""
        if not version:
            if not (file := self.get_file_info(path)):
                raise FileNotFoundError(path)
        else:
            file = FileInfo(path, _decode_version(version).size, version)
        expected = _decode_version(file.version)
        if expected.has_ranges:
            return buffer_reader(_WebReader(self._client, file, expected))
        download = self._last_download
        if not download or download.url != path + expected.query or not _is_same_version(download, expected):
            try:
                download = self._download_file(path, expected.query)
            except FileNotFoundError:
                raise base.make_input_changed_error(path, is_missing=True) from None
        if not _is_same_version(download, expected):
            raise base.make_input_changed_error(path)
        return buffer_reader(DownloadReader(download, file))

    def _fetch_version(self, path: str, query: str) -> _Version:
        # A signed URL is valid for one method only, so this is not a HEAD request.
        send_probe = partial(_probe_url, self._client, path + query)
        response = call_with_retries(self._server_name, path, send_probe)
        if _is_just_modified(response):
            sleep_with_progress(_TIMESTAMP_RESOLUTION_SECONDS)
            response = call_with_retries(self._server_name, path, send_probe)
        validator, size_bytes = _get_validator(response), _get_file_size(response)
        if validator and size_bytes is not None and not (get_content_encoding(response) or _is_just_modified(response)):
            return _Version(query, validator, size_bytes, has_ranges=response.status != 200)
        download = self._download_file(path, query)
        return _Version(query, size=download.size_bytes, digest=download.digest)

    def _download_file(self, path: str, query: str) -> Download:
        """The last download is kept, since a reader may open its file several times."""
        self._last_download = None
        download = self._last_download = download_file(self._client, self._server_name, path + query)
        return download

    def _reject_write(self, path: str, *arguments: object, **options: object) -> NoReturn:
        raise UsageError(f"cannot write to {split_query(path)[0]}: zmr only reads over HTTP")

    make_staging_directory = has_staging_directory = create_exclusive = stage_file = _reject_write
    is_staged = commit_file = delete_if_fenced = delete_entry = delete_if_empty = _reject_write  # type: ignore[assignment]


class _WebReader(RangeReader):
    """Compares each response with the planned version itself, since many servers ignore `If-Match`."""

    def __init__(self, client: WebClient, file: FileInfo, version: _Version) -> None:
        super().__init__(file)
        self._client, self._version = client, version
        self._needs_final_check = False

    def close(self) -> None:
        """Close the stream, and verify that the file was not modified in place during the last response."""
        needs_final_check, self._needs_final_check = self._needs_final_check, False
        super().close()
        if needs_final_check:
            call_with_retries("the server", self.name, lambda: discard_response(self._request_verified_range(0, 1)))

    def _handle_failure(self) -> None:
        self._needs_final_check = False

    def _request_range(self, start: int, end: int) -> ResponseBody:
        self._needs_final_check = False
        response = self._request_verified_range(start, end)
        self._needs_final_check = True
        return _AdaptiveBody(response)

    def _request_verified_range(self, start: int, end: int) -> BaseHTTPResponse:
        try:
            response = self._client.send_request(self.name + self._version.query, f"bytes={start}-{end - 1}")
        except FileNotFoundError:
            raise base.make_input_changed_error(self.name, is_missing=True) from None
        if (_get_validator(response), _get_file_size(response)) != (self._version.validator, self.file.size):
            response.close()
            raise base.make_input_changed_error(self.name)
        content_range = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        actual_start = int(content_range["start"] or -1) if content_range and response.status != 200 else 0
        if actual_start != start or get_content_encoding(response):
            response.close()
            raise RetryableError("the response is not the requested range")
        return response


class _AdaptiveBody:
    """Returns the bytes of a slow response as they arrive, so that it shows progress and a failure loses none of them.

    That costs one call for each TLS record, so a fast response is read in growing blocks.
    """

    def __init__(self, response: BaseHTTPResponse) -> None:
        self._response, self._block_bytes = response, 0

    def read(self, size: int, /) -> bytes:
        started_at = time.monotonic()
        if self._block_bytes < _MIN_BLOCK_BYTES:
            data = self._response.read1(size, decode_content=False)
        else:
            data = self._response.read(min(size, self._block_bytes), decode_content=False)
        is_fast = time.monotonic() - started_at < _FAST_READ_SECONDS
        self._block_bytes = self._block_bytes + len(data) if is_fast else 0
        return data

    def close(self) -> None:
        self._response.close()


def _decode_version(version: str) -> _Version:
    return msgspec.json.decode(version, type=_Version)


def _is_same_version(download: Download, expected: _Version) -> bool:
    if expected.digest:
        return download.digest == expected.digest
    return (_get_validator(download.response), download.size_bytes) == (expected.validator, expected.size)


def _probe_url(client: WebClient, url: str) -> BaseHTTPResponse:
    """Request the first byte of `url`, and return the closed response."""
    response = client.send_request(url, "bytes=0-0")
    discard_response(response)
    return response


def _get_validator(response: BaseHTTPResponse) -> str:
    """Return a value that changes with the content. A weak ETag does not promise identical bytes."""
    etag = response.headers.get("ETag", "")
    return etag if etag and not etag.startswith("W/") else response.headers.get("Last-Modified", "")


def _get_file_size(response: BaseHTTPResponse) -> int | None:
    if response.status == 200:
        length = response.headers.get("Content-Length", "")
        return int(length) if re.fullmatch(r"[0-9]{1,15}", length) else None
    content_range = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    return int(content_range["size"]) if content_range else None


def _is_just_modified(response: BaseHTTPResponse) -> bool:
    """Return whether the file can change again with the same timestamp, from which many servers derive the ETag."""
    try:
        age = parsedate_to_datetime(response.headers["Date"]) - parsedate_to_datetime(response.headers["Last-Modified"])
    except KeyError, TypeError, ValueError, OverflowError:
        return False
    return abs(age.total_seconds()) < _TIMESTAMP_RESOLUTION_SECONDS
