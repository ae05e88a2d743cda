"""Network partitions between hosts that are simulated with network namespaces."""

import subprocess
import sys

import pytest

from tests.support.cluster import Cluster, wait_for_command, wait_until, write_file
from tests.support.gated_job import GATED_JOB
from tests.support.namespaces import NamespaceNetwork, run_ip

pytestmark = pytest.mark.services


@pytest.fixture
def topology(tmp_path):
    """A cluster whose master and three workers are on separate hosts, with the master's host and the workers' hosts."""
    with NamespaceNetwork() as network:
        master_host, *hosts = (network.add_host() for _ in range(4))
        settings = {"listen": f"{master_host.address}:0", "heartbeat": "500ms", "dead_after": "3s"}
        with Cluster(tmp_path / "cluster", prefix=master_host.prefix, **settings) as cluster:
            for host in hosts:
                cluster.add_worker(prefix=host.prefix)
            yield cluster, master_host, hosts


def change_blackhole_routes(action, host, peers):
    """Apply `action`, which is "add" or "del", to blackhole routes in both directions between `host` and `peers`."""
    for peer in peers:
        for source, target in ((host, peer), (peer, host)):
            run_ip("-n", source.namespace, "route", action, "blackhole", target.address)


def test_partitioned_worker_is_replaced_and_registers_again(topology, gated_job):
    cluster, master_host, hosts = topology
    gated_job.close_gates("map7")
    command = cluster.start_job(GATED_JOB, **gated_job.build_options())
    worker_index = gated_job.wait_at_gate("map7")
    worker, old_id = cluster.workers[worker_index], cluster.workers[worker_index].id
    peers = [master_host, *(host for host in hosts if host is not hosts[worker_index])]

    change_blackhole_routes("add", hosts[worker_index], peers)
    assert cluster.master.wait_for_event("worker.lost")["worker"] == old_id
    wait_until(lambda: len(gated_job.list_workers_at_gate("map7")) == 2, "the map to start on another worker")
    change_blackhole_routes("del", hosts[worker_index], peers)
    assert worker.wait_for_event("worker.connected", 2)["worker"] != old_id
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report)
    cluster.wait_until_clean()


def test_job_completes_when_workers_reach_master_but_not_each_other(topology, gated_job):
    cluster, _, hosts = topology
    change_blackhole_routes("add", hosts[0], hosts[1:])

    report = cluster.submit_job(GATED_JOB, **gated_job.build_options(sleep_seconds=0.3)).report

    gated_job.check_output(report)
    assert any(worker.read_events("fetch.failed") for worker in cluster.workers)
    assert cluster.master.read_events("worker.excluded") and not cluster.master.read_events("worker.lost")
    cluster.wait_until_clean()


def test_worker_on_master_host_is_reachable_when_host_name_resolves_to_loopback(tmp_path, gated_job):
    with NamespaceNetwork() as network:
        master_host, remote_host = network.add_host(), network.add_host()

        with Cluster(tmp_path / "cluster", prefix=master_host.prefix, listen="0.0.0.0:0") as cluster:
            port = cluster.address.rpartition(":")[2]
            cluster.address = f"127.0.0.1:{port}"
            for host, address in ((master_host, "127.0.1.1"), (remote_host, master_host.address)):
                hosts_file = write_file(tmp_path / f"hosts-{address}", f"{address} head-node\n")
                prefix = *host.prefix, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts_file
                cluster.add_worker(prefix=prefix, master=f"head-node:{port}")
            shuffle_address = cluster.workers[0].wait_for_event("worker.connected")["address"]

            connect_script = "import socket, sys; socket.create_connection(sys.argv[1].split(':'), 30)"
            assert subprocess.run([*prefix, sys.executable, "-c", connect_script, shuffle_address]).returncode == 0
            gated_job.check_output(cluster.submit_job(GATED_JOB, **gated_job.build_options()).report)
