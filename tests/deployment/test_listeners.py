"""Authentication at each listening socket, and authorization of authenticated peers."""

import os
import stat
import subprocess
import sys

import msgspec
import psutil
import pytest
import zmq

import zmr
from tests.fuzz.control import make_submission
from tests.support.cluster import build_flags, run_zmr, wait_until
from tests.support.raw_sockets import RawSocketFactory, receive_message, send_message
from zmr.code_package import extraction
from zmr.errors import UsageError
from zmr.model.jobs import CodePackage
from zmr.protocol import client_messages, worker_messages
from zmr.protocol.shuffle_messages import FetchRequest, FetchResponse

IDENTITIES = ("no key", "unknown key", "master", "worker", "client")


@pytest.fixture
def sockets(healthy_cluster):
    with RawSocketFactory(healthy_cluster.key_directory) as factory:
        yield factory


def get_listen_addresses(pid):
    connections = psutil.Process(pid).net_connections("tcp")
    return {"{}:{}".format(*connection.laddr) for connection in connections if connection.status == "LISTEN"}


def test_each_listener_authenticates_only_its_allowed_roles(healthy_cluster, sockets):
    master, worker = healthy_cluster.master, healthy_cluster.workers[0]
    listeners = {
        healthy_cluster.address: (zmq.DEALER, "master", {"worker", "client"}),
        f"127.0.0.1:{master.wait_for_event('master.started')['updates_port']}": (zmq.SUB, "master", {"worker"}),
        worker.address: (zmq.DEALER, "worker", {"worker"}),
    }
    dashboard_address = master.wait_for_event("page.started")["address"]
    addresses = get_listen_addresses(master.process.pid) | get_listen_addresses(worker.process.pid)
    assert addresses == {*listeners, dashboard_address}

    for address, (socket_type, server_role, allowed_roles) in listeners.items():
        for identity in IDENTITIES:
            assert sockets.can_authenticate(socket_type, address, identity, server_role) == (identity in allowed_roles)


def test_embedded_cluster_listens_on_loopback_and_rejects_other_keys(sockets):
    pid = os.getpid()
    initial_addresses = get_listen_addresses(pid)
    with zmr.Cluster(slots=1):
        wait_until(lambda: len(get_listen_addresses(pid) - initial_addresses) == 3, "control, update and shuffle ports")
        for address in get_listen_addresses(pid) - initial_addresses:
            assert address.startswith("127.0.0.1:")
            for socket_type in (zmq.DEALER, zmq.SUB):
                for identity in ("no key", "client"):
                    assert not sockets.can_authenticate(socket_type, address, identity, "master")


def test_worker_key_cannot_submit_job_and_client_key_cannot_register_worker(healthy_cluster, sockets):
    master, address = healthy_cluster.master, healthy_cluster.address
    initial_count = len(master.read_events("message.refused"))
    submission = client_messages.RequestEnvelope(1, make_submission("unauthorized"))
    registration = worker_messages.RegisterWorker("unauthorized", "127.0.0.1:1", "", 1)

    send_message(sockets.connect_socket(zmq.DEALER, address, "worker", "master"), submission)
    client_socket = sockets.connect_socket(zmq.DEALER, address, "client", "master")
    send_message(client_socket, worker_messages.ToMaster("", "unauthorized", registration))

    master.wait_for_event("message.refused", initial_count + 2)
    assert {event["role"] for event in master.read_events("message.refused")[initial_count:]} == {"worker", "client"}
    assert "unauthorized" not in [report.id for report in healthy_cluster.list_reports()]
    workers = healthy_cluster.send_request(client_messages.ListWorkers(), client_messages.WorkerList).workers
    assert "unauthorized" not in [worker.id for worker in workers]


def test_fetch_request_cannot_name_file_outside_scratch_directory(healthy_cluster, sockets):
    socket = sockets.connect_socket(zmq.DEALER, healthy_cluster.workers[0].address, "worker", "worker")

    for request_id, stage_fingerprint in enumerate(["ab/../..", "ab\n", "ab"]):
        send_message(socket, FetchRequest(request_id, stage_fingerprint, [0], bytes(4), bytes(8), 0, 1000))

    response = receive_message(socket, FetchResponse)
    assert (response.id, response.data) == (2, b""), "only the valid fingerprint gets a response"
    assert not socket.poll(100)


@pytest.mark.parametrize("file_name", ["../escaped", "a/../../../escaped", "{directory}/escaped", ""])
@pytest.mark.parametrize("field_name", ["modules", "files"])
def test_code_package_cannot_write_outside_job_directory(tmp_path, field_name, file_name):
    package = CodePackage(**{field_name: {file_name.format(directory=tmp_path): b"text"}})

    with pytest.raises(UsageError, match="outside"):
        extraction.extract_package(msgspec.msgpack.encode(package), tmp_path / "job")
    assert not list(tmp_path.rglob("escaped"))


def test_key_files_are_private_and_never_overwritten(tmp_path):
    run_zmr("keygen", tmp_path, prefix=["sh", "-c", 'umask 0 && exec "$@"', "sh"])

    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 3
    assert "exists" in run_zmr("keygen", tmp_path, exit_status=2).stderr


@pytest.mark.parametrize(
    ("role", "entry_point"),
    [
        ("worker", "daemons import run_worker; run_worker()"),
        ("client", "main import main; sys.argv[1:1] = ['status']; main()"),
    ],
)
def test_zmr_version_mismatch_error_names_both_versions(healthy_cluster, role, entry_point):
    script = f"import sys, zmr.version; zmr.version.VERSION = '0.0.7'; from zmr.cli.{entry_point}"
    flags = build_flags(master=healthy_cluster.address, key=healthy_cluster.key_directory / f"{role}.key")

    result = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True, timeout=60)

    assert result.returncode == 2
    assert f"the {role} runs zmr 0.0.7 on Python" in result.stderr
    assert f"the master runs zmr {zmr.__version__} on Python" in result.stderr


def test_python_version_mismatch_error_names_both_versions(healthy_cluster, sockets):
    socket = sockets.connect_socket(zmq.DEALER, healthy_cluster.address, "client", "master")
    request = client_messages.HelloRequest(worker_messages.BuildInfo(python="3.7"))

    send_message(socket, client_messages.RequestEnvelope(1, request))

    reason = receive_message(socket, client_messages.ResponseEnvelope).body.reason
    assert "Python 3.7" in reason
    assert "Python {}.{}".format(*sys.version_info) in reason
