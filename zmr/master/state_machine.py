"""The master's decisions, as a state machine: it takes an event and the time, and returns commands.

It uses no socket, disk, clock or randomness. The server, the sequential run and the simulator all drive this code.
Each event is passed to the job that it concerns; then `FairScheduler` fills the free slots.
An exception in the handling of one job fails only that job: see `zmr.master.isolation`.
"""

import sys
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from zmr.config import MasterSettings
from zmr.master.context import MasterContext
from zmr.master.isolation import isolate_failed_job
from zmr.master.job_run import JobRun, get_submission_bytes
from zmr.master.outbox import Command, InternalError, JobFinished
from zmr.master.report_builder import describe_failure
from zmr.master.scheduler import FairScheduler
from zmr.master.stage_run import StageRun
from zmr.master.stored_jobs import RestoreJobs
from zmr.master.task_failures import JobAbortError
from zmr.master.task_state import Worker
from zmr.protocol import worker_messages as messages
from zmr.protocol.addresses import get_host
from zmr.protocol.client_messages import CancelJob, SubmitJob, WorkerReport
from zmr.report import Failure, Report
from zmr.units import format_duration, format_size

MAX_LISTED_JOBS = 200
MAX_ATTEMPT_HISTORIES = 10
"""The number of finished jobs whose attempt history is retained."""
MIN_TICK_SECONDS, MAX_TICK_SECONDS = 0.05, 0.1
_TICK_SECONDS_PER_WORKER = 0.0001


class Tick(Struct, frozen=True):
    """The timer event, due every `Master.tick_interval_seconds`."""


class Subscribed(Struct, frozen=True):
    """A worker has subscribed to the topic of a fetch group."""

    fetch_group_id: int


MasterEvent = messages.ToMaster | SubmitJob | CancelJob | Subscribed | Tick | InternalError | RestoreJobs
_FetchGroupEvent = Subscribed | messages.FetchGroupStatus | messages.GetRegionUpdates | messages.FetchFailed


