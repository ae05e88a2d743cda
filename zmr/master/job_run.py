"""One job, from its first plan to its final report. `job_state` has the transition table."""

from contextlib import suppress

import msgspec

from zmr.master.attempts import AttemptTracker
from zmr.master.context import MasterContext
from zmr.master.job_state import JOB_TRANSITIONS, JobEvent, JobStatus
from zmr.master.map_output_recovery import RECOVERY_TIMEOUT_SECONDS
from zmr.master.open_stages import OpenStages
from zmr.master.report_builder import build_report, is_resumable
from zmr.master.stage_graph import StageGraph
from zmr.master.stage_run import StageRun
from zmr.master.stored_jobs import DurableJobState, PersistJobState, StoredJob
from zmr.master.task_failures import FailureTracker, JobAbortError
from zmr.master.task_source import ControlTask, TaskSource, build_plan_task_spec
from zmr.master.task_state import Attempt, SlotType, Worker
from zmr.model import tasks
from zmr.model.ids import TaskId, TaskType
from zmr.model.jobs import JobSpec
from zmr.model.tasks import AttemptResult, AttemptStatus
from zmr.protocol.worker_messages import CREDIT_BYTES, CloseJob, FetchFailed, JobCodeChunk, MapOutputList
from zmr.report import RESUME_SUGGESTION, Failure, JobState, Report
from zmr.units import format_duration

CLEANUP_TIMEOUT_SECONDS = 10.0


def get_submission_bytes(spec: JobSpec, code: bytes) -> int:
    """Return the size of the code and the options that the master holds for a job until it ends."""
    return len(code) + len(msgspec.msgpack.encode(spec))


