"""Connecting to the master and registering with it, and the diagnostics when that fails."""

import contextlib
import multiprocessing
import random
import socket
import zlib

import pytest

import zmr
from tests.support.cluster import TIMEOUT_SECONDS, Cluster, find_free_port, run_zmr, write_file
from tests.support.recording_proxy import RecordingProxy
from tests.support.scenario import Scenario
from zmr.protocol.addresses import split_address
from zmr.protocol.client_messages import SubmitJob
from zmr.protocol.worker_messages import CREDIT_BYTES, JobCodeChunk


def test_worker_reconnects_after_http_server_responds_on_master_port(start_cluster):
    cluster = start_cluster(1, listen=f"127.0.0.1:{find_free_port()}")
    (worker,) = cluster.workers
    cluster.master.kill_process()
    with socket.create_server(split_address(cluster.address)) as http_server:
        http_server.settimeout(TIMEOUT_SECONDS)
        with http_server.accept()[0] as connection, contextlib.suppress(ConnectionResetError):
            connection.sendall(b"HTTP/1.1 503 Service Unavailable\r\n\r\n" + bytes(100))
            while connection.recv(1000):
                pass
    assert cluster.address in worker.wait_for_event("worker.waiting")["reason"]

    cluster.start_master()

    worker.wait_for_event("worker.connected", 2)


def test_master_rejects_worker_at_file_descriptor_limit(tmp_path):
    with Cluster(tmp_path, 1, prefix=["prlimit", "--nofile=102:102"]) as cluster:
        extra_worker = cluster.add_worker(wait=False)

        assert extra_worker.process.wait(TIMEOUT_SECONDS) == 2
        assert "open files" in extra_worker.log_path.read_text()


@pytest.mark.services
def test_master_is_reachable_by_ipv6_only_host_name(tmp_path):
    hosts_path = write_file(tmp_path / "hosts", "::1 six\n")
    prefix = ["unshare", "--mount", "sh", "-c", f'mount --bind {hosts_path} /etc/hosts && exec "$@"', "sh"]
    with Cluster(tmp_path, prefix=prefix, listen="six:0") as cluster:
        cluster.add_worker(prefix=prefix)

        assert len(run_zmr("workers", json=True, prefix=prefix, **cluster.connection_options).report) == 1


def test_large_code_package_is_sent_in_chunks_and_dropped_chunk_is_resent():
    cluster = Scenario(worker_count=1)
    code = random.Random(0).randbytes(3 * CREDIT_BYTES + 5)
    chunk_sizes, received_checksums = [], []

    def should_drop_message(message):
        if not isinstance(getattr(message, "body", None), JobCodeChunk):
            return False
        chunk_sizes.append(len(message.body.data))
        return len(chunk_sizes) == 2

    cluster.network.drop_filter = should_drop_message
    cluster["h0"].worker.open_job = lambda spec, code: received_checksums.append(zlib.crc32(code))
    cluster["h0"].worker.start_attempt = lambda assignment, locations: None
    client = cluster.submit_job(map_count=1, reducer_count=1)  # Its own request arrives later, as a duplicate.
    cluster.master_process.handle_event(SubmitJob(client.spec, code))
    cluster.run_for(30)

    assert received_checksums == [zlib.crc32(code)]
    assert chunk_sizes == [*[CREDIT_BYTES] * 4, 5]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_cluster_raises_usage_error_in_forked_process(embedded_cluster, tmp_path):
    def submit_job():
        with pytest.raises(zmr.UsageError, match="forked process"):
            embedded_cluster.run("zmr.examples.word_count", input=tmp_path / "in", output=tmp_path / "out")

    child = multiprocessing.get_context("fork").Process(target=submit_job, daemon=True)
    child.start()
    child.join(TIMEOUT_SECONDS)

    assert child.exitcode == 0


@contextlib.contextmanager
def add_proxied_worker(cluster):
    """Yield a new worker and the address of its proxy to the master, which does not forward region updates."""
    proxy_address = f"127.0.0.2:{split_address(cluster.address)[1]}"
    with RecordingProxy(cluster.key_directory) as proxy:
        proxy.start_router_proxy("master", proxy_address, cluster.address)
        yield cluster.add_worker(master=proxy_address), proxy_address


def test_worker_reports_unreachable_region_update_port(start_cluster):
    with add_proxied_worker(start_cluster(0)) as (worker, _):
        reason = worker.wait_for_event("worker.waiting")["reason"]

    assert "region updates" in reason and "127.0.0.2:" in reason


def test_worker_that_loses_master_after_registration_reports_control_port(start_cluster):
    with add_proxied_worker(start_cluster(0)) as (worker, proxy_address):
        pass

    reason = worker.wait_for_event("worker.waiting")["reason"]
    assert proxy_address in reason and "region updates" not in reason
