"""The HDFS store, against an in-memory WebHDFS server."""

import logging
import random

import fsspec
import pytest

import zmr
from tests.support import webhdfs
from tests.support.cluster import find_free_port
from tests.support.store_fixtures import read_files, write_files
from zmr.errors import UsageError, ZmrError
from zmr.storage import get_store, retry
from zmr.storage.base import BlockLocation, FileInfo

TOKEN = "sesame-token"


@pytest.fixture
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(retry, "_INITIAL_DELAY_SECONDS", 0)


def test_fsspec_client_interoperates_with_fake_server(hdfs, hdfs_root):
    fsspec_client = fsspec.filesystem(
        "webhdfs", host="127.0.0.1", port=int(hdfs.url.rpartition(":")[2]), user="someone"
    )
    fsspec_client.session.trust_env = False
    write_files(hdfs_root, {"zmr/a b": b"0123456789", "zmr/deleted": b""})

    fsspec_client.mkdir("/data/fsspec")
    fsspec_client.pipe_file("/data/fsspec/temporary", b"fsspec")
    fsspec_client.mv("/data/fsspec/temporary", "/data/fsspec/file")
    fsspec_client.rm("/data/zmr/deleted")

    assert fsspec_client.cat_file("/data/zmr/a b", 2, 5) == b"234"
    assert fsspec_client.info("/data/zmr/a b")["size"] == 10
    assert fsspec_client.ls("/data") == ["/data/fsspec", "/data/zmr"]
    with pytest.raises(FileNotFoundError):
        fsspec_client.info("/data/zmr/deleted")
    assert read_files(hdfs_root) == {"zmr/a b": b"0123456789", "fsspec/file": b"fsspec"}


def test_block_locations_include_host_names_addresses_and_racks(hdfs, hdfs_root):
    hdfs.block_size = 10
    write_files(hdfs_root, {"file": bytes(15)})
    store = get_store(hdfs_root)
    file, racks = store.stat_file(f"{hdfs_root}/file"), ("/rack0", "/rack1", "rack0", "rack1")

    assert store.get_block_locations(file) == [
        BlockLocation(0, 10, ("127.0.1.0", "127.0.1.1", "node0.test", "node1.test"), racks),
        BlockLocation(10, 15, ("127.0.1.1", "127.0.1.2", "node1.test", "node2.test"), racks),
    ]
    hdfs.has_block_locations = False
    assert store.get_block_locations(file) == []


def test_read_resumes_after_truncated_response(hdfs, hdfs_root):
    data = random.Random(0).randbytes(300_000)
    write_files(hdfs_root, {"file": data})
    hdfs.responses_to_truncate = 2

    assert read_files(hdfs_root) == {"file": data}
    assert hdfs.responses_to_truncate == 0


def test_request_is_retried_while_namenode_is_busy(hdfs, hdfs_root, no_retry_delay):
    hdfs.requests_to_reject = 3
    write_files(hdfs_root, {"file": b"x"})

    assert read_files(hdfs_root) == {"file": b"x"}


def test_error_names_unreachable_server(no_retry_delay):
    url = f"hdfs://127.0.0.1:{find_free_port()}"

    with pytest.raises(ZmrError, match=f"to WebHDFS at {url.removeprefix('hdfs://')}"):
        get_store(url).get_file_info(f"{url}/file")


def test_delegation_token_is_sent_but_never_logged(hdfs, hdfs_root, monkeypatch, caplog, no_retry_delay):
    monkeypatch.setenv("ZMR_WEBHDFS_TOKEN", TOKEN)
    caplog.set_level(logging.DEBUG)
    hdfs.token = TOKEN
    write_files(hdfs_root, {"file": b"x"})

    hdfs.requests_to_reject = 10**9
    monkeypatch.setenv("ZMR_RETRY_TIMEOUT", "20ms")
    with pytest.raises(ZmrError, match="starting") as busy_error:
        read_files(hdfs_root)
    hdfs.token = "another"
    with pytest.raises(PermissionError) as permission_error:
        read_files(hdfs_root)

    assert TOKEN not in f"{busy_error.value} {permission_error.value} {caplog.text}"


