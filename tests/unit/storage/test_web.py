"""The web store, against a server that can lack any feature of HTTP or misuse it."""

import gzip
import logging
import random
import time
from compression import zstd

import pytest

from tests.support.cluster import find_free_port
from tests.support.web_servers import serve_files
from zmr.errors import FatalError, UsageError, ZmrError
from zmr.storage import get_store, http, retry, web_download

DATA = random.Random(0).randbytes(700_000)
SERVER_FEATURES = [
    {},
    {"has_ranges": False},
    {"has_etag": False},
    {"has_etag": False, "extra_headers": {"ETag": 'W/"weak"'}},
    {"has_ranges": False, "framing": "chunked"},
    {"has_ranges": False, "framing": "close"},
    {"framing": "close"},
]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "_INITIAL_DELAY_SECONDS", 0.001)
    with serve_files() as server:
        server.files["/file"] = DATA
        yield server


def open_url(url):
    store = get_store(url)
    file = store.stat_url(url)
    store._last_download = None  # As in a map task, which runs in another process than the plan task.
    return store.open_file(file.path, file.version)


def read_url(url):
    with open_url(url) as stream:
        return stream.read()


@pytest.mark.parametrize("features", SERVER_FEATURES, ids=str)
@pytest.mark.parametrize("size", [0, 1, len(DATA)])
def test_file_is_read_exactly_despite_truncated_responses(server, features, size):
    vars(server).update(features, files={"/file": DATA[:size]}, responses_to_truncate=1)

    with open_url(f"{server.url}/file") as stream:
        assert stream.read() == DATA[:size]
        stream.seek(size // 2)
        assert stream.read(1000) == DATA[:size][size // 2 :][:1000]


def test_read_continues_at_offset_of_truncation(server):
    server.responses_to_truncate = 1

    assert read_url(f"{server.url}/file") == DATA
    assert [byte_range for _, byte_range in server.requests[1:3]] == ["bytes=0-699999", "bytes=350000-699999"]


@pytest.mark.parametrize("features", SERVER_FEATURES, ids=str)
def test_file_replaced_after_planning_is_rejected(server, features):
    vars(server).update(features)
    store = get_store(server.url)
    file = store.stat_file(f"{server.url}/file")
    server.files["/file"], store._last_download = DATA[::-1], None

    with pytest.raises(FatalError, match="has changed"), store.open_file(file.path, file.version) as stream:
        stream.read()


@pytest.mark.parametrize(
    ("new_content", "message"), [(DATA[::-1], "changed"), (b"short", "changed"), (None, "deleted")], ids=range(3)
)
def test_file_replaced_during_read_is_rejected(server, new_content, message):
    with pytest.raises(FatalError, match=message), open_url(f"{server.url}/file") as stream:
        stream.read(10)
        server.files["/file"] = new_content
        stream.read()


def test_file_modified_in_current_second_is_identified_by_content(server, monkeypatch):
    timestamp = "Wed, 01 May 2024 00:00:00 GMT"
    monkeypatch.setattr(server.RequestHandlerClass, "date_time_string", lambda handler: timestamp)
    server.has_etag, server.extra_headers, store = False, {"Last-Modified": timestamp}, get_store(server.url)
    first_version = store.stat_file(f"{server.url}/file").version
    server.files["/file"] = DATA[::-1]

    assert store.stat_file(f"{server.url}/file").version != first_version


def test_response_with_incorrect_range_is_never_used(server):
    with open_url(f"{server.url}/file") as stream:
        stream.seek(100_000)
        server.has_ranges = False
        with pytest.raises(ZmrError, match="not the requested range"):
            stream.read(10)


@pytest.mark.parametrize(
    ("name", "encoding", "encode", "is_decoded"),
    [
        ("file.txt", "gzip", gzip.compress, True),
        ("file.txt", "zstd", zstd.compress, True),
        ("file.txt", "UTF-8", bytes, False),
        ("file.gz", "x-gzip", gzip.compress, False),
    ],
)
def test_content_encoding_is_undone_unless_it_describes_stored_file(server, name, encoding, encode, is_decoded):
    body = encode(DATA)
    server.files[f"/{name}"], server.extra_headers = body, {"Content-Encoding": encoding}

    assert read_url(f"{server.url}/{name}") == (DATA if is_decoded else body)


def test_gzip_file_that_server_compresses_again_is_decoded_once(server):
    stored_file = gzip.compress(DATA)
    server.files["/file.gz"], server.extra_headers = gzip.compress(stored_file), {"Content-Encoding": "gzip"}

    assert read_url(f"{server.url}/file.gz") == stored_file


@pytest.mark.parametrize(
    ("encoding", "message"), [("gzip", "truncated"), ("br", "Content-Encoding br"), ("gzip, gzip", "unsupported")]
)
def test_invalid_or_unsupported_content_encoding_is_rejected(server, encoding, message):
    server.files["/file"], server.extra_headers = gzip.compress(DATA)[:-100], {"Content-Encoding": encoding}

    with pytest.raises(FatalError, match=message):
        read_url(f"{server.url}/file")


def test_download_beyond_limit_is_rejected(server, monkeypatch):
    monkeypatch.setattr(web_download, "MAX_DOWNLOAD_BYTES", 100_000)
    server.files["/file"], server.extra_headers = gzip.compress(bytes(10**6)), {"Content-Encoding": "gzip"}

    with pytest.raises(FatalError, match="exceeds 100"):
        read_url(f"{server.url}/file")


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        ([(302, {"Location": "/file"})] * 11, "more than 10 times"),
        ([(302, {"Location": "file:///data/file"})], "scheme 'file'"),
        ([(302, {"Location": "/login?next=sesame"}), (200, {"Content-Type": "text/html"}, b"<p>")], "login page"),
        ([(204, {})], "HTTP 204"),
        ([(400, {})], "HTTP 400"),
        ([(403, {})], "HTTP 403"),
        ([(500, {})] * 6, "HTTP 500"),
    ],
)
def test_error_names_cause_but_not_query(server, responses, message, caplog):
    caplog.set_level(logging.DEBUG)
    server.scripted_responses = list(responses)

    with pytest.raises((ZmrError, PermissionError), match=message) as error_info:
        read_url(f"{server.url}/file?signature=sesame")

    assert "sesame" not in f"{error_info.value} {caplog.text}"


