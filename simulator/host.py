"""A simulated host and its worker process: the real `WorkerStateMachine`, with simulated tasks, disk and sockets."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from simulator.clock import Process
from simulator.disk import Disk, FetchedDataFile, FetchResponse, get_map_output_path
from simulator.network import MASTER, PUB
from zmr import logs
from zmr.master.state_machine import Subscribed
from zmr.model.ids import AttemptId, TaskType
from zmr.model.jobs import JobSpec
from zmr.model.stages import StageInfo
from zmr.model.tasks import Assignment, AttemptResult, AttemptStatus, MapTaskSpec, RegionLocation
from zmr.protocol import worker_messages as messages
from zmr.worker.fetch_scheduler import PendingFetch
from zmr.worker.state_machine import WorkerStateMachine

if TYPE_CHECKING:
    from simulator.cluster import Cluster

DRAIN_TIMEOUT_SECONDS = 5.0
LOCAL_FETCH_SECONDS = 0.004
LIST_OUTPUTS_SECONDS = 0.01


class Host:
    """The state of a machine that outlives its worker processes."""

    def __init__(self, cluster: Cluster, name: str, slot_count: int, rack: str) -> None:
        self.cluster = cluster
        self.name = name
        self.registration = messages.RegisterWorker(name, f"{name}:1", rack, slot_count)
        self.disk = Disk()
        self.retained_stages: set[str] = set()
        """Fingerprints of the stages whose map output no worker manages. On a real host, it expires."""
        self.slowdown_factor = 1.0
        self.is_faulty = False
        """Whether every map and reduce task fails on this host."""
        self.worker = WorkerProcess(self)

    def kill_worker(self) -> None:
        """Kill the worker process. Its map output stays on the disk."""
        self.worker.is_alive = False
        self.disk.fetched_files.clear()
        self.retained_stages.update(self.disk.map_outputs)

    def restart_worker(self) -> None:
        """Start a new worker process, if the last one is dead."""
        if not self.worker.is_alive:
            self.worker = WorkerProcess(self)

    def list_held_resources(self) -> list[object]:
        """Return the jobs, attempts and files that the live worker holds. They are leaks once all jobs have ended."""
        worker, open_stages = self.worker, sorted(self.disk.map_outputs.keys() - self.retained_stages)
        resources: list[object] = [*worker.jobs, *worker.running_attempts, *self.disk.fetched_files, *open_stages]
        if worker.state_machine.has_unfinished_work:
            resources.append("unfinished work in the state machine")
        return resources if worker.is_alive else []


class WorkerProcess(Process):
    """The simulated implementation of `WorkerIO`."""

    get_map_output_path = staticmethod(get_map_output_path)

    def __init__(self, host: Host) -> None:
        self._host, self._disk = host, host.disk
        self._cluster, self._clock = host.cluster, host.cluster.clock
        self._drain_deadline = float("inf")
        self.jobs: dict[str, JobSpec] = {}
        self.running_attempts: dict[AttemptId, Process] = {}
        create_worker_id = partial(host.cluster.create_worker_id, host)
        self.state_machine = WorkerStateMachine(self, host.registration, create_worker_id, host.cluster.fetch_policy)
        self._clock.call_later(0, self, self._handle_tick)

    def start_draining(self) -> None:
        """Drain the worker. It exits when it has no work, or after `DRAIN_TIMEOUT_SECONDS`."""
        self._drain_deadline = min(self._drain_deadline, self._clock.now + DRAIN_TIMEOUT_SECONDS)
        self.state_machine.start_draining()

    def handle_connection_change(self) -> None:
        """Notify the state machine that the master process has died or restarted."""
        self.state_machine.handle_connection_change(is_connected=self._cluster.master_process.is_alive)

    def send_to_master(self, message: messages.ToMaster) -> None:
        """Send `message` to the current master process."""
        self._send_master_event(MASTER, message)

    def log_event(self, event: logs.LogEvent) -> None:
        """Add `event` to the trace."""
        self._cluster.record_event(event)

    def handle_registration(self, response: messages.RegistrationAccepted) -> None:
        """Check that the worker has discarded the state of its previous registration."""
        assert not (self.jobs or self.running_attempts or self._disk.fetched_files), "registered with stale state"

    def handle_rejection(self, reason: str) -> None:
        """Fail the simulation, in which no registration may be rejected."""
        raise AssertionError(reason)

    def open_job(self, spec: JobSpec, code: bytes) -> None:
        """Record the job as open."""
        assert spec.id not in self.jobs, f"job {spec.id} was opened twice"
        self.jobs[spec.id] = spec

    def close_job(self, job_id: str) -> None:
        """Record the job as closed."""
        assert all(attempt.task_id.job_id != job_id for attempt in self.running_attempts), f"a task outlived {job_id}"
        del self.jobs[job_id]

    def start_attempt(self, assignment: Assignment, regions: list[RegionLocation]) -> None:
        """Schedule the end of the attempt, at which the task has all its effects."""
        attempt_id, task_spec = assignment.attempt_id, assignment.task_spec
        assert attempt_id not in self.running_attempts, f"{attempt_id} was started twice"
        task_runner = self._cluster.clients[self.jobs[attempt_id.task_id.job_id].output].task_runner
        seconds = task_runner.get_duration(attempt_id.task_id) * self._host.slowdown_factor
        if isinstance(task_spec, MapTaskSpec) and task_spec.stage.reducer_count:
            self._host.retained_stages.discard(task_spec.stage.fingerprint)
        task_process = self.running_attempts[attempt_id] = Process()
        jittered_seconds = seconds * self._cluster.random.uniform(0.95, 1.05)
        self._clock.call_later(jittered_seconds, self, self._finish_attempt, task_process, assignment, regions)

    def kill_attempt(self, attempt_id: AttemptId) -> None:
        """Kill the task process of an attempt."""
        self.running_attempts.pop(attempt_id).is_alive = False

    def open_fetch_group(self, fetch_group_id: int) -> None:
        """Create the group's file of fetched data, and subscribe to its updates."""
        path = self.get_fetched_data_path(fetch_group_id)
        assert path not in self._disk.fetched_files, f"fetch group {fetch_group_id} was opened twice"
        self._disk.fetched_files[path] = FetchedDataFile()
        self._send_master_event(PUB, Subscribed(fetch_group_id))

    def close_fetch_group(self, fetch_group_id: int) -> None:
        """Delete the group's file of fetched data."""
        del self._disk.fetched_files[self.get_fetched_data_path(fetch_group_id)]

    def start_fetch(self, group: messages.OpenFetchGroup, fetch: PendingFetch) -> None:
        """Send `fetch` to its source. The first response or the timeout ends it."""
        path, request = self.get_fetched_data_path(group.fetch_group_id), fetch.build_request(0, group)
        file, source = self._disk.fetched_files[path], self._cluster.hosts[fetch.address.partition(":")[0]]
        network, is_pending = self._cluster.network, True

        def handle_response(response: FetchResponse | None) -> None:
            nonlocal is_pending
            if is_pending and self._disk.fetched_files.get(path) is file:
                is_pending = False
                self._finish_fetch(group.fetch_group_id, fetch, response)

        def serve_request(_: object) -> None:
            response = source.disk.serve_fetch(request)
            network.send_message((source.name, self._host.name), self, handle_response, response)

        if source is self._host:  # A worker reads local map output from its disk.
            self._clock.call_later(LOCAL_FETCH_SECONDS, self, handle_response, self._disk.serve_fetch(request))
        else:
            network.send_message((self._host.name, source.name), source.worker, serve_request, request)
            self._clock.call_later(self._cluster.settings.worker_timeout_seconds, self, handle_response, None)

    def list_map_outputs(self, stage: StageInfo) -> None:
        """Report the map outputs of `stage` on the disk to the state machine."""
        fingerprint = stage.fingerprint
        self._host.retained_stages.discard(fingerprint)
        outputs = {file.map_index: file.output for file in self._disk.map_outputs.get(fingerprint, {}).values()}
        self._clock.call_later(
            LIST_OUTPUTS_SECONDS, self, self.state_machine.handle_map_output_list, fingerprint, outputs
        )

    def close_stage(self, fingerprint: str, *, keep_map_output: bool) -> None:
        """Delete the map output of a stage, or with `keep_map_output` retain it."""
        if keep_map_output:
            self._host.retained_stages.add(fingerprint)
        else:
            self._host.retained_stages.discard(fingerprint)
            self._disk.map_outputs.pop(fingerprint, None)

    def discard_retained_stages(self, is_superseded: Callable[[str], bool]) -> None:
        """Delete the retained map output of the stages for which `is_superseded` is true."""
        for fingerprint in sorted(filter(is_superseded, self._host.retained_stages)):
            self.close_stage(fingerprint, keep_map_output=False)

    def get_fetched_data_path(self, fetch_group_id: int) -> str:
        """Return the path of a fetch group's data."""
        return f"fetched-{fetch_group_id}"

    def _send_master_event(self, socket: str, event: object) -> None:
        master = self._cluster.master_process
        self._cluster.network.send_message((self._host.name, socket), master, master.handle_event, event)

    def _handle_tick(self) -> None:
        state_machine, now = self.state_machine, self._clock.now
        state_machine.handle_tick(now)
        if state_machine.is_draining and (not state_machine.has_unfinished_work or now >= self._drain_deadline):
            state_machine.deregister_worker()
            self._host.kill_worker()
        # The longest interval that the state machine does not treat as a pause.
        self._clock.call_later(2 * state_machine.tick_interval_seconds, self, self._handle_tick)

    def _finish_attempt(self, task_process: Process, assignment: Assignment, regions: list[RegionLocation]) -> None:
        if not task_process.is_alive:
            return
        attempt_id = assignment.attempt_id
        del self.running_attempts[attempt_id]
        if self._host.is_faulty and attempt_id.task_id.task_type in (TaskType.MAP, TaskType.REDUCE):
            result = AttemptResult(AttemptStatus.RAISED, message="the host is faulty")
        else:
            spec = self.jobs[attempt_id.task_id.job_id]
            result = self._cluster.clients[spec.output].task_runner.run_task(spec, assignment, regions, self._disk)
        self.state_machine.handle_attempt_result(attempt_id, result)

    def _finish_fetch(self, group_id: int, fetch: PendingFetch, response: FetchResponse | None) -> None:
        state_machine = self.state_machine
        if response is None:
            state_machine.handle_fetch_failure(group_id, fetch, messages.FetchErrorType.TIMEOUT, "no response")
        elif self._disk.is_full:
            state_machine.handle_fetch_failure(group_id, fetch, messages.FetchErrorType.LOCAL_DISK, "the disk is full")
        else:
            if fetch.skip_bytes:
                self._cluster.coverage["partial segment continued"] += 1
            file = self._disk.fetched_files[self.get_fetched_data_path(group_id)]
            offset, sizes = file.store_response(response, fetch.skip_bytes, fetch.base_offset), response.segment_sizes
            error = "a map output is missing" if 0 in sizes else ""
            state_machine.handle_fetch_response(group_id, fetch, sizes, response.payload_bytes, offset, error)
