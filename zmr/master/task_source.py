"""The interface between a job and the tasks that it currently runs, and its implementation for control tasks."""

from collections.abc import Callable, Iterable
from functools import cache

from zmr.master.context import MasterContext
from zmr.master.task_failures import FailureTracker, JobAbortError
from zmr.master.task_state import Attempt, SlotType, Task, TaskEvent, TaskStatus, Worker
from zmr.model.ids import TaskId, TaskType
from zmr.model.tasks import CommitResult, EmptyResult, PlanResult, PlanTaskSpec, StageSummary, TaskResult, TaskSpec


class TaskSource:
    """Schedulable tasks: a `ControlTask`, a `StageRun` or a `StageGraph`. The base class has no tasks."""

    def has_work(self, slot_type: SlotType) -> bool:
        """Return whether a task is waiting for a slot of `slot_type`."""
        return False

    def pop_task(self, worker: Worker, slot_type: SlotType) -> Task | None:
        """Dequeue a task for a free slot of `worker`, or return None if none may run there."""
        return None

    def build_task_spec(self, task: Task) -> TaskSpec:
        """Return the payload of an assignment of `task`."""
        raise NotImplementedError

    def is_valid_result(self, task: Task, result: TaskResult | None) -> bool:
        """Return whether `result` has the type and the contents that `task` must produce."""
        return False

    def record_launch(self, attempt: Attempt) -> None:
        """Mark the task of `attempt` as running."""
        attempt.task.apply_event(TaskEvent.ASSIGNED)

    def record_success(self, attempt: Attempt, result: TaskResult) -> list[Attempt]:
        """Mark the task of `attempt` as completed. Return the running attempts that `result` makes obsolete."""
        attempt.task.apply_event(TaskEvent.SUCCEEDED)
        return []

    def record_failure(self, attempt: Attempt) -> None:
        """Requeue the task of `attempt`, unless another attempt of it is running."""
        attempt.task.apply_event(TaskEvent.ALL_ATTEMPTS_FAILED)

    def defer_error(self, task: Task, error: JobAbortError) -> bool:
        """Return whether the job may succeed without `task`, which has failed with `error` and gets no retry."""
        return False

    def evict_workers(self, workers: Iterable[Worker]) -> None:
        """Reassign the pending work of `workers`, which are no longer schedulable."""

    def handle_worker_loss(self, worker: Worker) -> None:
        """Requeue the tasks whose output was on `worker`."""

    def handle_tick(self) -> None:
        """Run the periodic checks."""

    def release_resources(self) -> None:
        """Release the resources that these tasks hold on workers."""


class ControlTask(TaskSource):
    """A plan, sample, checkpoint, commit or cleanup task. It runs in a slot of either type, and gets no backup."""

    def __init__(self, task_id: TaskId, failure_tracker: FailureTracker, build_spec: Callable[[], TaskSpec]) -> None:
        self._task = Task(task_id)
        self._failure_tracker = failure_tracker
        # Built at the first assignment, so that a plan counts the workers that have registered by then.
        self._build_spec = cache(build_spec)

    def has_work(self, slot_type: SlotType) -> bool:
        """Return whether the task is idle."""
        return self._task.state is TaskStatus.IDLE

    def pop_task(self, worker: Worker, slot_type: SlotType) -> Task | None:
        """Return the task, if it is idle and may run on `worker`."""
        is_runnable = self.has_work(slot_type) and self._failure_tracker.can_run_task(self._task, worker)
        return self._task if is_runnable else None

    def build_task_spec(self, task: Task) -> TaskSpec:
        """Return the same payload for every attempt."""
        return self._build_spec()

    def is_valid_result(self, task: Task, result: TaskResult | None) -> bool:
        """Return whether `result` matches the type of `task`."""
        task_id = task.id
        if isinstance(result, PlanResult):
            has_graph = result.graph is not None
            return task_id.task_type is TaskType.PLAN and has_graph == task_id.is_first_plan and result.is_consistent
        if isinstance(result, CommitResult):
            return task_id.is_first_plan or task_id.task_type is TaskType.COMMIT
        return isinstance(result, EmptyResult) and task_id.task_type not in (TaskType.PLAN, TaskType.COMMIT)


def build_plan_task_spec(
    context: MasterContext, tracker: FailureTracker, upstream_summaries: dict[int, StageSummary]
) -> PlanTaskSpec:
    """Return the payload of a plan task, for the workers that are schedulable now."""
    slot_count = sum(worker.registration.slot_count for worker in tracker.list_schedulable_workers())
    return PlanTaskSpec(upstream_summaries, slot_count, context.settings.region_table_bytes)
