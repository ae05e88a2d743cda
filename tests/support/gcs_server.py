"""The XML API of Google Cloud Storage in memory, written from its documentation. All buckets share one key space."""

import hashlib
import itertools
import re
import threading
from contextlib import contextmanager
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.storage_servers import build_environment

TOKEN = "test-bearer-token"
_KEYS_PER_PAGE = 1000


def compute_etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url = urlsplit(self.path)
        self.key, self.query = unquote(url.path[1:].partition("/")[2]), dict(parse_qsl(url.query, True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                status, body, headers = 403, b"", {}
            elif self.server.requests_to_throttle:
                self.server.requests_to_throttle -= 1
                status, body, headers = 503, b"", {}
            else:
                status, body, headers = getattr(self, f"handle_{self.command.lower()}")(self.server.objects)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if status == 206 and self.server.responses_to_truncate:
            self.server.responses_to_truncate -= 1
            body, self.close_connection = body[: len(body) // 2], True
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def handle_get(self, objects):
        if "list-type" in self.query:
            return 200, self.format_listing(objects).encode(), {}
        if (data := objects.get(self.key)) is None:
            return 404, b"", {}
        headers = {"ETag": compute_etag(data), "Last-Modified": "Wed, 01 May 2024 00:00:00 GMT"}
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return 412, b"", {}
        if not self.headers["Range"]:
            return 200, data, headers
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        return 206, data[start : last + 1], headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"}

    handle_head = handle_get

    def handle_put(self, objects):
        data = self.body
        if "uploadId" in self.query:
            self.server.uploads[self.query["uploadId"]][int(self.query["partNumber"])] = data
            return 200, b"", {"ETag": compute_etag(data)}
        source = self.headers["x-goog-copy-source"]
        if source and (data := objects.get(unquote(source).partition("/")[2])) is None:
            return 404, b"", {}
        if self.headers["x-goog-if-generation-match"] == "0" and self.key in objects:
            return 412, b"", {}
        objects[self.key] = data
        return 200, b"", {"ETag": compute_etag(data)}

    def handle_post(self, objects):
        if "uploads" in self.query:
            upload_id = str(next(self.server.upload_ids))
            self.server.uploads[upload_id] = {}
            return 200, f"<Result><UploadId>{upload_id}</UploadId></Result>".encode(), {}
        data = objects[self.key] = b"".join(
            part for _, part in sorted(self.server.uploads[self.query["uploadId"]].items())
        )
        return 200, f"<Result><ETag>{compute_etag(data)}</ETag></Result>".encode(), {}

    def handle_delete(self, objects):
        return 404 if objects.pop(self.key, None) is None else 204, b"", {}

    def format_listing(self, objects):
        prefix, elements = self.query.get("prefix", ""), {}
        for key in sorted(key for key in objects if key.startswith(prefix)):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in self.query:
                elements[f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"] = None
            else:
                fields = f"<Key>{escape(key)}</Key><Size>{len(objects[key])}</Size>"
                fields += f"<ETag>{compute_etag(objects[key])}</ETag><LastModified>2024-05-01T00:00:00Z</LastModified>"
                elements[f"<Contents>{fields}</Contents>"] = None
        start = int(self.query.get("continuation-token", 0))
        end = start + _KEYS_PER_PAGE
        next_token = f"<NextContinuationToken>{end}</NextContinuationToken>" if end < len(elements) else ""
        return f"<ListBucketResult>{next_token}{''.join(list(elements)[start:end])}</ListBucketResult>"

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads, self.upload_ids, self.lock = {}, {}, itertools.count(), threading.Lock()
        self.requests_to_throttle = self.responses_to_truncate = 0

    def handle_error(self, request, address):
        """Ignore disconnections: clients close responses early."""


@contextmanager
def serve_gcs():
    """Point the Google variables at a new server, and yield that server."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with build_environment("GOOGLE_", BASE_URL=f"http://127.0.0.1:{server.server_port}", BEARER_TOKEN=TOKEN):
                yield server
        finally:
            server.shutdown()
