"""One simulation of the reference job, with the real master and synthetic workers that only exchange messages."""

import resource
import sys
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import msgspec
import numpy as np

from simulator.clock import ENVIRONMENT, Clock, Process
from simulator.scale import job
from simulator.scale.fetchers import SimulatedFetcher, VectorizedFetcher
from zmr.config import MasterSettings
from zmr.master.locality_queue import LocalityLevel
from zmr.master.outbox import InternalError, PublishUpdate, SendMessage
from zmr.master.stage_run import StageRun
from zmr.master.state_machine import Master, MasterEvent, Subscribed, Tick
from zmr.master.task_state import TaskStatus
from zmr.model import tasks
from zmr.model.ids import AttemptId, TaskType
from zmr.model.jobs import JobSpec
from zmr.protocol import worker_messages as messages
from zmr.protocol.client_messages import SubmitJob
from zmr.worker.fetch_scheduler import MAX_FETCHES_IN_FLIGHT, FetchPolicy

DOWNTIME_SECONDS = 30.0
_JOB_ID = "reference"
_TIMEOUT_SECONDS = 3600.0


@dataclass(frozen=True)
class SimulationConfig:
    """The parameters of one simulation."""

    scale: job.Scale
    fetcher_count: int = 0
    """The number of hosts with real fetch schedulers. Other fetch groups finish after those and a transfer time."""
    fetch_policy: FetchPolicy = field(default_factory=FetchPolicy)
    vectorized: bool = False
    """Whether to use `VectorizedFetcher`, which is faster and yields the same metrics."""
    use_locality: bool = True
    """Whether the plan includes the replica locations."""
    kill_count: int = 0
    """The number of workers to kill. They restart after `DOWNTIME_SECONDS`."""
    kill_fraction: float = 0.5
    """The fraction of the maps that are complete when the workers are killed."""


@dataclass
class SimulationMetrics:
    """The results of one simulation. Timestamps are seconds since the job's submission."""

    region_table_bytes: int = 0
    peak_rss_bytes: int = 0
    read_counts: Counter[LocalityLevel] = field(default_factory=Counter)
    fetch_count: int = 0
    shuffle_bytes: int = 0
    prefetched_bytes: int = 0
    """The shuffle bytes that were transferred before the last map finished."""
    maps_finished_at: float = 0.0
    shuffle_finished_at: float = 0.0
    job_finished_at: float = 0.0
    lost_map_count: int = 0
    lost_slot_seconds: float = 0.0
    """The total running time of the attempts that were interrupted when their workers were killed."""
    recovery_seconds: float = 0.0
    """The time from the detection of the failures until all lost maps are complete again."""
    recovery_worker_count: int = 0


@dataclass(slots=True, eq=False)
class _FetchGroup:
    spec: messages.OpenFetchGroup
    opened_at: float
    fetcher: SimulatedFetcher | None
    reported_digest: int | None = None

    def build_status(self) -> messages.FetchGroupStatus:
        """Return the status message. A group without a fetcher reports that it needs no region updates."""
        sequence = self.fetcher.seen_sequence if self.fetcher else sys.maxsize
        return messages.FetchGroupStatus(
            self.spec.fetch_group_id, sequence, self.reported_digest, messages.FetchMetrics()
        )


class _SyntheticWorker(Process):
    def __init__(self, host_index: int, incarnation: int, rack: str) -> None:
        self.host_index = host_index
        self.id = f"{job.format_host_name(host_index)}-{incarnation}"
        self.rack = rack
        self.attempt_start_times: dict[AttemptId, float] = {}
        self.fetch_groups: dict[int, _FetchGroup] = {}
        self.link_busy_until = 0.0


