"""The SeaweedFS store, against real servers."""

import random
from urllib.parse import urlsplit

import pytest

from tests.support import storage_servers
from tests.support.cluster import find_free_port
from tests.support.store_fixtures import read_files, write_files
from zmr.storage import get_store

pytestmark = pytest.mark.services

RACKS = {"127.0.0.2": "east", "127.0.0.3": "east", "127.0.0.4": "west", "127.0.0.5": "west"}
DATA = random.Random(0).randbytes(2_500_000)


def test_reads_use_nearest_available_replica(tmp_path, monkeypatch):
    with storage_servers.run_seaweed(tmp_path, RACKS.items(), replication="011") as cluster:
        write_files(cluster.url, {"file": DATA})
        store, path = get_store(cluster.url), f"{cluster.url}/file"
        chunks = store.get_block_locations(store.stat_file(path))
        hosts = chunks[0].hosts
        assert chunks == [
            (start, min(start + 2**20, len(DATA)), hosts, ("east", "west")) for start in (0, 2**20, 2**21)
        ]
        same_host, same_rack, other_rack = sorted(hosts, key=lambda host: RACKS[host] != RACKS[hosts[1]])

        serving_hosts, send_original_request = [], store.http.send_request

        def send_recorded_request(method, url, **options):
            response = send_original_request(method, url, **options)
            if response.status == 206:
                serving_hosts.append(urlsplit(url).hostname)
            return response

        monkeypatch.setattr(store.http, "send_request", send_recorded_request)
        monkeypatch.setenv("ZMR_ADDRESS", same_host)
        monkeypatch.setenv("ZMR_RACK", RACKS[same_host])
        for nearest_host in (same_host, same_rack, other_rack):
            serving_hosts.clear()
            assert store.read_file(path) == DATA
            assert set(serving_hosts) == {nearest_host}
            cluster.volume_servers[nearest_host].kill()
            cluster.volume_servers[nearest_host].wait()


def test_reads_fall_back_to_filer_without_master(seaweed_root, monkeypatch):
    write_files(seaweed_root, {"file": DATA})
    monkeypatch.setenv("ZMR_SEAWEED_MASTER", f"127.0.0.1:{find_free_port()}")
    store = type(get_store(seaweed_root))(urlsplit(seaweed_root).netloc)

    assert store.get_block_locations(store.stat_file(f"{seaweed_root}/file")) == []
    assert store.read_file(f"{seaweed_root}/file") == DATA


def test_failed_listing_is_retried_instead_of_returning_no_entries(seaweed_root, monkeypatch):
    write_files(seaweed_root, {"file": b"x"})
    store = get_store(seaweed_root)
    send_original_request, invalid_paths = store.http.send_request, ["/no-such-directory/?"]

    def fail_first_listing(method, url, **options):
        return send_original_request(
            method, url.replace("/?", invalid_paths.pop()) if "limit=" in url and invalid_paths else url, **options
        )

    monkeypatch.setattr(store.http, "send_request", fail_first_listing)

    assert read_files(seaweed_root) == {"file": b"x"}
    assert not invalid_paths


def test_filer_with_jwt_requires_signing_keys(tmp_path, monkeypatch):
    keys = {"WEED_JWT_FILER_SIGNING_KEY": "to-write", "WEED_JWT_FILER_SIGNING_READ_KEY": "to-read"}
    with storage_servers.run_seaweed(tmp_path, env=keys) as cluster:
        with pytest.raises(PermissionError):
            write_files(f"{cluster.url}/data", {"file": b"x"})
        for name, key in keys.items():
            monkeypatch.setenv(name, key)

        write_files(f"{cluster.url}/data", {"file": b"x"})

        assert read_files(f"{cluster.url}/data") == {"file": b"x"}
