"""The SeaweedFS store, for `seaweed://FILER:PORT/path`. It reads data from the nearest replica."""

import base64
import errno
import hashlib
import hmac
import io
import os
import time
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import IO, Any
from urllib.parse import quote, urlencode, urlsplit

import msgspec
from urllib3 import BaseHTTPResponse

from zmr.errors import ZmrError
from zmr.storage.base import BlockLocation, FileInfo
from zmr.storage.exclusive_create import create_exclusive_by_rename
from zmr.storage.http import HttpClient, classify_network_errors
from zmr.storage.range_reader import RangeReader, ResponseBody
from zmr.storage.remote import RenamingStore
from zmr.storage.retry import RetryableError, call_with_retries
from zmr.storage.seaweed_volumes import VolumeLocator

_DEFAULT_FILER_PORT = 8888
_DEFAULT_MASTER_PORT = 9333
_ENTRIES_PER_PAGE = 1000
_DIRECTORY_MODE_BIT = 1 << 31
_TOKEN_LIFETIME_SECONDS = 600


class _Chunk(msgspec.Struct):
    """An immutable byte range of a file, stored on volume servers."""

    file_id: str
    offset: int = 0
    size: int = 0
    cipher_key: str = ""
    is_chunk_manifest: bool = False

    @property
    def end(self) -> int:
        return self.offset + self.size


class _Metadata(msgspec.Struct, rename="pascal"):
    full_path: str
    mode: int
    file_size: int
    mtime: str
    md5: str | None = None
    chunks: list[_Chunk] = msgspec.field(default_factory=list, name="chunks")


class _ListingPage(msgspec.Struct, rename="pascal"):
    entries: list[_Metadata] | None
    should_display_load_more: bool


class SeaweedStore(RenamingStore):
    """The files of one filer."""

    has_locality = True

    def __init__(self, authority: str) -> None:
        self._root_url = f"seaweed://{authority}"
        port = urlsplit(self._root_url).port
        host = authority.removesuffix(f":{port}")
        self._filer_address = f"{host}:{port or _DEFAULT_FILER_PORT}"
        self._server_name = f"the SeaweedFS filer at {self._filer_address}"
        self.http = HttpClient()
        master_address = os.environ.get("ZMR_SEAWEED_MASTER") or f"{host}:{_DEFAULT_MASTER_PORT}"
        self.volumes = VolumeLocator(self.http, master_address)

    def get_file_info(self, path: str) -> FileInfo | None:
        """Return the status of `path`, from the filer's metadata."""
        metadata = self._fetch_metadata(path)
        return _build_file_info(path, metadata) if metadata else None

    def get_block_locations(self, file: FileInfo) -> list[BlockLocation]:
        """Return the replicas of each chunk of `file`, or an empty list if none is known."""
        metadata = self._fetch_metadata(file.path)
        locations = []
        for chunk in self._list_chunks(file.path, metadata) if metadata else ():
            replicas = self.volumes.list_replicas(chunk.file_id)
            hosts = tuple(sorted({replica.host for replica in replicas}))
            racks = tuple(sorted({replica.rack for replica in replicas if replica.rack}))
            locations.append(BlockLocation(chunk.offset, chunk.end, hosts, racks))
        return locations if any(location.hosts for location in locations) else []

    def send_request(
        self, method: str, path: str, query: dict[str, Any], body: IO[bytes] | None = None, byte_range: str = ""
    ) -> BaseHTTPResponse:
        """Send a request for `path` to the filer, with retries."""
        url = f"http://{self._filer_address}{quote(self._get_server_path(path))}?{urlencode(query)}"
        headers = {"Accept": "application/json"} | _build_authorization_header(method)
        if byte_range:
            headers["Range"] = byte_range

        def send_once() -> BaseHTTPResponse:
            response = self.http.send_request(method, url, headers=headers, body=body, stream=bool(byte_range))
            if response.status < 300:
                return response
            with classify_network_errors():
                message = response.data.decode(errors="replace")
            if response.status == 404 or "no entry is found" in message:
                raise FileNotFoundError(path)
            if response.status in (401, 403):
                raise PermissionError(errno.EACCES, f"the filer returned HTTP {response.status}", path)
            if "non-empty folder" in message:
                return response
            raise self._make_retryable_error(f"HTTP {response.status} {message[:200].strip()}")

        return call_with_retries(self._server_name, path, send_once)

    def _fetch_json[T](self, path: str, response_type: type[T], query: dict[str, Any]) -> T | None:
        try:
            return msgspec.json.decode(self.send_request("GET", path, query).data, type=response_type)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise ZmrError(f"{self._filer_address} is not a SeaweedFS filer") from None

    def _fetch_metadata(self, path: str, *, resolve_manifest: bool = False) -> _Metadata | None:
        return self._fetch_json(path, _Metadata, {"metadata": "true", "resolveManifest": str(resolve_manifest).lower()})

    def _list_chunks(self, path: str, metadata: _Metadata) -> list[_Chunk]:
        """Return an empty list for a file that only the filer can assemble: encrypted, sparse or partly rewritten."""
        file_size = _build_file_info(path, metadata).size
        if any(chunk.is_chunk_manifest for chunk in metadata.chunks):
            metadata = self._fetch_metadata(path, resolve_manifest=True) or metadata
        chunks = sorted(metadata.chunks, key=lambda chunk: chunk.offset)
        is_contiguous = [0, *(chunk.end for chunk in chunks)] == [*(chunk.offset for chunk in chunks), file_size]
        needs_filer = any(chunk.cipher_key or chunk.is_chunk_manifest for chunk in chunks)
        return chunks if is_contiguous and not needs_filer else []

    def _iter_entries(self, directory: str) -> Iterator[FileInfo]:
        last_name = ""
        while True:
            page = call_with_retries(self._server_name, directory, partial(self._list_page, directory, last_name))
            if not page or not page.entries:
                return
            yield from (_build_file_info(self._root_url + metadata.full_path, metadata) for metadata in page.entries)
            if not page.should_display_load_more:
                return
            last_name = page.entries[-1].full_path.rpartition("/")[2]

    def _list_page(self, directory: str, last_name: str) -> _ListingPage | None:
        # The filer responds to the listing of a file with its content, and to a failed listing with "not found".
        entry = self.get_file_info(directory)
        if not entry or entry.file_type != "directory":
            return None
        page = self._fetch_json(f"{directory}/", _ListingPage, {"limit": _ENTRIES_PER_PAGE, "lastFileName": last_name})
        if not page:
            raise self._make_retryable_error("the listing failed")
        return page

    def _make_retryable_error(self, cause: str) -> RetryableError:
        self.http.close_connections()  # After one slow request, the filer cancels all others on that connection.
        return RetryableError(cause)

    def _open_reader(self, path: str) -> RangeReader | None:
        metadata = self._fetch_metadata(path)
        if not metadata or metadata.mode & _DIRECTORY_MODE_BIT:
            return None
        return _SeaweedReader(self, _build_file_info(path, metadata), self._list_chunks(path, metadata))

    def _put_file(self, path: str, body: IO[bytes]) -> None:
        self.send_request("PUT", path, {"fsync": "true"}, body)

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        write_data = partial(self._put_file, body=io.BytesIO(data))
        return create_exclusive_by_rename(self, path, write_data, self._replace_file)

    def _replace_file(self, source: str, target: str) -> None:
        self.send_request("POST", target, {"mv.from": self._get_server_path(source)})

    def _delete_path(self, path: str) -> None:
        self.send_request("DELETE", path, {"recursive": "false"})

    def _delete_tree(self, directory: str) -> None:
        self.send_request("DELETE", directory, {"recursive": "true"})