def test_overwrite_replaces_parts_when_server_ignores_rename_options(hdfs, hdfs_root, embedded_cluster):
    hdfs.supports_rename_options = False
    write_files(hdfs_root, {"old": b"old\n", "new": b"new\n"})
    job = zmr.Job(reducers=0, write="lines")

    for name in ("old", "new"):
        embedded_cluster.run(job, input=f"{hdfs_root}/{name}", output=f"{hdfs_root}/out", overwrite=True)

    files = read_files(f"{hdfs_root}/out")
    assert files.keys() == {"_SUCCESS", "part-00000.txt"}
    assert files["part-00000.txt"] == b"new\n"


@pytest.mark.parametrize("operation", ["write_file", "delete_if_fenced", "delete_entry"])
def test_false_response_to_rename_or_delete_raises(hdfs, hdfs_root, operation):
    write_files(hdfs_root, {"file": b"old"})
    hdfs.immutable_paths = {"/data/file"}
    store, path, staging_directory = get_store(hdfs_root), f"{hdfs_root}/file", f"{hdfs_root}/_temporary"
    store.make_staging_directory(staging_directory, parents=True)
    arguments = {
        "write_file": (path, b"new", staging_directory),
        "delete_if_fenced": (path, staging_directory),
        "delete_entry": [FileInfo(path)],
    }

    with pytest.raises(ZmrError, match=path):
        getattr(store, operation)(*arguments[operation])


def test_webhdfs_url_is_not_used_for_another_cluster(hdfs, hdfs_root, monkeypatch):
    write_files(hdfs_root, {"file": b"first"})
    monkeypatch.setenv("ZMR_WEBHDFS_URL", hdfs.url.replace("hdfs:", "http:"))

    with webhdfs.serve_webhdfs() as (other_url, _):
        for url in (other_url, "hdfs://other-cluster"):
            with pytest.raises(UsageError, match=f"ZMR_WEBHDFS_URL.*{url}"):
                read_files(f"{url}/data")


@pytest.mark.parametrize(
    ("setting", "authority"),
    [("{url}", "127.0.0.1:8020"), ("first=http://127.0.0.1:1, second={url}", "second"), ("third={url}", "third:8020")],
)
def test_webhdfs_url_is_selected_by_host_or_name(hdfs, hdfs_root, monkeypatch, setting, authority):
    write_files(hdfs_root, {"file": b"x"})
    monkeypatch.setenv("ZMR_WEBHDFS_URL", setting.format(url=hdfs.url.replace("hdfs:", "http:")))

    assert read_files(f"hdfs://{authority}/data") == {"file": b"x"}


@pytest.mark.parametrize("operation", ["read", "write"])
def test_dead_datanode_is_excluded(hdfs, hdfs_root, operation):
    write_files(hdfs_root, {"file": b"old"})
    hdfs.dead_datanode = f"127.0.0.2:{find_free_port()}"

    if operation == "write":
        write_files(hdfs_root, {"file": b"new"})

    assert read_files(hdfs_root) == {"file": b"new" if operation == "write" else b"old"}


def test_requests_follow_active_namenode(hdfs, hdfs_root, monkeypatch):
    write_files(hdfs_root, {"file": b"x"})
    with webhdfs.serve_webhdfs() as (standby_url, standby):
        standby.is_standby, standby.nodes = True, hdfs.nodes
        urls = ";".join([f"hdfs://127.0.0.1:{find_free_port()}", standby_url, hdfs.url]).replace("hdfs:", "http:")
        monkeypatch.setenv("ZMR_WEBHDFS_URL", f"service={urls}")
        assert read_files("hdfs://service/data") == {"file": b"x"}

        hdfs.is_standby, standby.is_standby = True, False
        write_files("hdfs://service/data", {"file": b"y"})
        assert read_files("hdfs://service/data") == {"file": b"y"}


def test_error_for_single_standby_namenode_names_setting(hdfs, hdfs_root, no_retry_delay):
    hdfs.is_standby = True

    with pytest.raises(ZmrError, match=r"standby.*ZMR_WEBHDFS_URL"):
        read_files(hdfs_root)