class _Simulation:
    def __init__(self, config: SimulationConfig) -> None:
        self._config = config
        self._scale = scale = config.scale
        self._clock = Clock()
        self._rng = Random(0)
        self._settings = MasterSettings()
        self._master = Master("master", self._settings)
        self._replicas = scale.assign_replicas()
        self._region_sizes = bytes([scale.region_size_code]) * scale.reducer_count
        self._region_bytes = scale.region_bytes
        fetcher_count = config.fetcher_count
        self._fetcher_hosts = {index * scale.worker_count // fetcher_count for index in range(fetcher_count)}
        self._workers: dict[str, _SyntheticWorker] = {}
        self._off_rack_attempts: set[AttemptId] = set()
        self._metrics = SimulationMetrics()

    def run_job(self) -> SimulationMetrics:
        """Start the workers, submit the job, and advance the clock until it finishes."""
        clock, metrics = self._clock, self._metrics
        for host_index in range(self._scale.worker_count):
            self._start_worker(host_index, incarnation=0)
        self._dispatch_event(SubmitJob(JobSpec(id=_JOB_ID, name=_JOB_ID, inputs=(), output=_JOB_ID), b""))
        self._send_tick()
        job_run = self._master.jobs[_JOB_ID]
        clock.run_until(lambda: job_run.stage_runs, _TIMEOUT_SECONDS)
        metrics.region_table_bytes = job_run.stage_runs[0].region_table._sizes.nbytes
        if self._config.kill_count:
            self._kill_workers(job_run.stage_runs[0])
        clock.run_until(lambda: job_run.is_finished, _TIMEOUT_SECONDS)
        assert job_run.get_report().state == "done", job_run.get_report().failure
        metrics.job_finished_at = clock.now
        rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
        metrics.peak_rss_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit_bytes
        return metrics

    def _kill_workers(self, stage_run: StageRun) -> None:
        """Kill the configured number of workers, and advance the clock until their maps are complete again."""
        clock, metrics, registry, table = self._clock, self._metrics, self._master.registry, stage_run.region_table
        min_completed_maps = self._config.kill_fraction * self._scale.map_count
        clock.run_until(lambda: table.latest_sequence >= min_completed_maps, _TIMEOUT_SECONDS)
        lost_tasks = []
        for worker in self._rng.sample(list(self._workers.values()), self._config.kill_count):
            worker.is_alive = False
            map_indexes = table.list_maps_on_worker(registry.workers[worker.id])
            lost_tasks += [stage_run.maps.tasks[index] for index in map_indexes]
            metrics.lost_slot_seconds += sum(clock.now - start for start in worker.attempt_start_times.values())
            self._off_rack_attempts.difference_update(worker.attempt_start_times)
            clock.call_later(DOWNTIME_SECONDS, ENVIRONMENT, self._start_worker, worker.host_index, 1)
        clock.run_until(lambda: len(registry.dead_workers) == self._config.kill_count, _TIMEOUT_SECONDS)
        detected_at = clock.now
        for task in lost_tasks:
            clock.run_until(lambda: task.state is TaskStatus.COMPLETED, _TIMEOUT_SECONDS)
        metrics.lost_map_count = len(lost_tasks)
        metrics.recovery_seconds = clock.now - detected_at
        metrics.recovery_worker_count = len({table.get_source_worker(task.id.index) for task in lost_tasks})

    def _start_worker(self, host_index: int, incarnation: int) -> None:
        registration = self._scale.make_registration(host_index)
        worker = _SyntheticWorker(host_index, incarnation, registration.rack)
        self._workers[worker.id] = worker
        self._send_to_master(worker, registration)
        self._clock.call_later(
            self._rng.uniform(0, self._settings.heartbeat_seconds), worker, self._send_heartbeat, worker
        )

    def _send_tick(self) -> None:
        self._dispatch_event(Tick())
        self._clock.call_later(self._master.tick_interval_seconds, ENVIRONMENT, self._send_tick)

    def _send_heartbeat(self, worker: _SyntheticWorker) -> None:
        statuses = [group.build_status() for group in worker.fetch_groups.values()]
        self._send_to_master(worker, messages.Heartbeat(list(worker.attempt_start_times), statuses, [], []))
        self._clock.call_later(self._settings.heartbeat_seconds, worker, self._send_heartbeat, worker)

    def _send_to_master(self, worker: _SyntheticWorker, message: messages.WorkerMessage) -> None:
        self._dispatch_event(messages.ToMaster("master", worker.id, message))

    def _dispatch_event(self, event: MasterEvent) -> None:
        commands = self._master.handle_event(event, self._clock.now)
        stage_run = self._master.jobs[_JOB_ID].stage_runs.get(0) if _JOB_ID in self._master.jobs else None
        if stage_run and stage_run.maps.is_complete and not self._metrics.maps_finished_at:
            self._finish_map_phase()
        for command in commands:
            if isinstance(command, InternalError):
                raise command.error
            if isinstance(command, SendMessage | PublishUpdate):
                worker = self._workers[command.message.worker_id]
                if worker.is_alive:
                    self._handle_message(worker, command.message.body)

    def _handle_message(self, worker: _SyntheticWorker, message: messages.MasterMessage) -> None:
        match message:
            case messages.RegionUpdate():
                self._apply_region_update(worker, message)
            case messages.AssignTask(assignment, released_attempt_id):
                if released_attempt_id:
                    self._handle_message(worker, messages.ReleaseAttempt(released_attempt_id))
                worker.attempt_start_times[assignment.attempt_id] = self._clock.now
                duration_seconds = self._sample_duration(worker, assignment.attempt_id)
                self._clock.call_later(duration_seconds, worker, self._finish_attempt, worker, assignment)
            case messages.ReleaseAttempt(attempt_id):
                worker.attempt_start_times.pop(attempt_id, None)
                self._off_rack_attempts.discard(attempt_id)
            case messages.OpenFetchGroup():
                self._open_fetch_group(worker, message)
            case messages.CloseFetchGroup(group_id):
                del worker.fetch_groups[group_id]

    def _sample_duration(self, worker: _SyntheticWorker, attempt_id: AttemptId) -> float:
        """Return the attempt's duration in seconds. For a map, also record the locality of its input."""
        jitter = 1 + self._rng.uniform(-job.DURATION_JITTER, job.DURATION_JITTER)
        task_id = attempt_id.task_id
        if task_id.task_type is not TaskType.MAP:
            return job.REDUCE_SECONDS * jitter if task_id.task_type is TaskType.REDUCE else job.ROUND_TRIP_SECONDS
        replica_hosts = self._replicas[task_id.index].tolist()
        if worker.rack in map(self._scale.get_rack, replica_hosts):
            level = LocalityLevel.HOST if worker.host_index in replica_hosts else LocalityLevel.RACK
            self._metrics.read_counts[level] += 1
            return job.MAP_SECONDS * jitter
        self._metrics.read_counts[LocalityLevel.ANY] += 1
        self._off_rack_attempts.add(attempt_id)
        bytes_per_second = job.OFF_RACK_BYTES_PER_SECOND * self._scale.worker_count / len(self._off_rack_attempts)
        return max(job.MAP_SECONDS, job.SPLIT_BYTES / bytes_per_second) * jitter

    def _finish_attempt(self, worker: _SyntheticWorker, assignment: tasks.Assignment) -> None:
        if assignment.attempt_id in worker.attempt_start_times:
            result = tasks.AttemptResult(tasks.AttemptStatus.SUCCEEDED, self._make_task_result(assignment))
            self._send_to_master(worker, messages.AttemptFinished(assignment.attempt_id, result))

    def _make_task_result(self, assignment: tasks.Assignment) -> tasks.TaskResult:
        match assignment.task_spec:
            case tasks.MapTaskSpec():
                return job.make_map_result(assignment.attempt_id.task_id.index, self._region_sizes)
            case tasks.ReduceTaskSpec(digest=digest):
                return tasks.WriteResult(digest=digest)
            case tasks.CommitTaskSpec(report=report):
                return tasks.CommitResult(msgspec.structs.replace(report, state="done"))
        return self._scale.make_plan_result(self._replicas if self._config.use_locality else self._replicas[:, :0])

    def _open_fetch_group(self, worker: _SyntheticWorker, spec: messages.OpenFetchGroup) -> None:
        group = worker.fetch_groups[spec.fetch_group_id] = _FetchGroup(spec, self._clock.now, fetcher=None)
        if worker.host_index in self._fetcher_hosts:
            fetcher_class = VectorizedFetcher if self._config.vectorized else SimulatedFetcher
            group.fetcher = fetcher_class(spec, worker.id, worker.rack, self._config.fetch_policy, self._scale)
            self._clock.call_later(
                job.ROUND_TRIP_SECONDS, worker, self._dispatch_event, Subscribed(spec.fetch_group_id)
            )
        elif self._metrics.maps_finished_at:
            self._schedule_estimated_completion(worker, group)

    def _apply_region_update(self, worker: _SyntheticWorker, update: messages.RegionUpdate) -> None:
        """Apply `update`, complete all due fetches, and add their transfer time to the worker's link."""
        clock, metrics, group = self._clock, self._metrics, worker.fetch_groups[update.fetch_group_id]
        assert group.fetcher
        if group.fetcher.apply_update(update):
            request = messages.GetRegionUpdates(update.fetch_group_id, update.until)
            clock.call_later(job.ROUND_TRIP_SECONDS, worker, self._send_to_master, worker, request)
        response_sizes, is_on_rack = group.fetcher.complete_fetches(clock.now)
        bytes_per_second = np.where(is_on_rack, job.ON_RACK_BYTES_PER_SECOND, job.OFF_RACK_BYTES_PER_SECOND)
        durations = np.maximum(response_sizes / bytes_per_second, job.ROUND_TRIP_SECONDS / MAX_FETCHES_IN_FLIGHT)
        metrics.fetch_count += len(response_sizes)
        metrics.shuffle_bytes += int(response_sizes.sum())
        worker.link_busy_until = max(clock.now, worker.link_busy_until) + float(durations.sum())
        if (digest := group.fetcher.digest) is not None:
            metrics.shuffle_finished_at = max(metrics.shuffle_finished_at, worker.link_busy_until)
            clock.call_later(
                worker.link_busy_until - clock.now, worker, self._complete_fetch_group, worker, group, digest
            )

    def _finish_map_phase(self) -> None:
        metrics, now = self._metrics, self._clock.now
        workers = [worker for worker in self._workers.values() if worker.is_alive]
        backlog_seconds = sum(max(0, worker.link_busy_until - now) for worker in workers)
        metrics.maps_finished_at = now
        metrics.prefetched_bytes = metrics.shuffle_bytes - round(backlog_seconds * job.OFF_RACK_BYTES_PER_SECOND)
        for worker in workers:
            for group in worker.fetch_groups.values():
                if not group.fetcher:
                    self._clock.call_later(0, worker, self._schedule_estimated_completion, worker, group)

    def _schedule_estimated_completion(self, worker: _SyntheticWorker, group: _FetchGroup) -> None:
        """Complete a group that has no fetcher, after the real fetchers finish and its transfer time elapses."""
        stage_run, now = self._master.jobs[_JOB_ID].stage_runs[0], self._clock.now
        size_bytes = len(group.spec.partitions) * self._scale.map_count * self._region_bytes
        transferred_at = group.opened_at + size_bytes / job.OFF_RACK_BYTES_PER_SECOND
        delay_seconds = max(now, self._metrics.shuffle_finished_at, transferred_at) - now
        self._clock.call_later(
            delay_seconds, worker, self._complete_fetch_group, worker, group, stage_run.region_table.digest
        )

    def _complete_fetch_group(self, worker: _SyntheticWorker, group: _FetchGroup, digest: int) -> None:
        group.reported_digest = digest
        self._send_to_master(worker, group.build_status())


def simulate_job(config: SimulationConfig) -> SimulationMetrics:
    """Run the reference job with `config` and return its metrics."""
    return _Simulation(config).run_job()
