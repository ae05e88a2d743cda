"""The HDFS store, for `hdfs://NAMENODE:PORT/path`. It uses the WebHDFS protocol."""

import errno
import io
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any
from urllib.parse import quote, quote_plus, urlencode, urlsplit

import msgspec
from urllib3 import BaseHTTPResponse

from zmr.errors import UsageError, ZmrError
from zmr.storage import base
from zmr.storage.base import BlockLocation, FileInfo, get_parent, make_temporary_path
from zmr.storage.http import HttpClient, classify_network_errors
from zmr.storage.range_reader import RangeReader, ResponseBody
from zmr.storage.remote import RenamingStore
from zmr.storage.retry import RetryableError, ServerBusyError, call_with_retries

_DEFAULT_HTTP_PORT = 9870
_RPC_PORTS = (8020, 9000, 9820)
_MAX_DELETE_ATTEMPTS = 3
_DATANODE_EXCLUSION_SECONDS = 60


class _UnsupportedOperationError(ZmrError):
    """This version of HDFS does not implement the operation."""


class HdfsStore(RenamingStore):
    """The files of one NameNode, or of an active NameNode and its standbys."""

    has_locality = True

    def __init__(self, authority: str) -> None:
        self._root_url = f"hdfs://{authority}"
        self._namenode_urls = [url.strip().rstrip("/") for url in _resolve_webhdfs_url(authority).split(";")]
        self._active_index = 0
        self._excluded_until: dict[str, float] = {}
        self._http = HttpClient()
        self._delegation_token = os.environ.get("ZMR_WEBHDFS_TOKEN", "")
        if self._delegation_token:
            self._credentials = {"delegation": self._delegation_token}
            # urllib3's debug messages contain each URL, and so the token.
            logging.getLogger("urllib3.connectionpool").addFilter(lambda line: "delegation=" not in line.getMessage())
        else:
            self._credentials = {"user.name": os.environ.get("HADOOP_USER_NAME") or base.get_user_name()}

    def get_file_info(self, path: str) -> FileInfo | None:
        """Return the status of `path`, from GETFILESTATUS."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return _parse_file_status(path, self._request_json("GET", "GETFILESTATUS", path)["FileStatus"])
        return None

    def get_block_locations(self, file: FileInfo) -> list[BlockLocation]:
        """Return the blocks of `file`, or an empty list if the NameNode lacks GETFILEBLOCKLOCATIONS."""
        try:
            response = self._request_json("GET", "GETFILEBLOCKLOCATIONS", file.path)
        except _UnsupportedOperationError:
            return []
        return [_parse_block_location(block) for block in response["BlockLocations"]["BlockLocation"]]

    def delete_if_fenced(self, path: str, staging_directory: str) -> None:
        """Delete `path` by renaming it into `staging_directory`, which makes the check atomic."""
        is_renamed = self._rename_if_absent(path, make_temporary_path(staging_directory))
        is_still_present = not is_renamed and self.stat_file(path)
        self._check_staging_directory(staging_directory)
        if is_still_present:
            raise ZmrError(f"cannot delete {path}: HDFS returned false for RENAME")

    def send_request(
        self, method: str, operation: str, path: str, body: IO[bytes] | None = None, **query: Any
    ) -> BaseHTTPResponse:
        """Run a WebHDFS `operation` on `path` with retries, following the redirect to a DataNode."""
        server_path = f"/webhdfs/v1{quote(self._get_server_path(path))}"
        query |= {"op": operation, **self._credentials}
        is_download = operation == "OPEN"

        def send_to_namenode(namenode_url: str) -> BaseHTTPResponse:
            excluded_hosts = self._list_excluded_datanodes() if operation in ("OPEN", "CREATE") else ""
            query_string = urlencode(query | {"excludedatanodes": excluded_hosts} if excluded_hosts else query)
            response = self._http.send_request(
                method, f"{namenode_url}{server_path}?{query_string}", stream=is_download
            )
            if response.status >= 400:
                error = self._convert_error_response(path, response)
                if excluded_hosts and isinstance(error, RetryableError):  # No other DataNode may have the block.
                    self._excluded_until.clear()
                raise error
            return response

        def send_once() -> BaseHTTPResponse:
            response = self._call_active_namenode(send_to_namenode)
            if not (datanode_url := response.get_redirect_location()):
                if body is not None:
                    raise ZmrError(f"cannot write {path}: HDFS did not redirect to a DataNode")
                return response
            response.drain_conn()
            try:
                response = self._http.send_request(method, datanode_url, body=body, stream=is_download)
                if response.status >= 300:
                    raise self._convert_error_response(path, response)
            except RetryableError:
                self.exclude_datanode(datanode_url)
                raise
            response.url = datanode_url
            return response

        servers = ", ".join(urlsplit(url).netloc.rpartition("@")[2] for url in self._namenode_urls)
        return call_with_retries(f"WebHDFS at {servers}", path, send_once)

    def exclude_datanode(self, url: str) -> None:
        """Ask the NameNode not to redirect to the host of `url` for `_DATANODE_EXCLUSION_SECONDS`."""
        if host := urlsplit(url).hostname:
            self._excluded_until[host] = time.monotonic() + _DATANODE_EXCLUSION_SECONDS

    def _list_excluded_datanodes(self) -> str:
        now = time.monotonic()
        return ",".join(host for host, expires_at in self._excluded_until.copy().items() if now < expires_at)

    def _call_active_namenode(self, send: Callable[[str], BaseHTTPResponse]) -> BaseHTTPResponse:
        """Try each NameNode once, starting with the last one that was active."""
        errors, first_index, count = [], self._active_index, len(self._namenode_urls)
        for offset in range(count):
            self._active_index = (first_index + offset) % count
            try:
                return send(self._namenode_urls[(first_index + offset) % count])
            except RetryableError as error:
                errors.append(error)
        # During a failover, one NameNode is down and the other is still a standby.
        raise next((error for error in errors if isinstance(error, ServerBusyError)), errors[0])

    def _convert_error_response(self, path: str, response: BaseHTTPResponse) -> Exception:
        """Classify by the Java exception's name, because WebHDFS returns HTTP 403 for any I/O error."""
        try:
            with classify_network_errors():
                remote_exception = msgspec.json.decode(response.data)["RemoteException"]
        except msgspec.DecodeError, KeyError, TypeError:
            remote_exception = {}
        name = remote_exception.get("exception", f"HTTP {response.status}")
        if name == "FileNotFoundException":
            return FileNotFoundError(path)
        if name == "ParentNotDirectoryException":
            return NotADirectoryError(errno.ENOTDIR, "a parent is not a directory", path)
        if name == "PathIsNotEmptyDirectoryException":
            return OSError(errno.ENOTEMPTY, "the directory is not empty", path)
        if response.status == 401 or name in ("AccessControlException", "SecurityException", "InvalidToken"):
            return PermissionError(errno.EACCES, f"HDFS returned {name}", path)
        message = str(remote_exception.get("message", "")).partition("\n")[0]
        if self._delegation_token:
            message = message.replace(self._delegation_token, "***").replace(quote_plus(self._delegation_token), "***")
        if response.status == 400:
            return _UnsupportedOperationError(f"HDFS returned {name} for {path}: {message}")
        if name == "StandbyException" and len(self._namenode_urls) == 1:
            return RetryableError("the NameNode is a standby. List all NameNodes in ZMR_WEBHDFS_URL")
        is_transient = name in ("StandbyException", "RetriableException")
        return (ServerBusyError if is_transient else RetryableError)(f"{name} {message}")

    def _request_json(self, method: str, operation: str, path: str, **query: Any) -> Any:
        try:
            return msgspec.json.decode(self.send_request(method, operation, path, **query).data)
        except msgspec.DecodeError:
            raise ZmrError(f"{self._root_url} is not a WebHDFS server: use the NameNode's HTTP port") from None

    def _iter_entries(self, directory: str) -> Iterator[FileInfo]:
        with suppress(FileNotFoundError, NotADirectoryError):
            for status in self._request_json("GET", "LISTSTATUS", directory)["FileStatuses"]["FileStatus"]:
                if status["pathSuffix"]:  # The listing of a file contains that file, with an empty name.
                    yield _parse_file_status(f"{directory}/{status['pathSuffix']}", status)

    def _open_reader(self, path: str) -> RangeReader | None:
        file = self.stat_file(path)
        return file and _HdfsReader(self, file)

    def _put_file(self, path: str, body: IO[bytes]) -> None:
        self.send_request("PUT", "CREATE", path, body, overwrite="true")

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        temporary_path = make_temporary_path(get_parent(path))
        self._put_file(temporary_path, io.BytesIO(data))
        if self._rename_if_absent(temporary_path, path):
            return True
        self._delete_path(temporary_path)
        return False

    def _rename_if_absent(self, source: str, target: str) -> bool:
        """Return False if `target` exists, or if `source` or the parent of `target` does not."""
        return bool(self._request_json("PUT", "RENAME", source, destination=self._get_server_path(target))["boolean"])

    def _replace_file(self, source: str, target: str) -> None:
        if not self.get_file_info(get_parent(target)) and self.stat_file(source):
            self.send_request("PUT", "MKDIRS", get_parent(target))
        destination = self._get_server_path(target)
        response = self.send_request("PUT", "RENAME", source, destination=destination, renameoptions="OVERWRITE")
        if not response.data or msgspec.json.decode(response.data)["boolean"]:
            return
        # HttpFS ignores `renameoptions`. Only one rename to this name can succeed, so a delayed attempt to commit
        # `source` cannot move the file that another attempt has committed.
        if self.stat_file(source):
            self._rename_if_absent(target, f"{source}.replaced")
        if not self._rename_if_absent(source, target) and self.stat_file(source):
            raise ZmrError(f"cannot write {target}: HDFS returned false for RENAME")

    def _delete_path(self, path: str, *, recursive: bool = False) -> None:
        # HDFS returns false both for a missing path and for a failure. Another process may also recreate `path`.
        for _ in range(_MAX_DELETE_ATTEMPTS):
            try:
                response = self._request_json("DELETE", "DELETE", path, recursive=str(recursive).lower())
            except OSError as error:
                if error.errno == errno.ENOTEMPTY:
                    return
                raise
            if response["boolean"] or not self.get_file_info(path):
                return
        raise ZmrError(f"cannot delete {path}: HDFS returned false for DELETE")

    def _delete_tree(self, directory: str) -> None:
        self._delete_path(directory, recursive=True)


