"""Seeded malformed, oversized and stale messages from authenticated peers, for real daemons and the fuzz targets."""

import signal
import socket
from importlib import import_module
from random import Random

import msgspec
import numpy as np
import pytest
import zmq
from msgspec.msgpack import decode, encode

from tests.fuzz import TARGETS
from tests.fuzz.control import InMemoryCluster
from tests.fuzz.mutation import DataProvider, mutate_bytes, mutate_message
from tests.fuzz.stored import FETCH_REQUEST
from tests.support.cluster import BIN_DIRECTORY, Worker, build_flags, wait_until
from tests.support.gated_job import GATED_JOB
from tests.support.raw_sockets import RawSocketFactory, receive_message, send_message
from zmr import logs
from zmr.errors import CorruptMapOutputError
from zmr.mapoutput.region_file import compute_index_size, pack_index
from zmr.mapoutput.segments import pack_standalone_location
from zmr.model.tasks import RegionLocation
from zmr.protocol import client_messages, worker_messages
from zmr.protocol.client_messages import RequestEnvelope
from zmr.protocol.keys import write_keys
from zmr.protocol.worker_messages import ToMaster, ToWorker
from zmr.shuffle.region_reader import read_regions

INVALID_PAYLOADS = [b"", b"\xc1", b"\xdd\xff\xff\xff\xff", b"\x91" * 100_000, b"\x93\xa1\xff\xa0\x90"]
CLIENT_REQUESTS = [
    client_messages.HelloRequest(),
    client_messages.GetReport("job", 0.01),
    client_messages.GetTaskFractions("job"),
    client_messages.ListJobs(),
    client_messages.ListWorkers(),
    client_messages.ReadLog(3, "job", "map-0-0", "host0-0", "debug"),
    client_messages.GetTaskLog("host0-0", "job.map-0-0.1"),
]


