"""Temporary copies of the files that a web server cannot serve in ranges of one identified version."""

import gzip
import hashlib
import io
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable
from compression import zstd
from contextlib import closing
from functools import partial
from typing import IO

from urllib3 import BaseHTTPResponse

from zmr.errors import FatalError
from zmr.storage.base import FileInfo
from zmr.storage.http import classify_network_errors
from zmr.storage.paths import split_query
from zmr.storage.range_reader import RangeReader, ResponseBody
from zmr.storage.retry import RetryableError, ServerBusyError, call_with_retries, report_progress
from zmr.storage.web_client import WebClient
from zmr.units import GB, MB, format_size

MAX_DOWNLOAD_BYTES = 20 * GB
_CONTENT_ENCODINGS = {"gzip", "x-gzip", "zstd", "deflate", "br", "compress", "x-compress"}
_GZIP = gzip.open, b"\x1f\x8b", (".gz", ".gzip", ".tgz", ".bgz")
_DECODERS = {"gzip": _GZIP, "x-gzip": _GZIP, "zstd": (zstd.open, b"\x28\xb5\x2f\xfd", (".zst", ".zstd"))}
"""The function that opens each encoding, its magic number, and the extensions of files that are stored in it."""


class Download:
    """The bytes that `read` returns, in a file that has no name and is deleted with this object."""

    def __init__(self, url: str, response: BaseHTTPResponse, read: Callable[[int], bytes]) -> None:
        self.url, self.response, self.size_bytes = url, response, 0
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        hasher = hashlib.sha256()
        while data := read(MB):
            self.size_bytes += len(data)
            if self.size_bytes > MAX_DOWNLOAD_BYTES:
                limit = f"{format_size(MAX_DOWNLOAD_BYTES)}, the limit for a file that cannot be read in ranges"
                raise FatalError(f"{split_query(url)[0]} exceeds {limit}. Download it first")
            hasher.update(data)
            self.file.write(data)
            report_progress()
        self.file.seek(0)
        self.digest = hasher.hexdigest()


class DownloadReader(RangeReader):
    """Reads a `Download`, independently of its other readers."""

    def __init__(self, download: Download, file: FileInfo) -> None:
        super().__init__(file)
        self._download = download

    def _get_block_end(self, position: int) -> int:
        return min(position + MB, self.file.size)

    def _request_range(self, start: int, end: int) -> ResponseBody:
        return io.BytesIO(os.pread(self._download.file.fileno(), end - start, start))


def get_content_encoding(response: BaseHTTPResponse) -> str:
    """Return the compression of the body, or "". Uploaders also store values such as `utf-8` in this header."""
    names = (name.strip() for name in response.headers.get("Content-Encoding", "").lower().split(","))
    return ",".join(name for name in names if name in _CONTENT_ENCODINGS)


def download_file(client: WebClient, server_name: str, url: str) -> Download:
    """Download all of `url` in one response, and undo its `Content-Encoding`."""
    path, undelimited_digests = split_query(url)[0], set[str]()

    def download_once() -> Download:
        with closing(client.send_request(url)) as response:
            try:
                with classify_network_errors():
                    download = Download(url, response, partial(response.read1, decode_content=False))
            except RetryableError as error:
                raise ServerBusyError(str(error)) from None
        # Without a length, a broken connection looks like the end of the file, so two downloads must be identical.
        is_delimited = response.chunked or response.length_remaining is not None
        if not is_delimited and download.digest not in undelimited_digests:
            undelimited_digests.add(download.digest)
            raise RetryableError("the responses have no length, and each is different")
        return download

    return _decode_download(path, call_with_retries(server_name, path, download_once))


def _decode_download(path: str, download: Download) -> Download:
    encoding = get_content_encoding(download.response)
    if not encoding:
        return download
    if encoding not in _DECODERS:
        raise FatalError(f"the server sends {path} only with the unsupported Content-Encoding {encoding}")
    open_decoder, magic_number, extensions = _DECODERS[encoding]
    try:
        with open_decoder(download.file) as stream:  # type: ignore[operator]
            # Servers often label a stored `.gz` file with this header. Others compress it a second time.
            if path.lower().endswith(extensions) and not stream.peek(len(magic_number)).startswith(magic_number):
                return download
            return Download(download.url, download.response, stream.read)
    except EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError:
        raise FatalError(f"{path} is truncated, corrupt, or not in its Content-Encoding {encoding}") from None
