"""A WebHDFS server in memory, written from the protocol's documentation.

It reproduces the behaviour that clients often mishandle: redirects to a DataNode, HTTP 200 for a failed rename, and
HTTP 403 for I/O errors.
"""

import itertools
import json
import multiprocessing
import posixpath
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

DATA_NODES = [(f"node{index}.test", f"127.0.1.{index}", f"/rack{index % 2}") for index in range(4)]
_node_ids = itertools.count(1)


class RemoteException(Exception):
    def __init__(self, status, name, message=""):
        self.status = status
        self.body = {"RemoteException": {"exception": name, "javaClassName": f"java.io.{name}", "message": message}}


@dataclass
class Node:
    data: bytes | None = None
    id: int = field(default_factory=lambda: next(_node_ids))

    def get_status(self, name=""):
        kind = "DIRECTORY" if self.data is None else "FILE"
        size = len(self.data or b"")
        return {"pathSuffix": name, "type": kind, "length": size, "modificationTime": self.id, "fileId": self.id}


class NameNode:
    def __init__(self):
        self.nodes = {"/": Node()}
        self.block_size = 2_000_000
        self.has_block_locations = True
        self.supports_rename_options = True
        self.immutable_paths = set()
        self.token = None
        self.responses_to_truncate = 0
        self.requests_to_reject = 0
        self.is_standby = False
        self.dead_datanode = ""
        """The address to which the NameNode redirects, unless the request excludes its host."""

    def get_node(self, path):
        if path not in self.nodes:
            raise RemoteException(404, "FileNotFoundException", f"File does not exist: {path}")
        return self.nodes[path]

    def list_descendants(self, path):
        return [name for name in self.nodes if name.startswith(path.rstrip("/") + "/") and name != path]

    def handle_getfilestatus(self, path, query, body):
        return {"FileStatus": self.get_node(path).get_status()}

    def handle_liststatus(self, path, query, body):
        if self.get_node(path).data is not None:
            return {"FileStatuses": {"FileStatus": [self.get_node(path).get_status()]}}
        names = sorted(name for name in self.list_descendants(path) if posixpath.dirname(name) == path)
        return {
            "FileStatuses": {"FileStatus": [self.nodes[name].get_status(posixpath.basename(name)) for name in names]}
        }

    def handle_getfileblocklocations(self, path, query, body):
        if not self.has_block_locations:
            raise RemoteException(400, "IllegalArgumentException", 'Invalid value for webhdfs parameter "op"')
        size, blocks = len(self.get_node(path).data), []
        for block_index, offset in enumerate(range(0, size, self.block_size)):
            replicas = [DATA_NODES[(block_index + replica_index) % len(DATA_NODES)] for replica_index in range(2)]
            blocks.append(
                {
                    "offset": offset,
                    "length": min(self.block_size, size - offset),
                    "hosts": [host for host, _, _ in replicas],
                    "names": [f"{address}:9866" for _, address, _ in replicas],
                    "topologyPaths": [f"{rack}/{address}:9866" for _, address, rack in replicas],
                    "corrupt": False,
                }
            )
        return {"BlockLocations": {"BlockLocation": blocks}}

    def handle_open(self, path, query, body):
        return self.get_node(path).data[int(query.get("offset", 0)) :][: int(query.get("length", 2**62))]

    def handle_mkdirs(self, path, query=None, body=None):
        if path not in self.nodes:
            self.handle_mkdirs(posixpath.dirname(path))
        if self.nodes.setdefault(path, Node()).data is not None:
            raise RemoteException(403, "ParentNotDirectoryException", f"{path} (is not a directory)")
        return {"boolean": True}

    def handle_create(self, path, query, body):
        if path in self.nodes and (query.get("overwrite") != "true" or self.nodes[path].data is None):
            raise RemoteException(403, "FileAlreadyExistsException", f"{path} already exists")
        self.handle_mkdirs(posixpath.dirname(path))
        self.nodes[path] = Node(body)

    def handle_append(self, path, query, body):
        self.nodes[path] = Node(self.get_node(path).data + body)

    def handle_rename(self, path, query, body):
        target, overwrite = query["destination"], query.get("renameoptions") == "OVERWRITE"
        overwrite &= self.supports_rename_options
        if {path, target} & self.immutable_paths:
            return {"boolean": False}
        if overwrite:
            for required_path in (path, posixpath.dirname(target)):
                self.get_node(required_path)
        else:
            if target in self.nodes and self.nodes[target].data is None:
                target = f"{target}/{posixpath.basename(path)}"
            if path not in self.nodes or target in self.nodes or posixpath.dirname(target) not in self.nodes:
                return {"boolean": False}
        for name in [path, *self.list_descendants(path)]:
            self.nodes[target + name.removeprefix(path)] = self.nodes.pop(name)
        return None if overwrite else {"boolean": True}

    def handle_delete(self, path, query, body):
        if path in self.immutable_paths:
            return {"boolean": False}
        if self.list_descendants(path) and query.get("recursive") != "true":
            raise RemoteException(403, "PathIsNotEmptyDirectoryException", f"{path} is non empty")
        return {"boolean": all([self.nodes.pop(name, None) for name in [path, *self.list_descendants(path)]])}  # noqa: C419


