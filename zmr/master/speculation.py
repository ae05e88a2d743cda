"""Straggler detection, for backup tasks."""

from collections import deque
from collections.abc import Iterator
from math import inf
from statistics import median

from zmr.master.task_set import TaskSet
from zmr.master.task_state import Attempt, Task, Worker
from zmr.model.ids import TaskType
from zmr.model.tasks import AttemptStatus

STRAGGLER_FACTOR = 1.75
MIN_DELAY_SECONDS = 1.0
"""A shorter delay is noise, and a backup would cost more than it saves."""
DURATION_SAMPLE_SIZE = 501


def compute_straggler_threshold(expected_seconds: float) -> float:
    """Return the duration beyond which a task that should take `expected_seconds` is a straggler."""
    return max(expected_seconds * STRAGGLER_FACTOR, expected_seconds + MIN_DELAY_SECONDS)


class StragglerDetector:
    """Compares the running tasks of a stage with the median of the latest successful attempts of the same type."""

    def __init__(self) -> None:
        self._slow_workers: set[Worker] = set()
        """Workers whose attempt a backup superseded, and that have completed no task since."""
        self._samples = {task_type: deque[tuple[float, int]](maxlen=DURATION_SAMPLE_SIZE) for task_type in TaskType}
        """Durations and input sizes, by task type."""

    def record_success(self, attempt: Attempt) -> None:
        """Sample the duration of `attempt`. If it is a backup, mark the worker of the original attempt as slow."""
        task = attempt.task
        self._samples[task.id.task_type].append((attempt.finished_at - attempt.started_at, task.input_bytes))
        self._slow_workers.discard(attempt.worker)
        if attempt.is_backup and (original := attempt.task.attempts[attempt.number - 2]).status is AttemptStatus.KILLED:
            self._slow_workers.add(original.worker)

    def find_stragglers(self, task_set: TaskSet, now: float) -> Iterator[Task]:
        """Yield the tasks that are slow for their size or on a slow worker, and have no backup."""
        samples = self._samples[task_set.task_type]
        median_seconds = median([seconds for seconds, _ in samples] or [inf])
        median_bytes = max(1.0, median([input_bytes for _, input_bytes in samples] or [0]))
        for task in task_set.running_tasks:
            attempt = task.attempts[-1]
            threshold_seconds = compute_straggler_threshold(median_seconds * max(1.0, task.input_bytes / median_bytes))
            is_slow = now - attempt.started_at > threshold_seconds or attempt.worker in self._slow_workers
            if is_slow and attempt.status is None and not attempt.is_backup:
                yield task
