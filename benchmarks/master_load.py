"""Load-test a real `zmr-master` process, pinned to one core, with synthetic workers over CURVE sockets on loopback.

    python -m benchmarks.master_load [--workers 2000] [--rate 2000] [--seconds 60]

Each worker has two connections, sends heartbeats, and subscribes for two reducers. Maps complete at `--rate`. A region
update's latency is measured from when its oldest completion was sent until the subscriber has decoded it.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random

import msgspec
import numpy as np
import psutil
import uvloop
import zmq

from simulator.scale import job
from zmr.client.session import Session
from zmr.config import ClusterOptions
from zmr.model import tasks
from zmr.model.ids import AttemptId, TaskType
from zmr.model.jobs import JobSpec
from zmr.protocol import client_messages
from zmr.protocol import worker_messages as messages
from zmr.protocol.keys import read_key, write_keys
from zmr.protocol.sockets import Channel, Frames, SocketFactory
from zmr.units import MB

_JOB_ID = "load"
_TIMEOUT_SECONDS = 120.0
_COOLDOWN_SECONDS = 5.0
_STATUS_INTERVAL_SECONDS = 0.1
_REGISTRATION_BATCH_SIZE = 100
_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(messages.ToWorker)
_REGION_ENTRY_DTYPE = np.dtype(messages.REGION_ENTRY)


@dataclass
class _LoadTestState:
    """The state that the synthetic workers share."""

    socket_factory: SocketFactory
    master_address: str
    scale: job.Scale
    map_completion_times: np.ndarray
    workers: list[_SyntheticWorker] = field(default_factory=list)
    running_maps: deque[tuple[_SyntheticWorker, AttemptId]] = field(default_factory=deque)
    update_latencies: list[float] = field(default_factory=list)
    catch_up_count: int = 0


class _SyntheticWorker:
    def __init__(self, state: _LoadTestState, host_index: int) -> None:
        self._state = state
        self._id = job.format_host_name(host_index)
        self._master_id = ""
        self._attempt_ids: set[AttemptId] = set()
        self._fetch_group_ids: list[int] = []
        self._channel = state.socket_factory.connect_socket(
            zmq.DEALER, state.master_address, "master", self._handle_message
        )
        self.update_channel: Channel | None = None
        self.sequence_by_group: dict[int, int] = {}
        """The last applied sequence number of each fetch group that has received an update."""
        self._send_message(state.scale.make_registration(host_index))

    def report_success(self, attempt_id: AttemptId, task_result: tasks.TaskResult) -> None:
        """Send `task_result` to the master as the result of a successful attempt."""
        result = tasks.AttemptResult(tasks.AttemptStatus.SUCCEEDED, task_result)
        self._send_message(messages.AttemptFinished(attempt_id, result))

    def _send_message(self, message: messages.WorkerMessage) -> None:
        self._channel.send_frames(_ENCODER.encode(messages.ToMaster(self._master_id, self._id, message)))

    def _handle_message(self, frames: Frames) -> None:
        state, envelope = self._state, _DECODER.decode(frames[-1].buffer)
        match envelope.body:
            case messages.RegionUpdate() as update:
                self._apply_update(update)
            case messages.AssignTask(assignment, released_id) if assignment.attempt_id not in self._attempt_ids:
                attempt_id = assignment.attempt_id
                self._attempt_ids.discard(released_id)
                self._attempt_ids.add(attempt_id)
                if attempt_id.task_id.task_type is TaskType.PLAN:
                    self.report_success(attempt_id, state.scale.make_plan_result(state.scale.assign_replicas()))
                else:
                    state.running_maps.append((self, attempt_id))
            case messages.ReleaseAttempt(attempt_id):
                self._attempt_ids.discard(attempt_id)
            case messages.OpenFetchGroup(group_id) if self.update_channel and group_id not in self._fetch_group_ids:
                self._fetch_group_ids.append(group_id)
                self.update_channel.set_option(zmq.SUBSCRIBE, messages.encode_topic(group_id))
            case messages.RegistrationAccepted() as response:
                self._master_id = envelope.master_id
                address = f"127.0.0.1:{response.updates_port}"
                self.update_channel = state.socket_factory.connect_socket(
                    zmq.SUB, address, "master", self._handle_message
                )
                delay_seconds = Random(self._id).uniform(0, response.heartbeat_seconds)
                asyncio.get_running_loop().call_later(delay_seconds, self._send_heartbeat, response.heartbeat_seconds)

    def _send_heartbeat(self, interval_seconds: float) -> None:
        statuses = [
            messages.FetchGroupStatus(group_id, self.sequence_by_group.get(group_id, 0), None, messages.FetchMetrics())
            for group_id in self._fetch_group_ids
        ]
        self._send_message(messages.Heartbeat(list(self._attempt_ids), statuses, [], []))
        asyncio.get_running_loop().call_later(interval_seconds, self._send_heartbeat, interval_seconds)

    def _apply_update(self, update: messages.RegionUpdate) -> None:
        state, sequence = self._state, self.sequence_by_group.setdefault(update.fetch_group_id, 0)
        if update.since <= sequence < update.until:
            map_indexes = np.frombuffer(update.entries, _REGION_ENTRY_DTYPE)["map"]
            state.update_latencies.append(time.monotonic() - state.map_completion_times.take(map_indexes).min())
            sequence = self.sequence_by_group[update.fetch_group_id] = update.until
        if sequence < update.latest:
            state.catch_up_count += 1
            self._send_message(messages.GetRegionUpdates(update.fetch_group_id, sequence))


async def _complete_maps(state: _LoadTestState, maps_per_second: int, duration_seconds: float) -> int:
    """Complete maps at the target rate and return their count, which is lower if the master assigns too slowly."""
    region_sizes = bytes([state.scale.region_size_code]) * state.scale.reducer_count
    start_time, completed_count = time.monotonic(), 0
    while time.monotonic() - start_time < duration_seconds:
        await asyncio.sleep(0.01)
        elapsed_seconds = min(time.monotonic() - start_time, duration_seconds)
        while state.running_maps and completed_count < elapsed_seconds * maps_per_second:
            worker, attempt_id = state.running_maps.popleft()
            state.map_completion_times[attempt_id.task_id.index] = time.monotonic()
            worker.report_success(attempt_id, job.make_map_result(attempt_id.task_id.index, region_sizes))
            completed_count += 1
    return completed_count


async def _wait_until(condition: Callable[[], bool], description: str) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"timed out after {_TIMEOUT_SECONDS:g} s waiting for {description}")
        await asyncio.sleep(0.05)


def _measure_status_latencies(address: str, key_path: Path, duration_seconds: float) -> list[float]:
    """Time status requests. This runs in a separate process, so that the synthetic workers cannot delay it."""
    latencies = []
    with Session(ClusterOptions(master=address, key=key_path)) as session:
        session.send_request(client_messages.ListJobs(), client_messages.ReportList)
        deadline = time.monotonic() + duration_seconds
        while (start_time := time.monotonic()) < deadline:
            session.send_request(client_messages.GetReport(_JOB_ID), client_messages.ReportList)
            latencies.append(time.monotonic() - start_time)
            time.sleep(_STATUS_INTERVAL_SECONDS)
    return latencies


async def _register_workers_and_submit_job(state: _LoadTestState, session: Session) -> None:
    workers, host_indexes = state.workers, range(state.scale.worker_count)
    for offset in host_indexes[::_REGISTRATION_BATCH_SIZE]:
        workers += [
            _SyntheticWorker(state, index) for index in host_indexes[offset : offset + _REGISTRATION_BATCH_SIZE]
        ]
        await _wait_until(lambda: all(worker.update_channel for worker in workers), "the workers to register")
    request = client_messages.SubmitJob(JobSpec(id=_JOB_ID, name=_JOB_ID, inputs=(), output=_JOB_ID), b"")
    await asyncio.to_thread(session.send_request, request, client_messages.ReportList)
    await _wait_until(lambda: all(worker.sequence_by_group for worker in workers), "the reducers to subscribe")


async def _run_load_test(
    master: psutil.Process, address: str, key_directory: Path, options: argparse.Namespace
) -> None:
    # Use enough maps that no slot becomes idle, and at least as many as the reference job has.
    required_waves = int(options.rate * options.seconds / (options.workers * job.SLOTS_PER_WORKER)) + 3
    scale = job.Scale(options.workers, max(job.WAVE_COUNT, required_waves))
    client_key_path = key_directory / "client.key"
    with (
        SocketFactory(read_key(key_directory / "worker.key", "worker")) as socket_factory,
        Session(ClusterOptions(master=address, key=client_key_path)) as session,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client_pool,
    ):
        state, loop = (
            _LoadTestState(socket_factory, address, scale, np.zeros(scale.map_count)),
            asyncio.get_running_loop(),
        )
        poll_status = partial(loop.run_in_executor, client_pool, _measure_status_latencies, address, client_key_path)
        await poll_status(0)  # Starts the client process before the measurement.
        await _register_workers_and_submit_job(state, session)
        gc.freeze()
        status_latencies = poll_status(options.seconds)
        initial_cpu_seconds = sum(master.cpu_times()[:2])
        completed_count = await _complete_maps(state, options.rate, options.seconds)
        cpu_utilization = (sum(master.cpu_times()[:2]) - initial_cpu_seconds) / options.seconds
        await asyncio.sleep(_COOLDOWN_SECONDS)

        sequences = [sequence for worker in state.workers for sequence in worker.sequence_by_group.values()]
        lagging_count = sum(sequence < completed_count for sequence in sequences)
        response = await asyncio.to_thread(
            session.send_request, client_messages.ListWorkers(), client_messages.WorkerList
        )
        print(f"{scale.worker_count:,} workers, {scale.reducer_count:,} subscribed reducers, M = {scale.map_count:,}")
        print(f"completions: {completed_count:,} in {options.seconds:g} s, {completed_count / options.seconds:,.0f}/s")
        print(f"workers falsely declared dead: {sum(worker.state == 'dead' for worker in response.workers)}")
        print(f"region updates: {_format_latencies(state.update_latencies)}")
        print(f"catch-up requests: {state.catch_up_count:,}; lagging workers: {lagging_count:,}")
        print(f"status requests: {_format_latencies(await status_latencies)}")
        print(f"master: {cpu_utilization:.0%} of its core, {master.memory_info().rss / MB:,.0f} MB resident")
        print(f"machine: {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


def _format_latencies(latencies_seconds: list[float]) -> str:
    median_ms, p99_ms, max_ms = np.percentile(latencies_seconds, [50, 99, 100]) * 1000
    return f"{len(latencies_seconds):,}, median {median_ms:,.0f} ms, p99 {p99_ms:,.0f} ms, max {max_ms:,.0f} ms"


def main() -> None:
    """Start a master on the last core, and run the load test on the other cores."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=job.WORKER_COUNT, help="number of synthetic workers")
    parser.add_argument("--rate", type=int, default=2000, help="map completions per second")
    parser.add_argument("--seconds", type=float, default=60, help="duration of the measurement")
    options = parser.parse_args()
    *other_cores, master_core = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as directory:
        key_directory, log_path = Path(directory), Path(directory, "master.log")
        write_keys(key_directory)
        executable = Path(sys.executable).with_name("zmr-master")
        command = [executable, "--listen", "127.0.0.1:0", "--key", key_directory / "master.key"]
        command += ["--state-directory", key_directory / "state"]
        os.sched_setaffinity(0, [master_core])  # The master's threads inherit the affinity.
        with log_path.open("wb") as stderr:
            master = subprocess.Popen(command, stderr=stderr)
        os.sched_setaffinity(0, other_cores or [master_core])
        try:
            asyncio.run(_wait_until(lambda: "\n" in log_path.read_text(), "the master to start"))
            address = json.loads(log_path.read_text().partition("\n")[0])["address"]
            uvloop.run(_run_load_test(psutil.Process(master.pid), address, key_directory, options))
        finally:
            master.kill()
            master.wait()


if __name__ == "__main__":
    main()
