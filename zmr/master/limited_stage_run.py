"""A map-only stage with a `record_limit`, which runs only as many leading tasks as it needs."""

from zmr.master.stage_run import StageEnvironment, StageRun
from zmr.master.task_failures import JobAbortError
from zmr.master.task_state import Task, TaskEvent, TaskStatus, Worker
from zmr.model import tasks
from zmr.model.stages import Split
from zmr.report import SkippedRecord

WINDOW_GROWTH_FACTOR = 4


class LimitedStageRun(StageRun):
    """Releases map tasks in index order, and is complete once a completed prefix of them has enough records.

    The result must not depend on timing, so the output, skips and failure of a task count only within that prefix.
    """

    def __init__(self, environment: StageEnvironment, stage_index: int, result: tasks.PlanResult) -> None:
        assert result.plan and result.plan.record_limit is not None
        self._missing_record_count = result.plan.record_limit
        self.prefix_length = 0
        self.released_count = 0
        self.deferred_errors: dict[int, JobAbortError] = {}
        """By map index, the failures that end the job if the prefix reaches that task."""
        self._skipped_records: list[SkippedRecord] = []
        super().__init__(environment, stage_index, result)
        self._failure_tracker.limited_stages.add(stage_index)
        self._release_tasks()

    @property
    def is_complete(self) -> bool:
        """Whether the prefix has enough records, or includes every task."""
        return self._missing_record_count <= 0 or self.prefix_length == self.stage.map_count

    @property
    def phase(self) -> str:
        """The value of `Report.phase`."""
        return "map"

    @property
    def skipped_record_count(self) -> int:
        """The number of records that the tasks of the prefix have skipped."""
        return len(self._skipped_records)

    def list_skipped_records(self) -> list[SkippedRecord]:
        """Return the records that the tasks of the prefix have skipped."""
        return self._skipped_records

    def defer_error(self, task: Task, error: JobAbortError) -> bool:
        """Stop retrying `task`. `advance_state` raises `error` if its output proves necessary."""
        self.deferred_errors[task.id.index] = error
        self.locality_queue.discard_map(task.id.index)
        return True

    def advance_state(self) -> None:
        """Fail the job if the next task of the prefix has failed, and release more tasks if all have completed."""
        if error := self.deferred_errors.get(self.prefix_length):
            raise error
        self._release_tasks()

    def finish_stage(self) -> tasks.StageSummary:
        """Drop the tasks after the prefix, and return the final summary."""
        if self.prefix_length == self.stage.map_count:  # Otherwise a join may have matching keys in the unread input.
            self._join_key_types.check_joins()
        for task in self.maps.tasks[self.prefix_length : self.released_count]:
            self._failure_tracker.record_discarded_output(task)
        self.maps.truncate_tasks(self.prefix_length)
        self.metrics.input_bytes = sum(task.input_bytes for task in self.maps.tasks)
        return self.build_summary(is_final=True)

    def _enqueue_maps(self, splits: list[Split]) -> None:
        """Queue nothing, since `_release_tasks` does."""

    def _release_tasks(self) -> None:
        if self.prefix_length >= self.released_count and not self.is_complete:
            self.released_count = min(self.stage.map_count, WINDOW_GROWTH_FACTOR * self.prefix_length + 1)
            for task in reversed(self.maps.tasks[self.prefix_length : self.released_count]):
                if task.state is TaskStatus.IDLE:
                    self._requeue_task(task)

    def _requeue_task(self, task: Task) -> None:
        if task.id.index not in self.deferred_errors:
            super()._requeue_task(task)

    def _has_unstarted_maps(self) -> bool:
        return self.locality_queue.pending_count > 0

    def _complete_task(self, task: Task, event: TaskEvent, output: tasks.TaskOutput, worker: Worker | None) -> None:
        super()._complete_task(task, event, output, worker)
        while not self.is_complete and self.maps.tasks[self.prefix_length].state is TaskStatus.COMPLETED:
            next_output = self.maps.outputs[self.prefix_length]
            self._missing_record_count -= int(next_output.counters.get("zmr.output_records", 0))
            self._skipped_records += next_output.skipped
            self.prefix_length += 1