class Master:
    """The job and worker tables. `handle_event` is the only method that changes them."""

    def __init__(
        self, incarnation: str, settings: MasterSettings, updates_port: int = 0, max_workers: int = sys.maxsize
    ) -> None:
        self.context = MasterContext(incarnation, settings)
        self.registry, self._outbox = self.context.registry, self.context.outbox
        self.jobs: dict[str, JobRun] = {}
        """The unfinished jobs, oldest first."""
        self.finished_jobs: dict[str, JobRun] = {}
        self._scheduler = FairScheduler(self.jobs, self._abort_job)
        self._updates_port = updates_port
        self._max_workers = max_workers
        self._last_tick_time: float | None = None

    @property
    def tick_interval_seconds(self) -> float:
        """The interval between ticks. A tick visits every worker, so the interval grows with the cluster."""
        return min(max(MIN_TICK_SECONDS, len(self.registry.workers) * _TICK_SECONDS_PER_WORKER), MAX_TICK_SECONDS)

    def get_job(self, job_id: str) -> JobRun | None:
        """Return the running or finished job with `job_id`, or None."""
        return self.jobs.get(job_id) or self.finished_jobs.get(job_id)

    def list_job_summaries(self) -> list[Report]:
        """Return a summary report of each job, finished jobs first."""
        return [job.get_report().make_summary() for job in (*self.finished_jobs.values(), *self.jobs.values())]

    def list_workers(self) -> list[WorkerReport]:
        """Return a report of each worker, live workers first."""
        reports = []
        for worker in (*self.registry.workers.values(), *self.registry.dead_workers.values()):
            registration, (map_count, reduce_count) = worker.registration, worker.busy_slots
            state = "dead" if not worker.is_alive else "draining" if worker.is_draining else "alive"
            identity = worker.id, registration.host, registration.address, registration.rack
            heartbeat_age = round(self.context.get_seconds_since_heartbeat(worker), 1)
            reports.append(
                WorkerReport(*identity, state, registration.slot_count, map_count, reduce_count, heartbeat_age)
            )
        return reports

    def get_refusal_reason(self, request: SubmitJob) -> str:
        """Return why `request` would exceed the `max-jobs` or `code-memory` setting, or an empty string."""
        settings, suggestion = self.context.settings, "Submit the job again when one has ended, or increase the setting"
        if (job_count := len(self.jobs)) >= settings.max_jobs:
            return f"the master has {job_count:,} unfinished jobs, and --max-jobs={settings.max_jobs}. {suggestion}"
        required_bytes = get_submission_bytes(request.spec, request.code)
        used_bytes = sum(job.submission_bytes for job in self.jobs.values())
        if required_bytes + used_bytes > settings.code_memory_bytes:
            limit = format_size(settings.code_memory_bytes).replace(" ", "")
            sizes = f"take {format_size(required_bytes)} and those of unfinished jobs take {format_size(used_bytes)}"
            return f"this job's code and files {sizes}, which exceeds the master's --code-memory={limit}. {suggestion}"
        return ""

    def handle_event(self, event: MasterEvent, now: float) -> list[Command]:
        """Apply `event` at time `now`, fill free slots, and return the commands that the caller must execute."""
        self.context.now = now
        sender = None
        match event:
            case messages.ToMaster():
                self._handle_worker_message(event)
                sender = self.registry.workers.get(event.worker_id)
            case Tick():
                self._handle_tick()
            case Subscribed():
                self._handle_fetch_group_event(event, None)
            case SubmitJob():
                self._submit_job(event)
            case CancelJob() if job := self.jobs.get(event.job_id):
                self._update_job(job, job.cancel_job)
            case InternalError() if job := self.jobs.get(event.job_id):
                self._abort_job(job, event.error)
            case RestoreJobs():
                self._restore_jobs(event)
        if self.context.should_offer_all_slots:
            self.context.should_offer_all_slots = False
            self._scheduler.fill_slots(self.registry.workers.values())
        elif sender:
            self._scheduler.fill_slots([sender])
        return self._outbox.pop_commands()

    def _handle_worker_message(self, envelope: messages.ToMaster) -> None:
        """Dispatch a message. Only this method checks for stale incarnations, worker ids and attempt ids."""
        message, worker = envelope.body, self.registry.workers.get(envelope.worker_id)
        if isinstance(message, messages.RegisterWorker) and envelope.worker_id not in self.registry.dead_workers:
            self._register_worker(envelope.worker_id, message)
            return
        if worker is None or envelope.master_id != self._outbox.incarnation:
            if isinstance(message, messages.Heartbeat | messages.RegisterWorker):
                self._outbox.send_message(envelope.worker_id, messages.Reregister())
            return
        worker.last_heartbeat_uptime = self.context.uptime_seconds
        match message:
            case messages.AttemptFinished() if attempt := worker.attempts.get(message.attempt_id):
                job = self.jobs[attempt.task.id.job_id]
                self._update_job(job, job.handle_attempt_result, attempt, message.result)
            case messages.AttemptFinished():
                self._outbox.send_message(worker.id, messages.ReleaseAttempt(message.attempt_id))
            case messages.Heartbeat():
                self._handle_heartbeat(worker, message)
            case messages.FetchGroupStatus() | messages.GetRegionUpdates() | messages.FetchFailed():
                self._handle_fetch_group_event(message, worker)
            case messages.MapOutputList():
                for job in list(self.jobs.values()):
                    self._update_job(job, job.handle_map_output_list, worker, message)
            case messages.GetJobCode(job_id, offset) if job_id in self.jobs:
                self._update_job(self.jobs[job_id], self.jobs[job_id].send_code_chunk, worker, offset)
            case messages.DeregisterWorker():
                self._remove_worker(worker, "it shut down")

    def _register_worker(self, worker_id: str, registration: messages.RegisterWorker) -> None:
        host, address, settings = registration.host, registration.address, self.context.settings
        host_workers = self.registry.workers_by_host.get(host, ())
        replaced_workers = [worker for worker in host_workers if worker.registration.address == address]
        reason = registration.build.describe_mismatch("worker")
        if len(self.registry.workers) - len(replaced_workers) >= self._max_workers:
            reason = f"the master's limit of open files allows {self._max_workers:,} workers: increase it (ulimit -Hn)"
        if reason:
            self._outbox.log_event("error", "worker.refused", worker=worker_id, reason=reason)
            self._outbox.send_message(worker_id, messages.RegistrationRejected(reason))
            return
        if worker_id not in self.registry.workers:
            for worker in replaced_workers:
                self._remove_worker(worker, "a new worker has its address")
            host_names = tuple(dict.fromkeys((host, host.partition(".")[0], get_host(address))))
            worker = Worker(worker_id, registration, host_names, self.context.uptime_seconds)
            self.registry.add_worker(worker, self.context.now)
            rack, slots = registration.rack, registration.slot_count
            self._outbox.log_event("info", "worker.joined", worker=worker_id, address=address, rack=rack, slots=slots)
        intervals = settings.heartbeat_seconds, settings.worker_timeout_seconds
        response = messages.RegistrationAccepted(*intervals, self._updates_port, tuple(self.context.closed_stages))
        self._outbox.send_message(worker_id, response)
        for job in self.jobs.values():
            if message := job.open_stages.build_discard_message():
                self._outbox.send_message(worker_id, message)

    def _handle_heartbeat(self, worker: Worker, heartbeat: messages.Heartbeat) -> None:
        """Compare the state in `heartbeat` with the master's tables, and resend the messages that were lost."""
        self._outbox.send_message(worker.id, messages.HeartbeatAck())
        for attempt_id in heartbeat.attempt_ids:
            if attempt_id not in worker.attempts:
                self._outbox.send_message(worker.id, messages.ReleaseAttempt(attempt_id))
        reported_attempt_ids = set(heartbeat.attempt_ids)
        for attempt_id, attempt in list(worker.attempts.items()):
            if attempt_id not in reported_attempt_ids and attempt.status is None:
                job = self.jobs[attempt_id.task_id.job_id]
                self._update_job(job, job.send_assignment, attempt)
        statuses = {status.fetch_group_id: status for status in heartbeat.fetch_groups}
        for job, stage_run in self._iter_stage_runs():
            self._update_job(job, stage_run.reconcile_fetch_groups, worker, statuses)
        for group_id in statuses:  # `reconcile_fetch_groups` has removed those that are open.
            self._outbox.send_message(worker.id, messages.CloseFetchGroup(group_id))
        for job_id in heartbeat.job_ids:
            if job_id not in self.jobs:
                self._outbox.send_message(worker.id, messages.CloseJob(job_id))
        open_stages = {name for job in self.jobs.values() for name in job.open_stages.fingerprints.values()}
        for fingerprint in heartbeat.stage_fingerprints:
            if fingerprint not in open_stages:
                keep_map_output = fingerprint not in self.context.closed_stages
                self._outbox.send_message(worker.id, messages.CloseStage(fingerprint, keep_map_output))
        if heartbeat.is_draining and not worker.is_draining:
            worker.is_draining = True
            self._outbox.log_event("info", "worker.draining", worker=worker.id)
            for job, stage_run in self._iter_stage_runs():
                self._update_job(job, stage_run.placement.evict_worker, worker)

    def _handle_fetch_group_event(self, event: _FetchGroupEvent, sender: Worker | None) -> None:
        for job, stage_run in self._iter_stage_runs():
            group = stage_run.placement.fetch_groups.get(event.fetch_group_id)
            if not group or sender not in (None, group.worker):
                continue
            match event:
                case Subscribed():
                    self._update_job(job, stage_run.publisher.publish_update, group)
                case messages.FetchGroupStatus():
                    self._update_job(job, stage_run.placement.record_status, group, event)
                case messages.GetRegionUpdates():
                    self._update_job(job, stage_run.publisher.send_missed_updates, group, event.seen_sequence)
                case messages.FetchFailed():
                    self._update_job(job, job.handle_fetch_failure, stage_run, group.worker, event)

    def _handle_tick(self) -> None:
        context, timeout_seconds = self.context, self.context.settings.worker_timeout_seconds
        if self._last_tick_time is not None:
            context.uptime_seconds += min(context.now - self._last_tick_time, 2 * self.tick_interval_seconds)
        self._last_tick_time = context.now
        for worker in list(self.registry.workers.values()):
            if context.get_seconds_since_heartbeat(worker) >= timeout_seconds:
                self._remove_worker(worker, f"no heartbeat for {format_duration(timeout_seconds)}")
        for job in list(self.jobs.values()):
            self._update_job(job, job.handle_tick)
        context.should_offer_all_slots = True  # A locality wait may have expired.

    def _remove_worker(self, worker: Worker, reason: str) -> None:
        self.registry.remove_worker(worker)
        level = "info" if worker.is_draining else "warning"
        self._outbox.log_event(level, "worker.lost", worker=worker.id, reason=reason)
        for job in list(self.jobs.values()):
            self._update_job(job, job.handle_worker_loss, worker, reason)

    def _submit_job(self, request: SubmitJob) -> None:
        spec = request.spec
        if self.get_job(spec.id):
            return
        if reason := self.get_refusal_reason(request):
            self._outbox.log_event("warning", "job.refused", job=spec.id, name=spec.name, user=spec.user, reason=reason)
            return
        running_specs = (job.spec for job in self.jobs.values() if not job.spec.dry_run)
        conflicts = [(other.id, path) for other in running_specs for path in other.outputs if path in spec.outputs]
        job = self.jobs[spec.id] = JobRun(self.context, spec, request.code)
        self._outbox.log_event("info", "job.submitted", job=spec.id, name=spec.name, user=spec.user, output=spec.output)
        if conflicts and not spec.dry_run:
            failure = Failure("job {} is still writing to {}".format(*conflicts[0]), wrong_call=True)
            self._update_job(job, lambda: job.finish_job("failed", failure))

    def _restore_jobs(self, event: RestoreJobs) -> None:
        for job_id, report in event.final_reports.items():
            self.finished_jobs[job_id] = JobRun.from_final_report(self.context, job_id, report)
        # All unfinished jobs share each crash. The newest is its most likely cause, so the others get another run.
        limit = self.context.settings.max_restarts
        suspect = next((job for job in reversed(event.unfinished_jobs) if job.crash_count > limit), None)
        for stored_job in event.unfinished_jobs:
            spec = stored_job.spec
            if stored_job is suspect:
                message = f"the master has crashed {stored_job.crash_count} times while job {spec.id} was unfinished"
                advice = "Check the master's log and memory limit. Then submit the job again with --resume"
                failure = Failure(f"{message}, which exceeds its max-restarts={limit}", advice=advice)
                stored_job = replace(stored_job, failure=failure)
            job = self.jobs[spec.id] = JobRun(self.context, spec, stored_job.code)
            self._outbox.log_event("info", "job.restored", job=spec.id, name=spec.name, restarts=spec.run_number)
            self._update_job(job, job.restore_state, stored_job)

    def _iter_stage_runs(self) -> Iterator[tuple[JobRun, StageRun]]:
        """Yield the running stages. The caller's update of one may end the others of its job, which are skipped."""
        for job in list(self.jobs.values()):
            for stage_index, stage_run in list(job.stage_runs.items()):
                if self.jobs.get(job.spec.id) is job and stage_index in job.stage_runs:
                    yield job, stage_run

    def _update_job[*Args](self, job: JobRun, action: Callable[[*Args], None], *arguments: *Args) -> None:
        """Call `action`, which changes the state of `job`, and run pending transitions. An exception fails `job`."""
        try:
            try:
                action(*arguments)
                job.advance_state()
            except JobAbortError as error:
                job.finish_job("failed", describe_failure(job.spec, error))
        except Exception as error:
            self._abort_job(job, error)
        else:
            if job.is_finished:
                self._archive_job(job)

    def _abort_job(self, job: JobRun, error: Exception) -> None:
        other_stage_runs = [stage_run for other_job, stage_run in self._iter_stage_runs() if other_job is not job]
        replacement = self.jobs[job.spec.id] = isolate_failed_job(self.context, job, error, other_stage_runs)
        if replacement.is_finished:
            self._archive_job(replacement)

    def _archive_job(self, job: JobRun) -> None:
        self.finished_jobs[job.spec.id] = self.jobs.pop(job.spec.id)
        self._outbox.add_command(JobFinished(job.spec.id, job.get_report()))
        job_ids = list(self.finished_jobs)
        if len(job_ids) > MAX_LISTED_JOBS:
            del self.finished_jobs[job_ids[0]]
        if len(job_ids) > MAX_ATTEMPT_HISTORIES:
            self.finished_jobs[job_ids[-MAX_ATTEMPT_HISTORIES - 1]].attempts.history.clear()
