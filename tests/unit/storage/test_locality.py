"""Data locality with real SeaweedFS servers and workers, on four hosts in two racks."""

import json
import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from signal import SIGKILL
from types import SimpleNamespace

import pytest

from tests.support.cluster import Cluster, read_part_files, wait_for_command, wait_until, write_file
from tests.support.namespaces import NamespaceNetwork
from tests.support.storage_servers import Seaweed

pytestmark = [pytest.mark.services, pytest.mark.skipif(os.geteuid() != 0, reason="makes network namespaces")]

RACKS = ["east", "east", "west", "west"]
CHUNK_MB, CHUNK_COUNT, LINE_BYTES = 8, 32, 4000

JOB_SOURCE = """
    import contextlib, os, time, zmr

    def is_first_worker_with_two_maps(gate, worker):
        # Chunk placement is random, so no particular host is certain to run two maps.
        try:
            open(f"{gate}-{worker}", "x").close()
            return False
        except FileExistsError:
            with contextlib.suppress(FileExistsError):
                os.symlink(worker, gate)
            return os.readlink(gate) == worker

    def job(gate: str = ""):
        def emit_first_digit(lines):
            for line in lines:
                yield line[0], 1
            if gate and is_first_worker_with_two_maps(gate, os.environ["WORKER"]):
                time.sleep(600)

        return zmr.Job(map_split=emit_first_digit, combine=sum, reducers=2)
"""
REQUEST_SCRIPT = """
import sys, urllib3
method, url, *path = sys.argv[1:]
response = urllib3.request(method, url, body=open(path[0], "rb").read() if path else None, retries=False, timeout=120)
if response.status >= 300:
    sys.exit(1)
print(response.data.decode())
"""


def send_request_from(host, *request):
    return subprocess.run([*host.prefix, sys.executable, "-c", REQUEST_SCRIPT, *request], capture_output=True).stdout


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """The filer and both masters are on a fifth host. Each chunk has a replica in each rack."""
    directory = tmp_path_factory.mktemp("deployment")
    generator = random.Random(0)
    lines = [
        generator.randbytes(LINE_BYTES // 2).hex() for _ in range(CHUNK_COUNT * CHUNK_MB * 2**20 // (LINE_BYTES + 1))
    ]
    (directory / "in").write_text("".join(f"{line}\n" for line in lines))

    with ExitStack() as stack:
        network = stack.enter_context(NamespaceNetwork())
        master_host, hosts = network.add_host(), [network.add_host() for _ in RACKS]
        seaweed = stack.enter_context(Seaweed(directory, master_host.address, master_host.prefix))
        seaweed.start_master(replication="010")
        wait_until(lambda: send_request_from(master_host, "GET", f"http://{seaweed.master}/dir/status"), "the master")
        volume_servers = [
            seaweed.start_volume_server(host.address, rack, host.prefix)
            for host, rack in zip(hosts, RACKS, strict=True)
        ]
        seaweed.start_filer(CHUNK_MB)
        # A long locality wait keeps the machine's load from affecting map placement.
        timeouts = {"heartbeat": "500ms", "dead_after": "5s", "locality_wait": "5m"}
        cluster = stack.enter_context(
            Cluster(directory / "zmr", prefix=master_host.prefix, listen=f"{master_host.address}:0", **timeouts)
        )
        for host, rack in zip(hosts, RACKS, strict=True):
            environment = {"ZMR_SEAWEED_MASTER": seaweed.master}
            cluster.add_worker(prefix=host.prefix, rack=rack, advertise=host.address, environment=environment)
        wait_until(
            lambda: send_request_from(master_host, "GET", f"http://{seaweed.master}/dir/status").count(b'"Url"') == 4,
            "volumes",
        )
        for host, rack in zip(hosts, RACKS, strict=True):
            server = next(server for server in seaweed.servers if server.startswith(f"{host.address}:"))
            placement_query = f"dataCenter=DefaultDataCenter&rack={rack}&dataNode={server}"
            assert send_request_from(master_host, "GET", f"http://{seaweed.master}/vol/grow?count=1&{placement_query}")
        # The filer does not compress a .rar file. Compression would lower the measured traffic.
        assert send_request_from(master_host, "PUT", f"http://{seaweed.filer}/in.rar", directory / "in")
        size = (directory / "in").stat().st_size
        (directory / "in").unlink()
        yield SimpleNamespace(
            cluster=cluster,
            hosts=hosts,
            volume_servers=volume_servers,
            job=write_file(directory / "job.py", JOB_SOURCE),
            input=f"{seaweed.url}/in.rar",
            size=size,
            expected=Counter(line[0] for line in lines),
        )


def read_counts(output):
    return dict(json.loads(line) for part in read_part_files(output).values() for line in part.splitlines())


@pytest.mark.timeout(400)
def test_input_is_read_locally_and_job_tolerates_host_failure(deployment, tmp_path):
    initial_received_bytes = sum(host.read_received_bytes() for host in deployment.hosts)
    report = deployment.cluster.submit_job(deployment.job, input=deployment.input, output=tmp_path / "healthy").report
    transferred_bytes = sum(host.read_received_bytes() for host in deployment.hosts) - initial_received_bytes

    print(
        f"{report['maps']} maps, {transferred_bytes:,} of {deployment.size:,} bytes on the links, {report['locality']}"
    )
    assert read_counts(tmp_path / "healthy") == deployment.expected
    assert transferred_bytes <= 0.05 * deployment.size
    assert report["locality"]["input_on_host"] >= 0.95 * deployment.size

    gate = tmp_path / "gate"
    command = deployment.cluster.start_job(
        deployment.job, input=deployment.input, output=tmp_path / "with-failure", param=f"gate={gate}", no_backups=True
    )
    wait_until(gate.is_symlink, "a host to finish one map and hang in the next")
    failed_host_index = int(os.readlink(gate))
    deployment.hosts[failed_host_index].disconnect_link()
    deployment.cluster.workers[failed_host_index].signal_process_tree(SIGKILL)
    deployment.volume_servers[failed_host_index].kill()
    report = wait_for_command(command).report

    assert read_counts(tmp_path / "with-failure") == deployment.expected
    assert report["steps"][0]["maps"]["attempts"] > report["maps"]
