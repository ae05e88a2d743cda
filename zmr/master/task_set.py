"""The map tasks or the reduce tasks of one stage: their states, outputs and progress."""

import msgspec

from zmr.master.packed_array import PackedStructArray
from zmr.master.task_state import Attempt, Task, TaskEvent, TaskStatus
from zmr.model.ids import TaskId, TaskType
from zmr.model.tasks import MapResult, TaskOutput
from zmr.report import Counters, Progress, add_counters


class TaskSet:
    """Tasks of one type, with input `sizes` in bytes. Their transitions pass through this class, for the totals."""

    def __init__(self, job_id: str, stage_index: int, task_type: TaskType, sizes: list[int]) -> None:
        self.task_type = task_type
        self.tasks = [Task(TaskId(job_id, stage_index, task_type, index), size) for index, size in enumerate(sizes)]
        self.running_tasks: dict[Task, None] = {}
        self.outputs = PackedStructArray[TaskOutput](TaskOutput, len(sizes))
        """By task index. A rerun replaces the earlier output."""
        self.skipped_record_count = 0
        self.counters: Counters = {}
        """Running totals, for progress reports. The final totals are summed again, in task order."""
        self._progress = Progress(total=len(sizes))
        self._started_at: float | None = None
        self._last_completed_at = 0.0

    @property
    def is_complete(self) -> bool:
        """Whether every task is completed."""
        return self._progress.completed == len(self.tasks)

    @property
    def idle_count(self) -> int:
        """The number of tasks that are neither running nor completed."""
        return len(self.tasks) - self._progress.completed - len(self.running_tasks)

    def apply_event(self, task: Task, event: TaskEvent) -> None:
        """Apply `event` to `task`, and update the totals. Use `complete_task` for an event that completes it."""
        if task.state is TaskStatus.COMPLETED:
            self._progress.completed -= 1
        task.apply_event(event)
        if task.state is TaskStatus.RUNNING:
            self.running_tasks[task] = None
        else:
            self.running_tasks.pop(task, None)

    def record_launch(self, attempt: Attempt) -> None:
        """Mark the task of `attempt` as running, and count the attempt."""
        self.apply_event(attempt.task, TaskEvent.BACKUP_ASSIGNED if attempt.is_backup else TaskEvent.ASSIGNED)
        self._progress.attempts += 1
        if attempt.is_backup:
            self._progress.backups += 1
        if self._started_at is None:
            self._started_at = attempt.started_at

    def complete_task(self, task: Task, event: TaskEvent, output: TaskOutput, now: float) -> None:
        """Mark `task` as completed through `event`, and store `output`."""
        self.apply_event(task, event)
        self._progress.completed += 1
        if event is TaskEvent.RECOVERED or (output.is_cached and not self.has_output(task)):
            self._progress.reused += 1
        self._last_completed_at = now
        if self.has_output(task):
            previous_output = self.outputs[task.id.index]
            add_counters(self.counters, previous_output.counters, -1)
            self.skipped_record_count -= len(previous_output.skipped)
        add_counters(self.counters, output.counters)
        self.skipped_record_count += len(output.skipped)
        if isinstance(output, MapResult):
            output = msgspec.structs.replace(output, region_sizes=b"")
        if output.join_key_types:
            output = msgspec.structs.replace(output, join_key_types=())
        self.outputs[task.id.index] = output

    def truncate_tasks(self, task_count: int) -> None:
        """Keep only the first `task_count` tasks, which must be completed, and remove the others from the totals."""
        del self.tasks[task_count:]
        self.outputs.truncate_items(task_count)
        self.running_tasks.clear()
        attempts = [attempt for task in self.tasks for attempt in task.attempts]
        self._progress = Progress(total=task_count, completed=task_count, attempts=len(attempts))
        self._progress.backups = sum(attempt.is_backup for attempt in attempts)
        self._progress.reused = sum(not task.attempts for task in self.tasks)

    def has_output(self, task: Task) -> bool:
        """Return whether `task` has ever completed."""
        return self.outputs.has_item(task.id.index)

    def get_progress(self, now: float, is_final: bool) -> Progress:
        """Return the progress at time `now`. With `is_final`, all tasks count as completed."""
        end_time = self._last_completed_at if self.is_complete or is_final else now
        seconds = 0.0 if self._started_at is None else round(max(end_time - self._started_at, 0), 3)
        progress = msgspec.structs.replace(self._progress, running=len(self.running_tasks), seconds=seconds)
        if is_final:
            progress.running, progress.completed = 0, progress.total
        return progress
