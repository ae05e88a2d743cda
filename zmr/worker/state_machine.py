"""The worker's side of the protocol: registration, heartbeats, attempts and fetch groups.

This module does no I/O. It starts operations through a `WorkerIO`, which reports results to the `handle_*` methods.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from zmr import logs
from zmr.model import tasks
from zmr.model.ids import AttemptId
from zmr.protocol import worker_messages as messages
from zmr.worker.fetch_scheduler import FetchPolicy, FetchScheduler, PendingFetch
from zmr.worker.io_interface import WorkerIO

REGISTRATION_RETRY_SECONDS = 1.0
MAX_TICK_SECONDS = 0.25


@dataclass(slots=True)
class _Attempt:
    assignment: tasks.Assignment
    is_started: bool = False
    result: tasks.AttemptResult | None = None
    shuffle_input: tuple[FetchScheduler, NDArray[np.uint16]] | None = None
    """For a running reduce: its fetch group, and the attempt that produced each map output that it reads."""
    is_overdue: bool = False
    """Whether it has waited for the master since before the previous heartbeat."""


@dataclass(slots=True)
class _Job:
    is_open: bool = False
    code: bytearray = field(default_factory=bytearray)
    """The chunks received so far, until the job is open."""
    seen_attempt_ids: set[AttemptId] = field(default_factory=set)


class WorkerStateMachine:
    """Makes all of a worker's decisions, from messages, clock ticks and I/O results."""

    def __init__(
        self,
        io: WorkerIO,
        registration_request: messages.RegisterWorker,
        generate_worker_id: Callable[[], str],
        fetch_policy: FetchPolicy = FetchPolicy(),  # noqa: B008
    ) -> None:
        self._io, self._registration_request = io, registration_request
        self._generate_worker_id, self._fetch_policy = generate_worker_id, fetch_policy
        self.worker_id = generate_worker_id()
        self.master_id = ""
        """The incarnation of the master that this worker is registered with, or empty."""
        self.registration: messages.RegistrationAccepted | None = None
        self.is_draining = False
        self._jobs: dict[str, _Job] = {}
        self._attempts: dict[AttemptId, _Attempt] = {}
        self._fetch_groups: dict[int, FetchScheduler] = {}
        self._open_stages: dict[str, str] = {}
        """The id of the master that ran each stage that may have map output here, by fingerprint."""
        self._now = self._seconds_since_message = 0.0
        self._next_heartbeat_time = -math.inf
        self._disconnected_seconds: float | None = None

    @property
    def tick_interval_seconds(self) -> float:
        """The interval at which to call `handle_tick`."""
        return min(MAX_TICK_SECONDS, self.registration.heartbeat_seconds / 4 if self.registration else math.inf)

    @property
    def has_unfinished_work(self) -> bool:
        """Whether stopping now would lose work."""
        return bool(self.master_id and (self._attempts or self._open_stages))

    def handle_tick(self, now: float) -> None:
        """Advance the clock to `now`: detect a lost master, and start the heartbeat and the retries that are due."""
        elapsed_seconds = min(now - self._now, 2 * self.tick_interval_seconds)
        self._now = now
        if self.master_id and self.registration:
            self._seconds_since_message += elapsed_seconds
            if self._disconnected_seconds is not None:
                self._disconnected_seconds += elapsed_seconds
            is_disconnected = (self._disconnected_seconds or 0) >= self.registration.heartbeat_seconds / 2
            timeout_seconds = messages.MASTER_TIMEOUT_FACTOR * self.registration.worker_timeout_seconds
            if is_disconnected or self._seconds_since_message >= timeout_seconds:
                self._reset_registration("the master does not answer")
        if now >= self._next_heartbeat_time:
            self._send_heartbeat()
        for group in self._fetch_groups.values():
            self._start_due_fetches(group)

    def handle_connection_change(self, *, is_connected: bool) -> None:
        """Record whether the control connection to the master is established."""
        self._disconnected_seconds = None if is_connected else self._disconnected_seconds or 0.0
        if is_connected:
            self._send_heartbeat()

    def start_draining(self) -> None:
        """Ask the master to assign no more tasks to this worker."""
        self.is_draining = True
        self._send_heartbeat()

    def deregister_worker(self) -> None:
        """Notify the master and stop all work. Map output stays on disk, for a resumed job."""
        if self.master_id:
            self.send_message(messages.DeregisterWorker())
        self._discard_work()
        for fingerprint in list(self._open_stages):
            self._close_stage(fingerprint, keep_map_output=True)

    def send_message(self, message: messages.WorkerMessage | None) -> None:
        """Send `message` to the master, unless it is None."""
        if message:
            self._io.send_to_master(messages.ToMaster(self.master_id, self.worker_id, message))

    def log_event(self, level: str, name: str, **fields: logs.FieldValue) -> None:
        """Log an event with this worker's id."""
        self._io.log_event(logs.make_event(level, name, worker=self.worker_id, **fields))

    def is_current_recipient(self, envelope: messages.ToWorker) -> bool:
        """Return whether `envelope` has the current worker id and master id."""
        return envelope.worker_id == self.worker_id and envelope.master_id == self.master_id

    def handle_message(self, envelope: messages.ToWorker) -> None:
        """Process a message from the master, unless it is for another incarnation."""
        message = envelope.body
        if envelope.worker_id == self.worker_id and isinstance(message, messages.Reregister):
            self._reset_registration("the master does not know this worker")
            self._send_heartbeat()
        elif envelope.worker_id == self.worker_id and not self.master_id:
            if isinstance(message, messages.RegistrationAccepted):
                self._complete_registration(envelope.master_id, message)
            elif isinstance(message, messages.RegistrationRejected):
                self._io.handle_rejection(message.reason)
        elif self.is_current_recipient(envelope):
            # Region updates use a separate socket, which may work while the control socket does not.
            if not isinstance(message, messages.RegionUpdate):
                self._seconds_since_message = 0.0
            self._dispatch_message(message)

    def handle_attempt_result(self, attempt_id: AttemptId, result: tasks.AttemptResult) -> None:
        """Report `result` to the master, and discard the fetched map output that it names as corrupt."""
        attempt = self._attempts.get(attempt_id)
        if attempt is None or attempt.result:
            return
        attempt.result, attempt.is_overdue = result, False
        self.send_message(messages.AttemptFinished(attempt_id, result))
        if result.status is tasks.AttemptStatus.INVALID_SHUFFLE_INPUT:
            if attempt.shuffle_input and (map_index := result.corrupt_map_index) is not None:
                group, map_attempts = attempt.shuffle_input
                if group.spec.fetch_group_id in self._fetch_groups:
                    self.send_message(group.mark_corrupt(map_index, int(map_attempts[map_index]), result.message))
            for group in self._fetch_groups.values():
                self._advance_fetch_group(group)
        attempt.shuffle_input = None

    def handle_fetch_response(
        self, group_id: int, fetch: PendingFetch, sizes: list[int], size_bytes: int, base_offset: int, error: str = ""
    ) -> None:
        """Record a response of `size_bytes`, with segments of `sizes`, that is stored at `base_offset`."""
        group = self._fetch_groups[group_id]
        previous_digest = group.digest
        self.send_message(group.record_response(fetch, sizes, size_bytes, base_offset, error))
        self._advance_fetch_group(group, previous_digest)

    def handle_fetch_failure(
        self, group_id: int, fetch: PendingFetch, error_type: messages.FetchErrorType, reason: str
    ) -> None:
        """Report the failure of `fetch` to the master, and schedule a retry."""
        group = self._fetch_groups[group_id]
        self.log_event("warning", "fetch.failed", job=group.spec.job_id, address=fetch.address, reason=reason)
        self.send_message(group.record_failure(fetch, error_type, reason, self._now))

    def handle_map_output_list(self, fingerprint: str, outputs: dict[int, tasks.MapResult]) -> None:
        """Report the `outputs` of an earlier run to the master, if their stage is still open."""
        if fingerprint in self._open_stages:
            self.send_message(messages.MapOutputList(fingerprint, outputs))

    def _dispatch_message(self, message: messages.MasterMessage) -> None:
        match message:
            case messages.RegionUpdate() if group := self._fetch_groups.get(message.fetch_group_id):
                previous_digest = group.digest
                if group.apply_update(message):
                    self.send_message(messages.GetRegionUpdates(message.fetch_group_id, group.seen_sequence))
                # The master sends an empty update to a group that it considers not ready, so resend a lost status.
                self._advance_fetch_group(group, None if message.since == message.until else previous_digest)
            case messages.AssignTask(assignment, released_attempt_id):
                if released_attempt_id:
                    self._release_attempt(released_attempt_id)
                self._add_assignment(assignment)
            case messages.ReleaseAttempt(attempt_id):
                self._release_attempt(attempt_id)
            case messages.JobCodeChunk(spec) if job := self._jobs.get(spec.id):
                self._add_code_chunk(job, message)
            case messages.OpenFetchGroup(group_id) if group_id not in self._fetch_groups:
                group = FetchScheduler(message, self.worker_id, self._registration_request.rack, self._fetch_policy)
                self._fetch_groups[group_id] = group
                self._io.open_fetch_group(group_id)
                self._advance_fetch_group(group)
            case messages.CloseFetchGroup(group_id) if self._fetch_groups.pop(group_id, None):
                self._io.close_fetch_group(group_id)
            case messages.ListMapOutputs(stage):
                self._open_stages[stage.fingerprint] = self.master_id
                self._io.list_map_outputs(stage)
            case messages.CloseStage(fingerprint, keep_map_output):
                self._close_stage(fingerprint, keep_map_output=keep_map_output)
            case messages.DiscardSuperseded():
                self._io.discard_retained_stages(message.is_superseded)
            case messages.CloseJob(job_id) if job_id in self._jobs:
                self._close_job(job_id)

    def _complete_registration(self, master_id: str, registration: messages.RegistrationAccepted) -> None:
        self.master_id, self.registration, self._seconds_since_message = master_id, registration, 0.0
        self._next_heartbeat_time = self._now + registration.heartbeat_seconds
        for fingerprint, stage_master_id in list(self._open_stages.items()):
            if stage_master_id != master_id:
                self._close_stage(fingerprint, keep_map_output=True)
        for fingerprint in registration.closed_stages:
            self._close_stage(fingerprint, keep_map_output=False)
        self._io.handle_registration(registration)
        request = self._registration_request
        self.log_event("info", "worker.connected", address=request.address, slots=request.slot_count)

    def _reset_registration(self, reason: str) -> None:
        """Discard all work, and register again with a new id, because the master treats this worker as lost."""
        if self.master_id:
            self.log_event("warning", "worker.disconnected", reason=reason)
        self._discard_work()
        self.worker_id, self.master_id, self._next_heartbeat_time = self._generate_worker_id(), "", -math.inf

    def _send_heartbeat(self) -> None:
        """Send a heartbeat and resend each unacknowledged message. If not registered, request registration instead."""
        if not (self.master_id and self.registration):
            self._next_heartbeat_time = self._now + REGISTRATION_RETRY_SECONDS
            self.send_message(None if self.is_draining else self._registration_request)
            return
        self._next_heartbeat_time = self._now + self.registration.heartbeat_seconds
        statuses = [_build_status(group) for group in self._fetch_groups.values()]
        job_ids, fingerprints = list(self._jobs), list(self._open_stages)
        self.send_message(messages.Heartbeat(list(self._attempts), statuses, job_ids, fingerprints, self.is_draining))
        blocked_ids = [key for key, attempt in self._attempts.items() if attempt.is_overdue and not attempt.is_started]
        for job_id in dict.fromkeys(attempt_id.task_id.job_id for attempt_id in blocked_ids):
            self.send_message(messages.GetJobCode(job_id, len(self._jobs[job_id].code)))
        for attempt_id, attempt in self._attempts.items():
            if attempt.is_overdue and attempt.result:
                self.send_message(messages.AttemptFinished(attempt_id, attempt.result))
            attempt.is_overdue = True
        for group in self._fetch_groups.values():
            for failure in group.state.iter_unresolved_failures():
                self.send_message(failure)

    def _add_assignment(self, assignment: tasks.Assignment) -> None:
        attempt_id, job_id = assignment.attempt_id, assignment.attempt_id.task_id.job_id
        if job_id not in self._jobs:
            self._jobs[job_id] = _Job()
            self.send_message(messages.GetJobCode(job_id))
        job = self._jobs[job_id]
        if attempt_id not in job.seen_attempt_ids:
            job.seen_attempt_ids.add(attempt_id)
            self._attempts[attempt_id] = _Attempt(assignment)
            if job.is_open:
                self._start_attempt(attempt_id)

    def _add_code_chunk(self, job: _Job, chunk: messages.JobCodeChunk) -> None:
        if job.is_open or chunk.offset != len(job.code):
            return
        job.code += chunk.data
        if not chunk.is_last:
            self.send_message(messages.GetJobCode(chunk.spec.id, len(job.code)))
            return
        self._io.open_job(chunk.spec, bytes(job.code))
        job.is_open, job.code = True, bytearray()
        for attempt_id in self._list_attempt_ids(chunk.spec.id):
            self._start_attempt(attempt_id)

    def _list_attempt_ids(self, job_id: str) -> list[AttemptId]:
        return [attempt_id for attempt_id in self._attempts if attempt_id.task_id.job_id == job_id]

    def _start_attempt(self, attempt_id: AttemptId) -> None:
        attempt = self._attempts[attempt_id]
        attempt.is_started = True
        spec, partition, region_locations = attempt.assignment.task_spec, attempt_id.task_id.index, []
        if isinstance(spec, tasks.MapTaskSpec) and spec.stage.reducer_count:
            self._open_stages[spec.stage.fingerprint] = self.master_id
        elif isinstance(spec, tasks.ReduceTaskSpec):
            for group in self._fetch_groups.values():
                is_ready = group.spec.stage == spec.stage and group.digest == spec.digest
                if is_ready and partition in group.spec.partitions:
                    attempt.shuffle_input = group, group.state.fetched_attempts.copy()
                    region_locations = self._list_region_locations(group, partition)
            if not attempt.shuffle_input:
                status, message = tasks.AttemptStatus.INVALID_SHUFFLE_INPUT, "the shuffle input is incomplete"
                self.handle_attempt_result(attempt_id, tasks.AttemptResult(status, message=message))
                return
        self._io.start_attempt(attempt.assignment, region_locations)

    def _list_region_locations(self, group: FetchScheduler, partition: int) -> list[tasks.RegionLocation]:
        spec, locations = group.spec, []
        fetched_entry = self._io.get_fetched_data_path(spec.fetch_group_id), spec.partitions.index(partition)
        for input_index, segment_locations, local_output in group.state.iter_region_locations(partition):
            path, entry_index = fetched_entry
            if local_output:
                path, entry_index = self._io.get_map_output_path(spec.stage.fingerprint, *local_output), partition
            locations.append(tasks.RegionLocation(input_index, path, segment_locations, entry_index))
        return locations

    def _release_attempt(self, attempt_id: AttemptId) -> None:
        if job := self._jobs.get(attempt_id.task_id.job_id):
            job.seen_attempt_ids.add(attempt_id)
        attempt = self._attempts.pop(attempt_id, None)
        if attempt and attempt.is_started and not attempt.result:
            self._io.kill_attempt(attempt_id)

    def _close_job(self, job_id: str) -> None:
        for attempt_id in self._list_attempt_ids(job_id):
            self._release_attempt(attempt_id)
        if self._jobs.pop(job_id).is_open:
            self._io.close_job(job_id)

    def _close_stage(self, fingerprint: str, *, keep_map_output: bool) -> None:
        specs = [attempt.assignment.task_spec for attempt in self._attempts.values() if not attempt.result]
        # A map whose release is delayed may still write a file. The master resends `CloseStage` after each heartbeat.
        if not any(isinstance(spec, tasks.MapTaskSpec) and spec.stage.fingerprint == fingerprint for spec in specs):
            self._open_stages.pop(fingerprint, None)
            self._io.close_stage(fingerprint, keep_map_output=keep_map_output)

    def _advance_fetch_group(self, group: FetchScheduler, previous_digest: int | None = None) -> None:
        self._start_due_fetches(group)
        if group.digest != previous_digest:
            self.send_message(_build_status(group))

    def _start_due_fetches(self, group: FetchScheduler) -> None:
        for fetch in group.iter_due_fetches(self._now):
            self._io.start_fetch(group.spec, fetch)

    def _discard_work(self) -> None:
        for job_id in list(self._jobs):
            self._close_job(job_id)
        for group_id in self._fetch_groups:
            self._io.close_fetch_group(group_id)
        self._fetch_groups.clear()


def _build_status(group: FetchScheduler) -> messages.FetchGroupStatus:
    metrics = copy.copy(group.metrics)
    return messages.FetchGroupStatus(group.spec.fetch_group_id, group.seen_sequence, group.digest, metrics)
