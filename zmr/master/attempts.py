"""Starts and finishes attempts: slot accounting, messages to the worker, and log events."""

from collections import deque
from collections.abc import Iterable

from zmr.master.context import MasterContext
from zmr.master.task_failures import FailureTracker
from zmr.master.task_state import Attempt, SlotType, Task, TaskStatus, Worker
from zmr.model.tasks import Assignment, AttemptResult, AttemptStatus, TaskSpec
from zmr.protocol.worker_messages import ReleaseAttempt


class AttemptTracker:
    """The attempts of one job."""

    def __init__(self, context: MasterContext, failure_tracker: FailureTracker) -> None:
        self._context = context
        self._failure_tracker = failure_tracker
        self.history: deque[Attempt] = deque()
        self.running: dict[Attempt, None] = {}
        self.busy_slots = [0, 0]
        """The number of running attempts, by `SlotType`."""

    def start_attempt(self, task: Task, worker: Worker, slot_type: SlotType) -> Attempt:
        """Create an attempt of `task` that occupies a slot of `worker`. It is a backup if `task` is running."""
        is_backup = task.state is TaskStatus.RUNNING
        attempt = Attempt(task, len(task.attempts) + 1, worker, slot_type, is_backup, self._context.now)
        task.attempts += (attempt,)
        worker.attempts[attempt.id] = attempt
        worker.busy_slots[slot_type] += 1
        self.busy_slots[slot_type] += 1
        self.running[attempt] = None
        self.history.append(attempt)
        self._log_event("info" if is_backup else "debug", "task.backed_up" if is_backup else "task.started", attempt)
        return attempt

    def send_assignment(self, attempt: Attempt, task_spec: TaskSpec) -> None:
        """Send `attempt` to its worker, with the retry options of its task."""
        track_records, records_to_skip = self._failure_tracker.get_retry_options(attempt.task)
        generation = self._failure_tracker.discarded_attempt_counts[attempt.worker]
        assignment = Assignment(attempt.id, task_spec, track_records, records_to_skip, generation)
        self._context.outbox.send_assignment(attempt.worker.id, assignment)

    def finish_attempt(self, attempt: Attempt, result: AttemptResult) -> None:
        """Record the status of `attempt`, free its slot, and have its worker release it."""
        worker, status, now = attempt.worker, result.status, self._context.now
        attempt.status, attempt.finished_at = status, now
        del worker.attempts[attempt.id], self.running[attempt]
        worker.busy_slots[attempt.slot_type] -= 1
        self.busy_slots[attempt.slot_type] -= 1
        if status in (AttemptStatus.KILLED, AttemptStatus.INVALID_SHUFFLE_INPUT):  # It may have succeeded on `worker`.
            self._failure_tracker.discarded_attempt_counts[worker] += 1
        if worker.is_alive:
            self._context.outbox.send_message(worker.id, ReleaseAttempt(attempt.id))
        if status is AttemptStatus.SUCCEEDED:
            self._log_event("debug", "task.succeeded", attempt, seconds=round(now - attempt.started_at, 3))
        elif status is AttemptStatus.KILLED:
            self._context.should_offer_all_slots = True
            self._log_event("debug", "task.killed", attempt, reason=result.message)
        else:
            self._log_event("warning", "task.failed", attempt, ending=str(status), reason=result.message)

    def kill_attempts(self, attempts: Iterable[Attempt], reason: str) -> None:
        """Finish `attempts` as killed, without requeueing their tasks."""
        for attempt in list(attempts):
            self.finish_attempt(attempt, AttemptResult(AttemptStatus.KILLED, message=reason))

    def _log_event(self, level: str, name: str, attempt: Attempt, **fields: str | float) -> None:
        fields = {"task": str(attempt.task.id), "attempt": attempt.number, "worker": attempt.worker.id, **fields}
        self._context.outbox.log_event(level, name, job=attempt.task.id.job_id, **fields)
