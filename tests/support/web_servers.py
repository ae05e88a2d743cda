"""Web servers for tests: nginx with TLS, and a server in this process that can misbehave in chosen ways."""

import hashlib
import os
import re
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.cluster import find_free_port, wait_until
from tests.support.storage_servers import SERVICES_DIRECTORY, run_server

_NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr; user root root;
events {{ }}
http {{
    log_format brief '$status $uri $http_range';
    access_log access.log brief;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; scgi_temp_path .; uwsgi_temp_path .;
    split_clients $request_id $is_rejected {{ 50% 1; * ""; }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate certificate.pem; ssl_certificate_key key.pem;
        location /plain/ {{ alias files/; }}
        location /busy/ {{ alias files/; if ($is_rejected) {{ return 503; }} }}
        location /dropping/ {{ alias files/; if ($is_rejected) {{ return 444; }} }}
        location /slow/ {{ alias files/; limit_rate 100k; }}
        location /no-ranges/ {{ alias files/; max_ranges 0; }}
        location /chunked/ {{ alias files/; sub_filter_types *; sub_filter absent absent; }}
        location /signed/ {{ alias files/; if ($arg_signature != sesame) {{ return 403; }} }}
        location ~ ^/moved/(.*) {{ return 302 /signed/$1?signature=sesame; }}
    }}
}}
"""


class Nginx(ExitStack):
    """Serves `files` over HTTPS. The first component of a URL's path selects one of the behaviours in the config."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.port = directory, find_free_port()
        self.url, self.certificate = f"https://127.0.0.1:{self.port}", directory / "certificate.pem"
        options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
        options += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
        command = [SERVICES_DIRECTORY / "nginx/bin/openssl", *options.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        (directory / "nginx.conf").write_text(_NGINX_CONFIG.format(port=self.port))

    def restart_server(self):
        """Kill the server if it is running, which drops its connections, and start it."""
        self.close()
        arguments = "-p", self.directory, "-c", "nginx.conf", "-e", "stderr"
        self.enter_context(run_server(SERVICES_DIRECTORY / "nginx/sbin/nginx", *arguments, directory=self.directory))
        wait_until(self._is_listening, "nginx")

    def _is_listening(self):
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def write_file(self, name, data, modified_at=1_700_000_000):
        """Create or overwrite a file in place, and return its local path."""
        path = self.directory / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (modified_at, modified_at))
        return path

    def read_log(self):
        """Return the status, path and range of each request."""
        return [tuple(line.split()) for line in (self.directory / "access.log").read_text().splitlines()]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, path = self.server, self.path
        server.requests.append((path, self.headers["Range"]))
        if server.scripted_responses:
            return self.send_body(*server.scripted_responses.pop(0))
        data = server.files.get(path, server.default_content)
        if data is None:
            return self.send_body(404, {})
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if server.has_etag else {}
        headers |= server.extra_headers
        if not (server.has_ranges and self.headers["Range"]):
            return self.send_body(200, headers, data)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if start >= len(data):
            return self.send_body(416, headers | {"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {start}-{min(last, len(data) - 1)}/{len(data)}"
        return self.send_body(206, headers, data[start : last + 1])

    def send_body(self, status, headers, body=b""):
        self.send_response(status)
        framing = {"length": {"Content-Length": len(body)}, "chunked": {"Transfer-Encoding": "chunked"}}
        for name, value in (framing.get(self.server.framing, {"Connection": "close"}) | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.server.framing == "chunked":
            body = b"%x\r\n%b\r\n" % (len(body), body) + (b"0\r\n\r\n" if body else b"")
        if self.server.responses_to_truncate and len(body) > 100 and self.headers["Range"] != "bytes=0-0":
            self.server.responses_to_truncate -= 1
            body, self.close_connection = body[: len(body) // 2], True
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.default_content, self.extra_headers = {}, None, {}
        self.has_ranges = self.has_etag = True
        self.framing, self.responses_to_truncate = "length", 0
        self.scripted_responses, self.requests = [], []

    def handle_error(self, request, address):
        """Ignore disconnections: clients close responses early."""


@contextmanager
def serve_files():
    """Yield a plain HTTP server, whose `files` maps each path with its query to the content."""
    with _Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