class JobRun:
    """The state of one job. Each `JobStatus` has one `TaskSource`: a control task or the stage graph."""

    def __init__(self, context: MasterContext, spec: JobSpec, code: bytes) -> None:
        self._context = context
        self.spec = spec
        self._code = code
        self.submission_bytes = get_submission_bytes(spec, code)
        self.failure_tracker = FailureTracker(context, spec.id, spec.skip_bad_records)
        self.attempts = AttemptTracker(context, self.failure_tracker)
        self.started_at = spec.submitted_at if spec.run_number else context.now
        self.final_report: Report | None = None
        self.open_stages = OpenStages(context)
        self.stage_graph: StageGraph | None = None
        """From the end of the first plan task until the job ends."""
        self._waiting_for_workers_since: float | None = None
        self._should_keep_work = False
        self._is_resumed = spec.run_number > 0
        self._is_awaiting_registrations = spec.run_number > 0
        """After a restart, no task starts until the workers have registered again: a plan depends on their slots."""
        self._has_interrupted_commit = False
        self._report_error: Exception | None = None
        self._task_source = TaskSource()
        self._enter_state(JobStatus.PLANNING)

    @classmethod
    def replace_aborted_job(cls, context: MasterContext, aborted_job: JobRun, failure: Failure) -> JobRun:
        """Return a run that only cleans up after `aborted_job`, whose state may be inconsistent."""
        job = cls(context, aborted_job.spec, aborted_job._code)
        job.started_at, job.attempts.history = aborted_job.started_at, aborted_job.attempts.history
        job.open_stages.fingerprints = aborted_job.open_stages.fingerprints
        job._should_keep_work = aborted_job._should_keep_work or not aborted_job.final_report
        report = aborted_job.final_report
        with suppress(Exception):  # Building the report may be what raised.
            report = report or aborted_job._build_report("failed", failure)
        # Attempt ids must not repeat, so a job never gets a second cleanup task.
        job._stop_job(report or job._build_report("failed", failure), allow_cleanup=not aborted_job.final_report)
        return job

    @classmethod
    def from_final_report(cls, context: MasterContext, job_id: str, report: Report) -> JobRun:
        """Return a job that finished under an earlier master."""
        job = cls(context, JobSpec(id=job_id, name=report.name, inputs=(), output=report.output), b"")
        job.state, job.final_report, job.started_at = JobStatus.FINISHED, report, report.started
        return job

    def restore_state(self, stored_job: StoredJob) -> None:
        """Continue from the state that an earlier master stored."""
        state = stored_job.state
        self.open_stages.fingerprints = dict(state.stage_fingerprints)
        self._has_interrupted_commit = state.is_committing
        self._should_keep_work = state.should_keep_work if state.final_report else bool(stored_job.failure)
        if state.final_report or stored_job.failure:
            report = state.final_report or self._build_report("failed", stored_job.failure)
            self._stop_job(report, allow_cleanup=not stored_job.failure)

    @property
    def is_finished(self) -> bool:
        """Whether the job has ended, including its cleanup."""
        return self.state is JobStatus.FINISHED

    @property
    def stage_runs(self) -> dict[int, StageRun]:
        """The running stages by index."""
        return self.stage_graph.stage_runs if self.stage_graph else {}

    def get_report(self) -> Report:
        """Return the current report. If building it raises, return a minimal one, and fail the job at the next tick."""
        if self.final_report and self.is_finished:
            return self.final_report
        try:
            report = self._build_report("running")
            source = self._task_source
            report.phase = source.phase if isinstance(source, StageGraph) else str(self.state.value)
            report.waiting = "" if self._waiting_for_workers_since is None else self._get_wait_reason()
        except Exception as error:
            self._report_error = error
            report = build_report(self.spec, "running", [], {}, self.started_at, self._context.now)
        return report

    def send_code_chunk(self, worker: Worker, offset: int) -> None:
        """Send `worker` the chunk of the job's code that starts at `offset`."""
        end = offset + CREDIT_BYTES
        chunk = JobCodeChunk(self.spec, offset, self._code[offset:end], is_last=end >= len(self._code))
        self._context.outbox.send_message(worker.id, chunk)

    def has_work(self, slot_type: SlotType) -> bool:
        """Return whether a task is waiting for a slot of `slot_type`."""
        return self._task_source.has_work(slot_type)

    def offer_slot(self, worker: Worker, slot_type: SlotType) -> bool:
        """Start an attempt in a free slot of `worker`. Return False if no task may run there."""
        if self._is_awaiting_registrations or not self.failure_tracker.is_schedulable(worker):
            return False
        if task := self._task_source.pop_task(worker, slot_type):
            attempt = self.attempts.start_attempt(task, worker, slot_type)
            self._task_source.record_launch(attempt)
            self.send_assignment(attempt)
        return task is not None

    def send_assignment(self, attempt: Attempt) -> None:
        """Send or resend the assignment of `attempt`."""
        self.attempts.send_assignment(attempt, self._task_source.build_task_spec(attempt.task))

    def handle_attempt_result(self, attempt: Attempt, result: AttemptResult) -> None:
        """Finish `attempt`, and complete or retry its task. Raise `JobAbortError` if the job must fail."""
        source, task = self._task_source, attempt.task
        if result.status is AttemptStatus.SUCCEEDED and not source.is_valid_result(task, result.task_result):
            message = f"rejected the {type(result.task_result).__name__} of {task.id}: it is stale or malformed"
            result = AttemptResult(AttemptStatus.INVALID_SHUFFLE_INPUT, message=message)
        self.attempts.finish_attempt(attempt, result)
        if self.state is JobStatus.CLEANING_UP and result.status is not AttemptStatus.WORKER_LOST:
            self._apply_event(JobEvent.CLEANUP_ENDED)
        elif result.status is AttemptStatus.SUCCEEDED and result.task_result:
            self._handle_success(attempt, result.task_result)
        else:
            excluded_workers = self._record_failure(attempt, result)
            source.record_failure(attempt)
            source.evict_workers(excluded_workers)
            self._context.should_offer_all_slots = True

    def handle_worker_loss(self, worker: Worker, reason: str) -> None:
        """Retry the attempts that ran on `worker`, and the map tasks whose output it held."""
        result = AttemptResult(AttemptStatus.WORKER_LOST, message=f"worker {worker.id} was lost: {reason}")
        for attempt in [attempt for attempt in worker.attempts.values() if attempt in self.attempts.running]:
            self.handle_attempt_result(attempt, result)
        self._task_source.handle_worker_loss(worker)

    def handle_map_output_list(self, worker: Worker, response: MapOutputList) -> None:
        """Reuse the map outputs of an earlier run that `worker` lists in `response`."""
        for stage_run in self.stage_runs.values():
            if stage_run.stage.fingerprint == response.stage_fingerprint:
                self._retry_obsolete_attempts(stage_run.recover_map_outputs(worker, response.outputs))

    def handle_fetch_failure(self, stage_run: StageRun, reporter: Worker, failure: FetchFailed) -> None:
        """Handle a fetch failure in `stage_run`. A worker that this excludes loses its partitions in every stage."""
        self._task_source.evict_workers(stage_run.handle_fetch_failure(reporter, failure))

    def handle_tick(self) -> None:
        """Check the job's timeouts, and run the periodic checks of its tasks."""
        if self._report_error:
            raise self._report_error
        context, timeout_seconds = self._context, self._context.settings.no_worker_timeout_seconds
        self.failure_tracker.expire_exclusions()
        if self._is_awaiting_registrations and context.registry.workers:
            is_overdue = context.now - self._state_entered_at >= RECOVERY_TIMEOUT_SECONDS
            self._is_awaiting_registrations = not (context.is_membership_stable or is_overdue)
        if self.attempts.running or self.failure_tracker.has_schedulable_worker():
            self._waiting_for_workers_since = None
        elif self._waiting_for_workers_since is None:
            self._waiting_for_workers_since = context.uptime_seconds
            context.outbox.log_event("warning", "job.waiting", job=self.spec.id, reason=self._get_wait_reason())
        waiting_since = self._waiting_for_workers_since
        if self.state is JobStatus.CLEANING_UP:
            has_no_worker = waiting_since is not None and not self._is_awaiting_registrations
            if has_no_worker or context.now - self._state_entered_at > CLEANUP_TIMEOUT_SECONDS:
                self._apply_event(JobEvent.CLEANUP_ENDED)
        elif waiting_since is None:
            self._task_source.handle_tick()
        elif context.uptime_seconds - waiting_since >= timeout_seconds:
            reason = self._get_wait_reason()
            raise JobAbortError(f"no available worker for {format_duration(timeout_seconds)}: {reason}")

    def advance_state(self) -> None:
        """After an event, run the pending transitions of the stages, and start the commit once all are complete."""
        if isinstance(graph := self._task_source, StageGraph):
            graph.advance_state()
            if graph.is_complete:
                self._persist_state()
                self._apply_event(JobEvent.ALL_STAGES_COMPLETED)

    def cancel_job(self) -> None:
        """Cancel the job, unless its commit has started: that may have deleted the old output, and must complete."""
        if self._has_interrupted_commit:
            return
        if self.state is not JobStatus.COMMITTING or self.attempts.history[-1].task.id.task_type is not TaskType.COMMIT:
            self.finish_job("cancelled")

    def finish_job(self, state: JobState, failure: Failure | None = None) -> None:
        """Stop the job before its commit, with `state` and `failure` in its final report."""
        if self.final_report:
            return
        has_completed_tasks = bool(self.stage_graph and self.stage_graph.has_outputs)
        has_work_to_keep = state == "failed" or self._is_resumed or has_completed_tasks
        self._should_keep_work = has_work_to_keep and is_resumable(self.spec)
        report = self._build_report(state, failure)
        # Until its first plan ends, the master cannot know whether a job has taken over an earlier run.
        may_have_resumed = self.spec.resume and not self.stage_graph
        if state == "cancelled" and not self.spec.dry_run and (self._should_keep_work or may_have_resumed):
            report.hints.append(RESUME_SUGGESTION)
        self._stop_job(report, allow_cleanup=True)

    def _stop_job(self, report: Report, *, allow_cleanup: bool) -> None:
        self.final_report = report
        needs_cleanup = allow_cleanup and (self.attempts.history or self.spec.run_number) and not self.spec.dry_run
        if needs_cleanup:
            self._persist_state()
        event = JobEvent.STOPPED if needs_cleanup else JobEvent.STOPPED_WITHOUT_CLEANUP
        self._apply_event(event, "the job failed" if report.failure else "the job was cancelled")

    def _persist_state(self) -> None:
        """Store that the job is about to start its commit or, if it has a final report, its cleanup."""
        fingerprints = dict(self.open_stages.fingerprints)
        state = DurableJobState(not self.final_report, self.final_report, self._should_keep_work, fingerprints)
        self._context.outbox.add_command(PersistJobState(self.spec.id, state))

    def _apply_event(self, event: JobEvent, kill_reason: str = "the job has ended") -> None:
        """Stop the tasks of the current state, and enter the state that `event` leads to."""
        self.attempts.kill_attempts(self.attempts.running, kill_reason)
        self._task_source.release_resources()
        if self.final_report:
            self.open_stages.close_all_stages(keep_map_output=self._should_keep_work)
        self._enter_state(JOB_TRANSITIONS[self.state, event])

    def _enter_state(self, state: JobStatus) -> None:
        self.state, self._state_entered_at = state, self._context.now
        self._context.should_offer_all_slots = True
        if state is JobStatus.FINISHED:
            self._release_resources()
        elif state is JobStatus.RUNNING_STAGES:
            assert self.stage_graph
            self._task_source = self.stage_graph
        else:
            completed_count = len(self.stage_graph.summaries) if self.stage_graph else 0
            task_id = TaskId(self.spec.id, completed_count, TaskType(state.value), 0)
            self._task_source = ControlTask(task_id, self.failure_tracker, self._build_control_task_spec)

    def _start_stages(self, graph: tasks.JobGraph, result: tasks.PlanResult) -> None:
        self._is_resumed = graph.is_resumed
        self.open_stages.resumable_fingerprints = dict(graph.resumable_fingerprints)
        tracker = self.failure_tracker
        self.stage_graph = StageGraph(self._context, self.spec, tracker, self.attempts, self.open_stages, graph)
        self._apply_event(JobEvent.GRAPH_READY)
        self.stage_graph.start_first_stage(result)
        if self.spec.dry_run:
            self.finish_job("done")

    def _release_resources(self) -> None:
        assert self.final_report
        for attempt in self.attempts.history:
            attempt.task.attempts = ()  # The garbage collector does not track this cycle.
        self._task_source, self._code, self.stage_graph = TaskSource(), b"", None
        self.spec = msgspec.structs.replace(self.spec, env={}, env_changes={})
        self._context.broadcast_message(CloseJob(self.spec.id))
        failure, name = self.final_report.failure, f"job.{self.final_report.state}"
        level, reason = ("error", failure.message) if failure else ("info", None)
        seconds = round(self._context.now - self.started_at, 3)
        self._context.outbox.log_event(level, name, job=self.spec.id, seconds=seconds, reason=reason)

    def _build_control_task_spec(self) -> tasks.TaskSpec:
        if self.state is JobStatus.PLANNING:
            return build_plan_task_spec(self._context, self.failure_tracker, {})
        if self.state is JobStatus.COMMITTING:
            assert self.stage_graph
            # After a restart of the master, the reduces of the last stage can be reused only with its map output.
            if self.spec.is_single_host:
                self.open_stages.close_all_stages(keep_map_output=False)
            summaries = [summary for _, summary in sorted(self.stage_graph.summaries.items())]
            return tasks.CommitTaskSpec(summaries, self._build_report("running"))
        return tasks.CleanupTaskSpec(keep=self._should_keep_work)

    def _handle_success(self, attempt: Attempt, result: tasks.TaskResult) -> None:
        self.attempts.kill_attempts(attempt.task.running_attempts, "another attempt finished first")
        excluded_workers = self.failure_tracker.record_success(attempt)
        self._retry_obsolete_attempts(self._task_source.record_success(attempt, result))
        self._task_source.evict_workers(excluded_workers)
        if isinstance(result, tasks.CommitResult):
            self.final_report = result.report
            self._apply_event(JobEvent.COMMITTED)
        elif isinstance(result, tasks.PlanResult) and result.graph:
            self._start_stages(result.graph, result)

    def _record_failure(self, attempt: Attempt, result: AttemptResult) -> list[Worker]:
        """Count a failed attempt, and return the workers now excluded."""
        try:
            return self.failure_tracker.record_failure(attempt, result)
        except JobAbortError as error:
            if not self._task_source.defer_error(attempt.task, error):
                raise
        self.attempts.kill_attempts(attempt.task.running_attempts, "the task has failed")
        return []

    def _retry_obsolete_attempts(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self.attempts.kill_attempts([attempt], "the output of a rerun map task changed")
            self._task_source.record_failure(attempt)

    def _build_report(self, state: JobState, failure: Failure | None = None) -> Report:
        nodes, summaries = (
            (self.stage_graph.nodes, self.stage_graph.build_summaries()) if self.stage_graph else ([], {})
        )
        report = build_report(self.spec, state, nodes, summaries, self.started_at, self._context.now)
        report.failure = failure
        msgspec.msgpack.encode(report)  # A value that cannot be sent must fail this job, not the listing of all jobs.
        return report

    def _get_wait_reason(self) -> str:
        if self._context.registry.workers:
            return "every worker is shutting down"
        return "every worker has been lost" if self.attempts.history else "no worker has joined the master"