def _resolve_webhdfs_url(authority: str) -> str:
    """Return the WebHDFS URLs for `hdfs://authority`, separated by semicolons, and never another cluster's."""
    address = urlsplit(f"//{authority}")
    has_default_port = address.port in (None, _DEFAULT_HTTP_PORT, *_RPC_PORTS)
    setting = os.environ.get("ZMR_WEBHDFS_URL")
    if not setting:
        host = authority.removesuffix(f":{address.port}")
        return f"http://{host}:{_DEFAULT_HTTP_PORT if has_default_port else address.port}"
    for item in map(str.strip, setting.split(",")):
        name, separator, url = item.partition("=")
        if separator and "/" not in name:
            if name.lower() == authority.lower() or (has_default_port and name.lower() == address.hostname):
                return url
            continue
        for server in (urlsplit(url.strip()) for url in item.split(";")):
            if server.hostname == address.hostname and (has_default_port or server.port == address.port):
                return item
    raise UsageError(
        f"ZMR_WEBHDFS_URL has no entry for hdfs://{authority}, and its URL may belong to another cluster. "
        f"Add {authority}=URL to it, with commas between entries, or unset it"
    )


class _HdfsReader(RangeReader):
    def __init__(self, store: HdfsStore, file: FileInfo) -> None:
        super().__init__(file)
        self._store, self._datanode_url = store, ""

    def _handle_failure(self) -> None:
        self._store.exclude_datanode(self._datanode_url)

    def _request_range(self, start: int, end: int) -> ResponseBody:
        try:
            response = self._store.send_request("GET", "OPEN", self.name, offset=start, length=end - start)
            self._datanode_url = response.url or ""
            return response
        finally:  # WebHDFS has no conditional read. A changed file is also the best explanation of a failed request.
            self._check_version(self._store)


def _parse_file_status(path: str, status: dict[str, Any]) -> FileInfo:
    if status["type"] == "DIRECTORY":
        return FileInfo(path, file_type="directory")
    version = f"{status['length']}-{status['modificationTime']}-{status.get('fileId', 0)}"
    return FileInfo(path, status["length"], version)


def _parse_block_location(block: dict[str, Any]) -> BlockLocation:
    """List every spelling that a worker may use: host name or address, and rack with or without a leading slash."""
    hosts = {*block["hosts"], *(urlsplit(f"//{name}").hostname or "" for name in block["names"])}
    racks = {path.rpartition("/")[0] for path in block["topologyPaths"]}
    racks |= {rack.removeprefix("/") for rack in racks}
    return BlockLocation(block["offset"], block["offset"] + block["length"], tuple(sorted(hosts)), tuple(sorted(racks)))