METHODS = {"MKDIRS": "PUT", "CREATE": "PUT", "RENAME": "PUT", "APPEND": "POST", "DELETE": "DELETE"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url, hdfs = urlsplit(self.path), self.server.hdfs
        query = dict(parse_qsl(url.query))
        operation, length = query["op"], int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        try:
            if self.command != METHODS.get(operation, "GET"):
                raise RemoteException(400, "IllegalArgumentException", f"{operation} is not a {self.command} operation")
            if hdfs.token and query.get("delegation") != hdfs.token:
                raise RemoteException(403, "InvalidToken", f"token {query.get('delegation')} can't be found")
            if hdfs.requests_to_reject:
                hdfs.requests_to_reject -= 1
                raise RemoteException(403, "RetriableException", f"the name node is starting: {self.path}")
            if hdfs.is_standby:
                raise RemoteException(403, "StandbyException", "Operation category READ is not supported in standby")
            if operation in ("OPEN", "CREATE", "APPEND") and "datanode" not in query:
                is_excluded = hdfs.dead_datanode.partition(":")[0] in query.get("excludedatanodes", "").split(",")
                datanode = hdfs.dead_datanode if hdfs.dead_datanode and not is_excluded else self.headers["Host"]
                return self.send_result(307, None, Location=f"http://{datanode}{self.path}&datanode=true")
            with self.server.lock:
                path = posixpath.normpath(unquote(url.path).removeprefix("/webhdfs/v1"))
                result = getattr(hdfs, f"handle_{operation.lower()}")(path, query, body)
        except RemoteException as error:
            return self.send_result(error.status, error.body)
        return self.send_result(201 if operation == "CREATE" else 200, result)

    do_GET = do_PUT = do_POST = do_DELETE = handle_request

    def send_result(self, status, result, **headers):
        data = json.dumps(result).encode() if isinstance(result, dict) else result or b""
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if isinstance(result, bytes) and self.server.hdfs.responses_to_truncate:
            self.server.hdfs.responses_to_truncate -= 1
            data, self.close_connection = data[: len(data) // 2], True
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hdfs, self.lock = NameNode(), threading.Lock()
        self.url = f"hdfs://127.0.0.1:{self.server_port}"

    def handle_error(self, request, address):
        """Ignore disconnections: tests kill clients, and clients close responses early."""


@contextmanager
def serve_webhdfs():
    """Yield the file system's URL and its state."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.url, server.hdfs
        finally:
            server.shutdown()


@contextmanager
def serve_webhdfs_in_subprocess():
    """Yield the URL of a server in another process, for tests that fork and therefore cannot have threads."""
    with Server() as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
    try:
        yield server.url
    finally:
        process.kill()
        process.join()
