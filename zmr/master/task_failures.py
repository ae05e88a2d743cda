"""The retry policy: attributes a failed attempt to the task, one record, the worker or the infrastructure."""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import partial

from zmr.master.context import MasterContext
from zmr.master.task_state import Attempt, Task, Worker
from zmr.model.ids import TaskId
from zmr.model.tasks import AttemptResult, AttemptStatus, BadRecord

EXCLUSION_SECONDS = 300.0
MAX_WORKER_FAILURES = 2
"""A worker is excluded once this many tasks have failed on it and then succeeded elsewhere."""
MAX_FIRST_PLAN_ATTEMPTS = 3
"""If this many workers cannot run its first plan, the job itself is at fault. Trying thousands would be slow."""
RAISE_LIMIT_AND_RESUME = "Increase the limit and rerun with --resume"


class JobAbortError(Exception):
    """Fails the job that is being handled. `task_id` and `result` identify the attempt that caused it, if any."""

    def __init__(self, message: str, task_id: TaskId | None = None, result: AttemptResult | None = None) -> None:
        super().__init__(message)
        self.task_id = task_id
        self.result = result


@dataclass(slots=True)
class _TaskFailureHistory:
    failures: list[tuple[Worker, AttemptResult]] = field(default_factory=list)
    infrastructure_retry_count: int = 0
    track_records: bool = False
    records_to_skip: tuple[BadRecord, ...] = ()


