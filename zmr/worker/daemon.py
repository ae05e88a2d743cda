"""The worker service: the `WorkerIO` that runs a `WorkerStateMachine` on real sockets, processes and files."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Callable

import msgspec
import zmq

from zmr import logs
from zmr.config import WorkerSettings
from zmr.errors import UsageError
from zmr.model import ids, jobs, limits, stages, tasks
from zmr.protocol import addresses, sockets
from zmr.protocol import worker_messages as messages
from zmr.protocol.process_messages import RunTask
from zmr.worker import memory_monitor, process_pool, resources, shuffle_client, shuffle_server, task_logs
from zmr.worker.fetch_scheduler import PendingFetch
from zmr.worker.lease_holder import LeaseHolder
from zmr.worker.master_connection import MasterConnection
from zmr.worker.process_handles import ForkServer, ForkServerSupervisor
from zmr.worker.scratch import ScratchDirectory, remove_path
from zmr.worker.state_machine import WorkerStateMachine

CLEANUP_INTERVAL_SECONDS = 600.0
_CLEANUP_POLL_SECONDS = 1.0
_PROCESSES_PER_SLOT = 2
"""One for a map task and one for a reduce task."""
_MAX_UNSENT_EVENTS = 1000
_decode_envelope = msgspec.msgpack.Decoder(messages.ToWorker).decode


class WorkerDaemon:
    """A worker that passes each log event to `on_event`. It takes ownership of `fork_server`, if one is running."""

    def __init__(
        self,
        socket_factory: sockets.SocketFactory,
        settings: WorkerSettings,
        on_event: Callable[[logs.LogEvent], None],
        fork_server: ForkServer | None = None,
    ) -> None:
        self._socket_factory, self._settings, self._on_event = socket_factory, settings, on_event
        listen_address, advertised_host = shuffle_server.choose_shuffle_address(settings)
        self._scratch = ScratchDirectory(settings.scratch)
        try:
            self._shuffle_server = shuffle_server.ShuffleServer(socket_factory, listen_address, self._scratch)
        except BaseException:
            self._scratch.close()
            raise
        address = addresses.join_address(advertised_host, self._shuffle_server.port)
        self._capacity = resources.detect_capacity(settings)
        self._identity = messages.RegisterWorker(settings.host_name, address, settings.rack, self._capacity.slot_count)
        id_prefix = self._identity.host.partition(".")[0]
        self.state_machine = WorkerStateMachine(self, self._identity, lambda: f"{id_prefix}-{secrets.token_hex(3)}")
        self._peers = shuffle_client.PeerConnections(socket_factory)
        self._task_logs = task_logs.TaskLogStore(self._scratch.worker_directory)
        self._fork_servers = ForkServerSupervisor(self._scratch.worker_directory, server=fork_server)
        self._lease_holder = LeaseHolder(self._fork_servers, str(self._scratch.worker_directory))
        self._pools: dict[str, process_pool.JobProcessPool] = {}
        self._running_attempts: dict[ids.AttemptId, asyncio.Task[None]] = {}
        self._fetch_groups: dict[int, tuple[shuffle_client.FetchedDataFile, set[asyncio.Task[None]]]] = {}
        """The file and the running fetches of each fetch group."""
        self._unsent_events: list[logs.LogEvent] = []
        self._task_group = asyncio.TaskGroup()
        self._stopped: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._drain_deadline, self._next_cleanup_time = math.inf, 0.0

    async def run_worker(self) -> None:
        """Serve until stopped or drained. No child process outlives this call."""
        master, root, max_bytes = self._settings.master, str(self._scratch.root), self._capacity.memory_limit_bytes
        self._master = MasterConnection(
            self._socket_factory,
            master,
            self._handle_frames,
            self._handle_connection,
            self._log_waiting,
            self.request_stop,
        )
        self.log_event(logs.make_event("info", "worker.started", master=master, scratch=root, memory_limit=max_bytes))
        try:
            self._fork_servers.get_server()
            async with self._task_group:
                loops = [self._run_tick_loop(), self._run_cleanup_loop(), self._shuffle_server.serve_requests()]
                if max_bytes:
                    loops.append(memory_monitor.monitor_memory(max_bytes, self._scratch, self._pools.values()))
                background_tasks = [self._task_group.create_task(loop) for loop in loops]
                await asyncio.wait([self._stopped])
                self.state_machine.deregister_worker()
                for task in background_tasks:
                    task.cancel()
        finally:
            self._stopped.cancel()
            self._fork_servers.close()
            self._scratch.close()
        if error := self._stopped.result():
            raise error

    def request_stop(self, error: Exception | None = None) -> None:
        """Make `run_worker` return, or raise `error`. Only the first call has an effect."""
        if not self._stopped.done():
            self._stopped.set_result(error)

    def start_draining(self) -> None:
        """Accept no more tasks, and stop when no work would be lost. A second call stops the worker immediately."""
        if self.state_machine.is_draining:
            self.request_stop()
            return
        # This event is not forwarded, because the master logs the same one.
        self._on_event(logs.make_event("info", "worker.draining", worker=self.state_machine.worker_id))
        self._drain_deadline = time.monotonic() + self._settings.drain_timeout_seconds
        self.state_machine.start_draining()

    # The methods of `WorkerIO`.

    def send_to_master(self, envelope: messages.ToMaster) -> None:
        """Send the buffered log events, and then `envelope`."""
        self._flush_events()
        self._master.send_message(envelope)

    def log_event(self, event: logs.LogEvent) -> None:
        """Log `event`, and buffer it for the master."""
        self._on_event(event)
        if len(self._unsent_events) < _MAX_UNSENT_EVENTS:
            self._unsent_events.append(event)

    def handle_registration(self, registration: messages.RegistrationAccepted) -> None:
        """Connect to the master's port for region updates."""
        self._master.connect_updates(registration.updates_port)

    def handle_rejection(self, reason: str) -> None:
        """Stop with a `UsageError` that includes `reason`."""
        self.request_stop(UsageError(f"the master rejected this worker: {reason}"))

    def open_job(self, spec: jobs.JobSpec, code: bytes) -> None:
        """Create the job's process pool."""
        pool = process_pool.JobProcessPool(spec, code, self._identity, self._fork_servers, self._lease_holder)
        self._pools[spec.id] = pool

    def close_job(self, job_id: str) -> None:
        """Close the job's process pool in the background."""
        running = [task for attempt_id, task in self._running_attempts.items() if attempt_id.task_id.job_id == job_id]
        self._task_group.create_task(self._pools.pop(job_id).close(running))

    def start_attempt(self, assignment: tasks.Assignment, region_locations: list[tasks.RegionLocation]) -> None:
        """Run an attempt in the background."""
        attempt_id, running = assignment.attempt_id, self._running_attempts
        coroutine = self._run_attempt(self._pools[attempt_id.task_id.job_id], assignment, region_locations)
        task = running[attempt_id] = self._task_group.create_task(coroutine)
        task.add_done_callback(lambda _: running.pop(attempt_id) if running.get(attempt_id) is task else None)

    def kill_attempt(self, attempt_id: ids.AttemptId) -> None:
        """Cancel an attempt, which kills its process."""
        if attempt_id in self._running_attempts:
            self._running_attempts[attempt_id].cancel()

    def open_fetch_group(self, group_id: int) -> None:
        """Subscribe to the region updates of the fetch group."""
        self._fetch_groups[group_id] = shuffle_client.FetchedDataFile(self.get_fetched_data_path(group_id)), set()
        self._master.set_subscription(group_id, is_subscribed=True)

    def close_fetch_group(self, group_id: int) -> None:
        """Unsubscribe the fetch group, cancel its fetches and delete its fetched data."""
        self._master.set_subscription(group_id, is_subscribed=False)
        _, fetch_tasks = self._fetch_groups.pop(group_id)
        for task in fetch_tasks:
            task.cancel()
        self._delete_path(self.get_fetched_data_path(group_id))

    def start_fetch(self, spec: messages.OpenFetchGroup, fetch: PendingFetch) -> None:
        """Run `fetch` in the background."""
        data_file, fetch_tasks = self._fetch_groups[spec.fetch_group_id]
        task = self._task_group.create_task(self._run_fetch(spec, fetch, data_file))
        fetch_tasks.add(task)
        task.add_done_callback(fetch_tasks.discard)

    def list_map_outputs(self, stage: stages.StageInfo) -> None:
        """List the map outputs of `stage` in the background."""
        # The stage may be closed before the task starts, so opening it in the task could recreate its directory.
        with contextlib.suppress(OSError):
            self._scratch.open_stage(stage.fingerprint)
        self._task_group.create_task(self._report_map_outputs(stage))

    def close_stage(self, fingerprint: str, *, keep_map_output: bool) -> None:
        """Delete the map output of the stage or, if `keep_map_output` is set, retain it for a resumed job."""
        if keep_map_output:
            self._scratch.retain_stage(fingerprint)
            self._next_cleanup_time = 0.0
        else:
            self._scratch.release_stage(fingerprint)
            self._delete_path(self._scratch.get_stage_directory(fingerprint))

    def discard_retained_stages(self, is_superseded: Callable[[str], bool]) -> None:
        """Delete the map output of each stage that no worker has open and whose fingerprint matches."""
        for path in self._scratch.trash_retained_stages(is_superseded):
            self._task_group.create_task(asyncio.to_thread(remove_path, path))

    def get_map_output_path(self, fingerprint: str, map_index: int, digest: int) -> str:
        """Return the path of a local map output file."""
        return self._scratch.get_map_output_path(fingerprint, map_index, digest)

    def get_fetched_data_path(self, group_id: int) -> str:
        """Return the path of the file that stores the fetch group's responses."""
        return self._scratch.get_fetched_data_path(group_id)

    # Background tasks and socket callbacks.

    async def _run_attempt(
        self, pool: process_pool.JobProcessPool, assignment: tasks.Assignment, locations: list[tasks.RegionLocation]
    ) -> None:
        attempt_id, spec = assignment.attempt_id, assignment.task_spec
        task_log = task_logs.TaskLog(self._scratch.worker_directory, attempt_id)
        max_idle_count = _PROCESSES_PER_SLOT * self._capacity.slot_count - len(self._running_attempts)
        process_pool.evict_idle_processes(self._pools.values(), max_idle_count, pool)
        try:
            output_directory = ""
            if isinstance(spec, tasks.MapTaskSpec) and spec.stage.reducer_count:
                output_directory = self._scratch.open_stage(spec.stage.fingerprint)
            result = await pool.run_attempt(RunTask(assignment, locations, output_directory), task_log)
        except OSError as error:
            message = f"on {self._identity.host}, cannot use the scratch directory: {error}"
            result = tasks.AttemptResult(tasks.AttemptStatus.ENVIRONMENT_ERROR, message=message)
        finally:
            if self._task_logs.retain_log(task_log):
                task_fields = {"job": attempt_id.task_id.job_id, "task": str(attempt_id.task_id)}
                output_fields = {"attempt": attempt_id.number, "bytes": task_log.size_bytes}
                self.state_machine.log_event("info", "task.printed", **task_fields, **output_fields)
        self.state_machine.handle_attempt_result(attempt_id, result)

    async def _run_fetch(
        self, spec: messages.OpenFetchGroup, fetch: PendingFetch, data_file: shuffle_client.FetchedDataFile
    ) -> None:
        state_machine, group_id = self.state_machine, spec.fetch_group_id
        assert state_machine.registration
        timeout_seconds = state_machine.registration.worker_timeout_seconds
        try:
            if fetch.address == self._identity.address:  # Local disk I/O, like the write to `data_file`.
                request = fetch.build_request(0, spec)
                response = await asyncio.to_thread(shuffle_server.build_fetch_response, self._scratch, request)
            else:
                response = await self._peers.fetch_segments(spec, fetch, timeout_seconds)
            base_offset = await data_file.append_response(fetch, response)
        except (shuffle_client.FetchError, UsageError) as error:
            state_machine.handle_fetch_failure(group_id, fetch, messages.FetchErrorType.TIMEOUT, str(error))
        except (OSError, zmq.ZMQError) as error:
            reason = f"on {self._identity.host}, cannot store fetched data in {self._scratch.root}: {error.strerror}"
            state_machine.handle_fetch_failure(group_id, fetch, messages.FetchErrorType.LOCAL_DISK, reason)
        else:
            sizes, size_bytes = response.segment_sizes, len(response.data)
            state_machine.handle_fetch_response(group_id, fetch, sizes, size_bytes, base_offset, response.error)

    async def _report_map_outputs(self, stage: stages.StageInfo) -> None:
        outputs = await asyncio.to_thread(self._scratch.list_map_outputs, stage)
        self.state_machine.handle_map_output_list(stage.fingerprint, outputs)

    async def _run_tick_loop(self) -> None:
        state_machine = self.state_machine
        while True:
            state_machine.handle_tick(time.monotonic())
            self._flush_events()
            self._master.reconnect_if_needed(state_machine.tick_interval_seconds)
            is_drained = state_machine.is_draining and not state_machine.has_unfinished_work
            if is_drained or time.monotonic() >= self._drain_deadline:
                self.request_stop()
            await asyncio.sleep(state_machine.tick_interval_seconds)

    async def _run_cleanup_loop(self) -> None:
        retention_limits = self._settings.map_retention_seconds, self._settings.map_retention_bytes
        while True:
            if time.monotonic() >= self._next_cleanup_time or self._scratch.is_low_on_space():
                self._next_cleanup_time = time.monotonic() + CLEANUP_INTERVAL_SECONDS
                await asyncio.to_thread(self._scratch.remove_expired_directories, *retention_limits)
            await asyncio.sleep(_CLEANUP_POLL_SECONDS)

    def _log_waiting(self, reason: str) -> None:
        self.state_machine.log_event("warning", "worker.waiting", reason=reason)

    def _delete_path(self, path: str) -> None:
        if trash_path := self._scratch.move_to_trash(path):
            self._task_group.create_task(asyncio.to_thread(remove_path, trash_path))

    def _flush_events(self) -> None:
        if self._unsent_events and self._master.is_connected and self.state_machine.master_id:
            events, self._unsent_events = self._unsent_events, []
            self.state_machine.send_message(messages.LogEventBatch(events))

    def _handle_frames(self, frames: sockets.Frames) -> None:
        if self._stopped.done():
            return
        try:
            envelope = _decode_envelope(frames[-1].buffer)
        except limits.DECODE_ERRORS as error:
            self.state_machine.log_event("warning", "message.refused", reason=str(error))
            return
        state_machine = self.state_machine
        match envelope.body:
            case messages.TaskLogRequest(request_id, attempt_name) if state_machine.is_current_recipient(envelope):
                state_machine.send_message(messages.TaskLogResponse(request_id, self._task_logs.read_log(attempt_name)))
            case messages.TaskProgressRequest(request_id, job_id) if state_machine.is_current_recipient(envelope):
                processes = self._pools[job_id].busy_processes if job_id in self._pools else ()
                fractions = [
                    (process.task_id, process.progress.input_fraction) for process in processes if process.task_id
                ]
                state_machine.send_message(messages.TaskProgressResponse(request_id, fractions))
            case _:
                state_machine.handle_message(envelope)

    def _handle_connection(self, is_connected: bool) -> None:
        if not self._stopped.done():
            self.state_machine.handle_connection_change(is_connected=is_connected)