class _SeaweedReader(RangeReader):
    def __init__(self, store: SeaweedStore, file: FileInfo, chunks: list[_Chunk]) -> None:
        super().__init__(file)
        self._store, self._chunks = store, chunks
        self._volume_server = ""

    def _find_chunk(self, position: int) -> _Chunk:
        return self._chunks[bisect_right(self._chunks, position, key=lambda chunk: chunk.offset) - 1]

    def _get_block_end(self, position: int) -> int:
        return self._find_chunk(position).end if self._chunks else self.file.size

    def _handle_failure(self) -> None:
        self._store.volumes.exclude_server(self._volume_server)

    def _request_range(self, start: int, end: int) -> ResponseBody:
        if self._chunks:
            chunk = self._find_chunk(start)
            if result := self._store.volumes.fetch_chunk(chunk.file_id, start - chunk.offset, end - chunk.offset):
                self._volume_server, body = result
                return body
        self._volume_server = ""
        self._check_version(self._store)
        body = self._store.send_request("GET", self.name, {}, byte_range=f"bytes={start}-{end - 1}")
        self._check_version(self._store)
        return body


def _build_file_info(path: str, metadata: _Metadata) -> FileInfo:
    if metadata.mode & _DIRECTORY_MODE_BIT:
        return FileInfo(path, file_type="directory")
    # The modification time has a resolution of one second, and an append keeps the old MD5. Chunks are immutable.
    version_fields = [metadata.mtime, metadata.md5, *(chunk.file_id for chunk in metadata.chunks)]
    size_bytes = max([metadata.file_size, *(chunk.end for chunk in metadata.chunks)])
    return FileInfo(path, size_bytes, hashlib.blake2b(repr(version_fields).encode(), digest_size=8).hexdigest())


def _build_authorization_header(method: str) -> dict[str, str]:
    """Return a header with a JSON Web Token, if SeaweedFS's variable for the filer's signing key is set."""
    key = os.environ.get("WEED_JWT_FILER_SIGNING_READ_KEY" if method == "GET" else "WEED_JWT_FILER_SIGNING_KEY")
    if not key:
        return {}
    header_and_claims = {"alg": "HS256", "typ": "JWT"}, {"exp": int(time.time()) + _TOKEN_LIFETIME_SECONDS}
    payload = ".".join(_encode_base64url(msgspec.json.encode(fields)) for fields in header_and_claims)
    signature = _encode_base64url(hmac.digest(key.encode(), payload.encode(), "sha256"))
    return {"Authorization": f"Bearer {payload}.{signature}"}


def _encode_base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