class FailureTracker:
    """The failure counts of one job, and the workers that it excludes."""

    def __init__(self, context: MasterContext, job_id: str, skip_limit: int) -> None:
        self._context = context
        self._log_warning = partial(context.outbox.log_event, "warning", job=job_id)
        self._skip_limit = skip_limit
        self._histories: defaultdict[TaskId, _TaskFailureHistory] = defaultdict(_TaskFailureHistory)
        self._worker_failure_counts: Counter[Worker] = Counter()
        self._excluded_until: dict[Worker, float] = {}
        self.limited_stages: set[int] = set()
        """The indexes of the stages with a `record_limit`. The skips of their tasks may never count."""
        self.discarded_attempt_counts: Counter[Worker] = Counter()
        """By worker, the attempts that may have succeeded there but whose results do not count."""

    def record_discarded_output(self, task: Task) -> None:
        """Count the attempt that completed `task` as discarded. Output that `--resume` recovered has no attempt."""
        if successful_attempts := [attempt for attempt in task.attempts if attempt.status is AttemptStatus.SUCCEEDED]:
            self.discarded_attempt_counts[successful_attempts[-1].worker] += 1

    def is_schedulable(self, worker: Worker) -> bool:
        """Return whether the job may start attempts on `worker`."""
        return worker.is_alive and not worker.is_draining and worker not in self._excluded_until

    def list_schedulable_workers(self) -> list[Worker]:
        """Return the workers on which the job may start attempts."""
        return [worker for worker in self._context.registry.workers.values() if self.is_schedulable(worker)]

    def has_schedulable_worker(self, ignored_workers: Container[Worker] = ()) -> bool:
        """Return whether any worker outside `ignored_workers` is schedulable."""
        workers = self._context.registry.workers.values()
        return any(self.is_schedulable(worker) and worker not in ignored_workers for worker in workers)

    def can_run_task(self, task: Task, worker: Worker) -> bool:
        """Return whether `task` is not running on `worker`, and has failed less often on no schedulable worker."""
        if not task.attempts:
            return True
        if task.is_running_on(worker):
            return False
        history = self._histories.get(task.id)
        failure_counts = Counter(failed_worker for failed_worker, _ in (history.failures if history else ()))
        equal_or_worse = {other for other, count in failure_counts.items() if count >= failure_counts[worker]}
        return worker not in failure_counts or not self.has_schedulable_worker(equal_or_worse)

    def has_failed(self, task: Task) -> bool:
        """Return whether `task` has had a failure or an infrastructure retry."""
        return task.id in self._histories

    def get_retry_options(self, task: Task) -> tuple[bool, tuple[BadRecord, ...]]:
        """Return `track_records` and `records_to_skip` for the next assignment of `task`."""
        history = self._histories.get(task.id)
        return (history.track_records, history.records_to_skip) if history else (False, ())

    def clear_skipped_records(self, task: Task) -> None:
        """Reset the records that `task` skips, because its input has changed."""
        if history := self._histories.get(task.id):
            history.records_to_skip = ()

    def record_success(self, attempt: Attempt) -> list[Worker]:
        """Attribute the task's earlier failures to the workers on which they occurred. Return those now excluded."""
        excluded_workers = []
        if history := self._histories.get(attempt.task.id):
            for worker in dict.fromkeys(worker for worker, _ in history.failures if worker is not attempt.worker):
                self._worker_failure_counts[worker] += 1
                is_over_limit = self._worker_failure_counts[worker] >= MAX_WORKER_FAILURES
                if is_over_limit and self.exclude_worker(worker, "tasks that failed there succeeded elsewhere"):
                    excluded_workers.append(worker)
            history.failures.clear()
        return excluded_workers

    def record_failure(self, attempt: Attempt, result: AttemptResult) -> list[Worker]:
        """Count a failed attempt, and return the workers now excluded. Raise `JobAbortError` if there is no retry."""
        task, worker, status = attempt.task, attempt.worker, result.status
        if status in (AttemptStatus.FATAL, AttemptStatus.USAGE_ERROR):
            raise JobAbortError(result.message, task.id, result)
        if status is AttemptStatus.ENVIRONMENT_ERROR:
            is_job_at_fault = task.id.is_first_plan and len(task.attempts) >= MAX_FIRST_PLAN_ATTEMPTS
            if is_job_at_fault or not self.exclude_worker(worker, result.message):
                raise JobAbortError(result.message, task.id, result)
            self.record_infrastructure_retry(task, result.message)
            return [worker]
        if status in (AttemptStatus.RAISED, AttemptStatus.CRASHED, AttemptStatus.TIMED_OUT):
            self._record_task_failure(task, worker, result)
        # Corrupt input counts as a retry of the map task instead.
        elif status is not AttemptStatus.KILLED and result.corrupt_map_index is None:
            self.record_infrastructure_retry(task, result.message)
        return []

    def record_infrastructure_retry(self, task: Task, reason: str) -> None:
        """Count a retry that `task` did not cause. Raise `JobAbortError` beyond the `max-setbacks` setting."""
        self._histories[task.id].infrastructure_retry_count += 1
        retry_count = self._histories[task.id].infrastructure_retry_count
        if retry_count > self._context.settings.max_infrastructure_retries:
            raise JobAbortError(f"{task.id} needed {retry_count} retries, which exceeds --max-setbacks: {reason}")

    def exclude_worker(self, worker: Worker, reason: str) -> bool:
        """Exclude `worker` for `EXCLUSION_SECONDS`. Return False instead if no other worker is schedulable."""
        if not self.has_schedulable_worker({worker}):
            return False
        if self.is_schedulable(worker):
            self._excluded_until[worker] = self._context.now + EXCLUSION_SECONDS
            self._log_warning("worker.excluded", worker=worker.id, reason=reason)
        return True

    def readmit_worker(self, worker: Worker) -> None:
        """End the exclusion of `worker`, if it is excluded."""
        if self._excluded_until.pop(worker, None) is not None:
            del self._worker_failure_counts[worker]
            self._context.should_offer_all_slots = True

    def expire_exclusions(self) -> None:
        """Readmit the workers whose exclusion has expired, or all of them if no worker is schedulable."""
        should_readmit_all = bool(self._excluded_until) and not self.has_schedulable_worker()
        for worker, expiry_time in list(self._excluded_until.items()):
            if should_readmit_all or expiry_time <= self._context.now:
                self.readmit_worker(worker)

    def _count_skipped_records(self, task_id: TaskId) -> int:
        """Return a lower bound on the job's skips, provided that the output of `task_id` is needed."""
        return sum(
            len(history.records_to_skip)
            for other_id, history in self._histories.items()
            if other_id == task_id or other_id.stage_index not in self.limited_stages
        )

    def _record_task_failure(self, task: Task, worker: Worker, result: AttemptResult) -> None:
        history, record = self._histories[task.id], result.record
        if result.status is not AttemptStatus.RAISED:
            history.track_records = True
        if record and any(skipped.record_id == record.record_id for skipped in history.records_to_skip):
            return  # A concurrent attempt has already identified this record.
        # One failure is not sufficient, since an OOM kill reports whichever record was current.
        failed_record_ids = [earlier.record.record_id for _, earlier in history.failures if earlier.record]
        is_repeated = record is not None and record.record_id in failed_record_ids
        if record and is_repeated and self._skip_limit:
            if self._count_skipped_records(task.id) >= self._skip_limit:
                message = f"{format_skip_limit_error(self._skip_limit)}. The next bad record is {result.message}"
                raise JobAbortError(message, task.id, result)
            history.records_to_skip += (record,)
            history.failures.clear()
            self._log_warning("record.skipped", task=str(task.id), reason=result.message)
            return
        history.failures.append((worker, result))
        failure_count, is_hung = len(history.failures), is_repeated and result.status is AttemptStatus.TIMED_OUT
        if is_hung or failure_count >= self._context.settings.max_task_failures:
            hosts = ", ".join(dict.fromkeys(worker.registration.host for worker, _ in history.failures))
            _, result = max(reversed(history.failures), key=lambda failure: failure[1].record is not None)
            count_text = f"{failure_count} times" if failure_count > 1 else "once"
            raise JobAbortError(f"{result.message} ({task.id} failed {count_text}, on {hosts})", task.id, result)


def format_skip_limit_error(limit: int) -> str:
    """Return the error message for a job with more than `limit` bad records."""
    return f"the number of bad records exceeds --skip-bad-records {limit}. {RAISE_LIMIT_AND_RESUME}"
