"""S3 behaviour that MinIO does not reproduce, against a minimal server in memory."""

import hashlib
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.support.commit_driver import JobDriver, list_input_names
from tests.support.storage_servers import build_s3_environment
from zmr.errors import UsageError, ZmrError
from zmr.storage import get_store, retry


class S3Handler(BaseHTTPRequestHandler):
    """Serves one bucket with a flat key space, and ignores conditional headers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url, objects = urlsplit(self.path), self.server.objects
        key, query = unquote(url.path[1:].partition("/")[2]), dict(parse_qsl(url.query))
        self.server.request_count += 1
        if error := self.server.find_error(self, key, query):
            self.send_body(error[0], f"<Error><Code>{error[1]}</Code></Error>".encode())
        elif self.command == "PUT":
            objects[key] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_body(200, b"")
        elif self.command == "DELETE":
            objects.pop(key, None)
            self.send_body(204, b"")
        elif "list-type" in query:
            self.send_body(200, format_listing(objects, query.get("prefix", ""), "delimiter" in query))
        else:
            self.send_body(200 if key in objects else 404, objects.get(key, b""))

    do_GET = do_HEAD = do_PUT = do_DELETE = handle_request

    def send_body(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.md5(body).hexdigest())
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


def format_listing(objects, prefix, has_delimiter):
    elements = set()
    for key in [key for key in objects if key.startswith(prefix)]:
        name, slash, _ = key.removeprefix(prefix).partition("/")
        if slash and has_delimiter:
            elements.add(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
        else:
            elements.add(f"<Contents><Key>{key}</Key><Size>{len(objects[key])}</Size><ETag>1</ETag></Contents>")
    return f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(sorted(elements))}</ListBucketResult>".encode()


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), S3Handler) as server:
        server.objects, server.request_count, server.find_error = {}, 0, lambda *request: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with build_s3_environment(f"http://127.0.0.1:{server.server_port}"):
            yield server
        server.shutdown()


@pytest.fixture
def bucket(server):
    """Return the bucket's URL and its objects by key."""
    return f"s3://bucket-{secrets.token_hex(4)}", server.objects


def test_empty_object_named_like_prefix_is_directory_marker(bucket):
    url, objects = bucket
    objects.update({"logs": b"", "logs/a": b"x", "logs/day": b"", "logs/day/b": b"x", "empty": b""})

    for path in ("logs", "logs/", "log*", "logs/*"):
        assert list_input_names(url, path) == ["logs/a", "logs/day/b"]
    assert list_input_names(url, "empty") == ["empty"]


def test_trailing_slash_selects_prefix_over_nonempty_object(bucket):
    url, objects = bucket
    objects.update({"logs": b"x", "logs/a": b"x"})

    assert (list_input_names(url, "logs"), list_input_names(url, "logs/")) == (["logs"], ["logs/a"])


def test_output_is_rejected_when_server_ignores_if_none_match(bucket):
    url, objects = bucket
    objects["in"] = b"x"

    with pytest.raises(UsageError, match="If-None-Match"):
        JobDriver(f"{url}/in", f"{url}/out").plan_stage()
    assert objects == {"in": b"x"}


def test_keys_with_empty_components_are_listed(bucket):
    url, objects = bucket
    objects.update(dict.fromkeys(["/a", "logs//b", "logs///c"], b"x"))

    assert list_input_names(url, "") == ["/a", "logs///c", "logs//b"]


def test_missing_key_is_recognised_with_rights_on_one_prefix(server, bucket):
    url, objects = bucket
    objects["team/a"] = b"x"

    def find_error(request, key, query):
        """Amazon S3 hides whether a key exists from a user who may not list the entire bucket."""
        is_allowed = query.get("prefix", key).startswith("team/") and ("prefix" in query or key in objects)
        return None if is_allowed else (403, "AccessDenied")

    server.find_error, store = find_error, get_store(url)

    assert store.stat_file(f"{url}/team/none") is store.read_file(f"{url}/team/none") is None
    assert list_input_names(url, "team") == ["team/a"]
    with pytest.raises(UsageError, match=r"may not read .*other.*AccessDenied"):
        list_input_names(url, "other")


def test_requester_pays_only_for_named_buckets(server, bucket, monkeypatch):
    url, objects = bucket
    objects["a"] = b"x"
    server.find_error = lambda request, *_: None if request.headers["x-amz-request-payer"] else (403, "AccessDenied")
    monkeypatch.setenv("ZMR_S3_REQUESTER_PAYS", url.removeprefix("s3://"))

    assert list_input_names(url, "") == ["a"]
    assert get_store(url).read_file(f"{url}/a") == b"x"
    with pytest.raises(UsageError, match="AccessDenied"):
        list_input_names(f"{url}-other", "")


@pytest.mark.parametrize(("max_attempts", "expected_count"), [(None, 41), ("3", 3), ("20", 20)])
def test_slow_down_is_retried_up_to_aws_max_attempts(server, bucket, monkeypatch, max_attempts, expected_count):
    url, objects = bucket
    objects["a"] = b"x"
    server.find_error = lambda *request: (503, "SlowDown") if server.request_count <= 40 else None
    monkeypatch.setattr(retry, "_INITIAL_DELAY_SECONDS", 0)

    if max_attempts:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", max_attempts)
        with pytest.raises(ZmrError, match="SlowDown"):
            get_store(url).read_file(f"{url}/a")
    else:
        assert get_store(url).read_file(f"{url}/a") == b"x"

    assert server.request_count == expected_count