def test_throttling_is_retried_until_timeout_with_progress_reports(server, monkeypatch):
    report_times = []
    monkeypatch.setattr(retry, "_progress_callback", lambda: report_times.append(time.monotonic()))
    monkeypatch.setattr(retry, "_MAX_DELAY_SECONDS", 0.001)
    server.scripted_responses = [(503, {})] * 50 + [(429, {"Retry-After": "1"})]

    assert read_url(f"{server.url}/file") == DATA
    assert len(report_times) > 50 and report_times[-1] - report_times[0] >= 1

    monkeypatch.setenv("ZMR_RETRY_TIMEOUT", "50ms")
    server.scripted_responses = [(503, {"Retry-After": "3600"})] * 3
    with pytest.raises(ZmrError, match=r"HTTP 503 .*ZMR_RETRY_TIMEOUT"):
        read_url(f"{server.url}/file")


def test_stalled_response_times_out_and_is_retried(server, monkeypatch):
    monkeypatch.setattr(http, "READ_TIMEOUT_SECONDS", 0.3)
    with open_url(f"{server.url}/file") as stream:
        headers = {"ETag": get_store(server.url)._fetch_version(stream.name, "").validator, "Content-Length": len(DATA)}
        server.scripted_responses = [(200, headers, DATA[:1000])]

        assert stream.read() == DATA
    assert ("/file", "bytes=1000-699999") in server.requests


def test_unreachable_server_fails_after_few_attempts(server):
    with pytest.raises(ZmrError, match=r"6 requests .* NewConnectionError"):
        read_url(f"http://127.0.0.1:{find_free_port()}/file")


def test_proxy_variable_is_used(server, monkeypatch):
    url = f"http://127.0.0.1:{find_free_port()}/file"
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    server.files[url] = b"from the proxy"

    assert read_url(url) == b"from the proxy"


def test_query_is_rejected_outside_input(server):
    with pytest.raises(UsageError, match="has a query") as error_info:
        get_store(server.url).get_file_info(f"{server.url}/file?signature=sesame")

    assert "sesame" not in str(error_info.value)