@pytest.fixture
def transcript():
    """The messages of a successful job. The workers' shuffle address is a port that is bound but not listening."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved_socket.getsockname())
        cluster = InMemoryCluster(DataProvider(b"\1"), inject_message_faults=False, shuffle_address=address)
        cluster.run_job()
        assert cluster.master.finished_jobs["job"].get_report().state == "done"
        yield [decode(payload, type=message_type) for message_type, payload in cluster.transcript]


def generate_mutations(message, rng, count=3):
    for _ in range(count):
        mutator = rng.choice([mutate_message, mutate_message, mutate_bytes])
        yield mutator(encode(message), DataProvider(rng.randbytes(40)))


def send_malformed_control_messages(worker_socket, client_socket, master_id, transcript, rng):
    """Send valid, stale and mutated messages to the master, and wait until it has processed them."""
    log_batch = worker_messages.LogEventBatch([logs.make_event("info", "task.printed", job="job")])
    requests = [RequestEnvelope(2, request) for request in CLIENT_REQUESTS]
    for message in [*transcript, ToMaster("", "host0-0", log_batch), *requests] * 3:
        if isinstance(message, ToMaster):
            send_message(worker_socket, message)  # This copy is stale: it has another master's id.
            message = msgspec.structs.replace(message, master_id=master_id)
        sender = client_socket if isinstance(message, RequestEnvelope) else worker_socket
        for payload in rng.sample([encode(message), *generate_mutations(message, rng)], 4):
            sender.send(payload)
    for sender in (worker_socket, client_socket):
        for payload in [*INVALID_PAYLOADS, bytes(20_000_000)]:
            sender.send(payload)
        sender.send_multipart([b"frame"] * 500)

    send_message(client_socket, RequestEnvelope(-7, client_messages.HelloRequest()))
    receive_message(client_socket, client_messages.ResponseEnvelope, lambda response: response.id == -7)
    send_message(worker_socket, ToMaster("", "last", worker_messages.Heartbeat([], [], [], [])))
    while decode(worker_socket.recv())[1] != "last":
        pass


@pytest.mark.parametrize("target_name", TARGETS)
def test_fuzz_target_passes_on_seeded_inputs(target_name):
    target = import_module(f"tests.fuzz.{target_name}")
    for seed in range(300):
        target.fuzz_input(Random(seed).randbytes(4 + seed % 60))


def test_shifted_index_is_not_read_as_adjacent_empty_region(tmp_path):
    (tmp_path / "map").write_bytes(pack_index(np.array([20, 0]))[compute_index_size(1) :] + bytes(99))

    with pytest.raises(CorruptMapOutputError, match="index"):
        list(read_regions([RegionLocation(0, str(tmp_path / "map"), pack_standalone_location(0), 0)], 0))


def test_master_and_shuffle_server_run_job_after_malformed_messages(start_cluster, gated_job, transcript):
    cluster, rng = start_cluster(0, heartbeat="5s", dead_after="60s"), Random(1)
    with RawSocketFactory(cluster.key_directory) as sockets:
        worker_socket = sockets.connect_socket(zmq.DEALER, cluster.address, "worker", "master")
        client_socket = sockets.connect_socket(zmq.DEALER, cluster.address, "client", "master")
        send_message(worker_socket, ToMaster("", "first", worker_messages.RegisterWorker("first", "", "", 1)))
        master_id = receive_message(worker_socket, ToWorker).master_id
        send_message(worker_socket, ToMaster(master_id, "first", worker_messages.DeregisterWorker()))
        send_malformed_control_messages(worker_socket, client_socket, master_id, transcript, rng)
        # The messages reached the scheduler, in whichever order the two sockets were served.
        cluster.master.wait_for_event("task.started")

        for report in cluster.list_reports():
            cluster.send_request(client_messages.CancelJob(report.id), client_messages.ReportList)
        for worker in cluster.send_request(client_messages.ListWorkers(), client_messages.WorkerList).workers:
            send_message(worker_socket, ToMaster(master_id, worker.id, worker_messages.DeregisterWorker()))
        wait_until(lambda: all(report.state != "running" for report in cluster.list_reports()), "the jobs to finish")
        updates_port = cluster.master.wait_for_event("master.started")["updates_port"]
        subscriber = sockets.connect_socket(zmq.XSUB, f"127.0.0.1:{updates_port}", "worker", "master")
        for payload in [b"\1" + b"\xff" * 8, b"\1", b"\0" * 9, b"\7", b"\1" * 5000]:
            subscriber.send(payload)

        workers = [cluster.add_worker(wait=False) for _ in range(2)]
        for worker in workers:
            worker.wait_for_event("worker.connected")
        fetch_socket = sockets.connect_socket(zmq.DEALER, workers[0].address, "worker", "worker")
        for payload in [*INVALID_PAYLOADS, *generate_mutations(FETCH_REQUEST, rng, 300), bytes(3_000_000)]:
            fetch_socket.send(payload)
        gated_job.check_output(cluster.submit_job(GATED_JOB, **gated_job.build_options()).report)
    assert len(cluster.master.read_events("message.refused")) > 100
    assert [worker.process.poll() for worker in workers] == [None, None]


def test_worker_stays_responsive_after_malformed_messages_from_master(tmp_path, transcript):
    write_keys(tmp_path)
    rng = Random(2)
    with RawSocketFactory(tmp_path) as sockets:
        router = sockets.create_socket(zmq.ROUTER, "master")
        address = f"127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}"
        updates_port = sockets.create_socket(zmq.PUB, "master").bind_to_random_port("tcp://127.0.0.1")
        flags = build_flags(key=tmp_path / "worker.key", master=address, scratch=tmp_path / "scratch", slots=1)
        worker = Worker([BIN_DIRECTORY / "zmr-worker", *flags], tmp_path / "log")
        try:
            routing_id, registration = router.recv_multipart()
            worker_id = decode(registration, type=ToMaster).worker_id
            payloads = [encode(ToWorker("fake", worker_id, worker_messages.RegistrationAccepted(5, 60, updates_port)))]
            for stale_message in [message for message in transcript if isinstance(message, ToWorker)] * 4:
                message = ToWorker("fake", worker_id, stale_message.body)
                payloads += [encode(stale_message), *generate_mutations(message, rng), encode(message)]
            final_request = ToWorker("fake", worker_id, worker_messages.TaskLogRequest(-7, ""))
            for payload in [*payloads, *INVALID_PAYLOADS, bytes(20_000_000), encode(final_request)]:
                router.send_multipart([routing_id, payload])

            receive_message(router, ToMaster, lambda message: message.body == worker_messages.TaskLogResponse(-7, None))
            assert worker.read_events("message.refused")
        finally:
            worker.process.send_signal(signal.SIGINT)
            assert worker.process.wait(60) == 0, worker.log_path.read_text()[-3000:]
