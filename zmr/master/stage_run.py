"""One running stage: its map and reduce tasks, and the dependencies between them."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from zmr.master.context import MasterContext
from zmr.master.fetch_failures import FetchFailureTracker
from zmr.master.join_keys import JoinKeyTypes
from zmr.master.locality_queue import LocalityQueue, get_locality_level
from zmr.master.location_publisher import LocationPublisher
from zmr.master.map_output_recovery import MapOutputRecovery
from zmr.master.packed_array import PackedStructArray
from zmr.master.reduce_placement import ReducePlacement
from zmr.master.region_table import RegionTable
from zmr.master.speculation import StragglerDetector
from zmr.master.stage_metrics import StageMetrics
from zmr.master.task_failures import FailureTracker
from zmr.master.task_set import TaskSet
from zmr.master.task_source import TaskSource
from zmr.master.task_state import Attempt, SlotType, Task, TaskEvent, TaskStatus, Worker
from zmr.model import tasks
from zmr.model.ids import TaskType
from zmr.model.jobs import JobSpec
from zmr.model.stages import Split
from zmr.protocol.worker_messages import FetchFailed, FetchGroupStatus
from zmr.report import SkippedRecord


class StageEnvironment(NamedTuple):
    """What the stages of one job share."""

    context: MasterContext
    failure_tracker: FailureTracker
    job: JobSpec
    get_skip_budget: Callable[[int], int]
    """Returns the number of records that the other stages leave for the stage with a given index to skip."""


class StageRun(TaskSource):
    """The state of the stage that `result`, the result of a plan task, describes."""

    def __init__(self, environment: StageEnvironment, stage_index: int, result: tasks.PlanResult) -> None:
        assert result.plan
        plan, (context, tracker, job, get_skip_budget) = result.plan, environment
        self._context = context
        self._failure_tracker = tracker
        self._are_backups_enabled = job.backups
        self._get_skip_budget = partial(get_skip_budget, stage_index)
        self._plan_warnings = plan.warnings
        self._join_key_types = JoinKeyTypes(plan.input_names)
        self._maps_completed_at = context.now
        self.stage = stage = plan.stage
        self._splits = PackedStructArray(Split, stage.map_count)
        for index, split in enumerate(plan.splits):
            self._splits[index] = split
        self.maps = TaskSet(job.id, stage_index, TaskType.MAP, [split.size_bytes for split in plan.splits])
        self.reduces = TaskSet(job.id, stage_index, TaskType.REDUCE, [0] * stage.reducer_count)
        self.region_table = RegionTable(stage.map_count, stage.reducer_count)
        self.locality_queue = LocalityQueue(context, tracker, self._splits)
        self._enqueue_maps(plan.splits)
        self.placement = ReducePlacement(context, tracker, self.region_table, self.reduces.tasks, plan)
        self.metrics = StageMetrics(self.maps, self.reduces, self.placement.fetch_metrics)
        self.publisher = LocationPublisher(context, self.region_table, self.placement.fetch_groups)
        self.recovery = MapOutputRecovery(context, stage, is_enabled=result.is_resumed and stage.reducer_count > 0)
        self._fetch_failures = FetchFailureTracker(context, tracker, self.region_table)
        self.lost_maps: dict[int, str] = {}
        """The completed map tasks whose output is lost but not yet needed, with the reason for the loss."""
        self._straggler_detector = StragglerDetector()
        self._recover_committed_outputs(result.recovered_outputs)
        task_counts = {"maps": stage.map_count, "reducers": stage.reducer_count}
        context.outbox.log_event("info", "step.started", job=job.id, step=stage_index, **task_counts)

    @property
    def is_complete(self) -> bool:
        """Whether the stage's output is complete. Recovered reduces count only once the map digest confirms them."""
        if not self.stage.reducer_count:
            return self.maps.is_complete
        return self.reduces.is_complete and self.region_table.digest is not None

    @property
    def phase(self) -> str:
        """The value of `Report.phase`: "map" until all map tasks are complete, then "reduce"."""
        return "reduce" if self.maps.is_complete else "map"

    @property
    def has_outputs(self) -> bool:
        """Whether any task has produced output in this run, or had it recovered from an earlier run."""
        return any(task_set.has_output(task) for task_set in (self.maps, self.reduces) for task in task_set.tasks)

    @property
    def skipped_record_count(self) -> int:
        """The number of records that the stage's tasks have skipped."""
        return self.maps.skipped_record_count + self.reduces.skipped_record_count

    def list_skipped_records(self) -> list[SkippedRecord]:
        """Return the records that the stage's tasks have skipped."""
        return [record for output in (*self.maps.outputs, *self.reduces.outputs) for record in output.skipped]

    def has_work(self, slot_type: SlotType) -> bool:
        """Return whether a task is waiting for a slot of `slot_type`."""
        if slot_type is SlotType.MAP:
            return self.locality_queue.pending_count > 0 and not self.recovery.is_blocking_maps
        return self.region_table.digest is not None and bool(self.placement.pending_partitions)

    def pop_task(self, worker: Worker, slot_type: SlotType) -> Task | None:
        """Dequeue a map task by locality, or a reduce task whose input `worker` has fetched."""
        if slot_type is SlotType.MAP:
            can_run_task = self._failure_tracker.can_run_task
            index = self.locality_queue.pop_map(worker, lambda index: can_run_task(self.maps.tasks[index], worker))
            return None if index is None else self.maps.tasks[index]
        index = self.placement.pop_ready_partition(worker)
        return None if index is None else self.reduces.tasks[index]

    def build_task_spec(self, task: Task) -> tasks.TaskSpec:
        """Return the payload of an assignment of `task`."""
        if task.id.task_type is TaskType.MAP:
            return tasks.MapTaskSpec(self.stage, self._splits[task.id.index])
        assert self.region_table.digest is not None
        return tasks.ReduceTaskSpec(self.stage, self.region_table.digest)

    def is_valid_result(self, task: Task, result: tasks.TaskResult | None) -> bool:
        """Return whether a reduce read the current map outputs, or a map produced one region for each reducer."""
        if task.id.task_type is TaskType.REDUCE:
            return isinstance(result, tasks.WriteResult) and result.digest == self.region_table.digest
        if isinstance(result, tasks.MapResult):
            return 0 < len(result.region_sizes) == self.stage.reducer_count and 0 <= result.digest < 2**64
        return isinstance(result, tasks.WriteResult) and not self.stage.reducer_count

    def record_launch(self, attempt: Attempt) -> None:
        """Mark the task of `attempt` as running."""
        self._get_task_set(attempt.task).record_launch(attempt)

    def record_success(self, attempt: Attempt, result: tasks.TaskResult) -> list[Attempt]:
        """Complete the task of `attempt`. Return the running reduce attempts, if `result` changes their input."""
        assert isinstance(result, tasks.TaskOutput)
        task, previous_digest = attempt.task, self.region_table.digest
        self._straggler_detector.record_success(attempt)
        if task.id.task_type is TaskType.MAP:
            level = get_locality_level(self._splits[task.id.index], attempt.worker)
            self.metrics.input_bytes_by_level[level] += task.input_bytes
        self._complete_task(task, TaskEvent.SUCCEEDED, result, attempt.worker)
        return self._list_obsolete_attempts(previous_digest)

    def record_failure(self, attempt: Attempt) -> None:
        """Requeue the task of `attempt`, unless another attempt of it is running."""
        if attempt.status is tasks.AttemptStatus.INVALID_SHUFFLE_INPUT:
            self.placement.invalidate_fetch_groups(attempt.worker)
        if not attempt.task.running_attempts:
            self._get_task_set(attempt.task).apply_event(attempt.task, TaskEvent.ALL_ATTEMPTS_FAILED)
            self._requeue_task(attempt.task)

    def handle_worker_loss(self, worker: Worker) -> None:
        """Unassign the partitions of `worker`, and rerun the map tasks whose output it held, if that is needed."""
        self.placement.evict_worker(worker)
        self._mark_outputs_lost(self.region_table.list_maps_on_worker(worker), f"worker {worker.id} was lost")
        self._rerun_needed_maps()

    def handle_fetch_failure(self, reporter: Worker, failure: FetchFailed) -> Sequence[Worker]:
        """Rerun map tasks according to the diagnosis of `failure`. Return the workers that it has excluded."""
        diagnosis = self._fetch_failures.diagnose_failure(reporter, failure)
        self._mark_outputs_lost(diagnosis.map_indexes, diagnosis.reason)
        if diagnosis.map_indexes:
            self._rerun_lost_maps()
        return diagnosis.excluded_workers

    def recover_map_outputs(self, worker: Worker, outputs: dict[int, tasks.MapResult]) -> list[Attempt]:
        """Complete map tasks with `outputs` of an earlier run. Return the attempts that this makes obsolete."""
        if not self.recovery.record_response(worker):
            return []
        self.recovery.request_map_outputs()
        previous_digest = self.region_table.digest
        for index, output in outputs.items():
            task = self.maps.tasks[index] if index < self.stage.map_count else None
            # Only before the task's first output, so that a file that proved corrupt is not used again.
            is_pending = task and task.state is TaskStatus.IDLE and not self.maps.has_output(task)
            if task and is_pending and self.is_valid_result(task, output) and self._is_within_skip_limit(output):
                self._complete_task(task, TaskEvent.RECOVERED, output, worker)
        return self._list_obsolete_attempts(previous_digest)

    def reconcile_fetch_groups(self, worker: Worker, statuses: dict[int, FetchGroupStatus]) -> None:
        """Pop and apply the status of each fetch group of `worker`, and reopen the groups that `statuses` lacks."""
        for group in self.placement.get_fetch_groups(worker):
            if status := statuses.pop(group.spec.fetch_group_id, None):
                self.placement.record_status(group, status)
                self.publisher.reconcile_sequence(group, status.seen_sequence)
            else:
                self._context.outbox.send_message(worker.id, group.spec)

    def handle_tick(self) -> None:
        """Publish region updates, adjust the placement of partitions, and queue backups for stragglers."""
        self.recovery.request_map_outputs()
        self._rerun_needed_maps()
        self.publisher.publish_updates()
        if not self.maps.is_complete:
            self.placement.rebalance_partitions()
        elif not self.lost_maps:
            self.placement.replicate_partitions(self._maps_completed_at)
        if self._are_backups_enabled and len(self._context.registry.workers) > 1:
            for task_set, has_unstarted_tasks in (
                (self.maps, self._has_unstarted_maps()),
                (self.reduces, self.reduces.idle_count > 0),
            ):
                if not has_unstarted_tasks:
                    for task in self._straggler_detector.find_stragglers(task_set, self._context.now):
                        self._requeue_task(task)

    def advance_state(self) -> None:
        """After an event that has not completed the stage, assign its unassigned partitions."""
        self.placement.assign_partitions()

    def release_resources(self) -> None:
        """Close all fetch groups."""
        for partition in range(self.stage.reducer_count):
            self.placement.finish_partition(partition)

    def finish_stage(self) -> tasks.StageSummary:
        """Return the final summary of the complete stage. Raise `JobAbortError` if one of its joins cannot match."""
        self._join_key_types.check_joins()
        return self.build_summary(is_final=True)

    def build_summary(self, *, is_final: bool = False) -> tasks.StageSummary:
        """Return the summary of the stage, which is partial unless `is_final`."""
        partition_bytes = self.region_table.partition_bytes.tolist()
        summary = self.metrics.build_summary(partition_bytes, self._context.now, is_final)
        summary.warnings[:0] = self._plan_warnings + (self._fetch_failures.warnings or self.placement.warnings)
        return replace(summary, stage_fingerprint=self.stage.fingerprint)

    def _enqueue_maps(self, splits: list[Split]) -> None:
        self.locality_queue.enqueue_splits(splits)

    def _has_unstarted_maps(self) -> bool:
        return self.maps.idle_count > 0

    def _get_task_set(self, task: Task) -> TaskSet:
        return self.maps if task.id.task_type is TaskType.MAP else self.reduces

    def _requeue_task(self, task: Task) -> None:
        self._context.should_offer_all_slots = True
        if task.id.task_type is TaskType.MAP:
            self.locality_queue.requeue_map(task.id.index)
        else:
            self.placement.requeue_partition(task.id.index)

    def _recover_committed_outputs(self, outputs_by_index: dict[int, list[tasks.WriteResult]]) -> None:
        """Reuse the outputs of an earlier run. A reduce output stays valid only if the map digest is the same again."""
        task_set = self.reduces if self.stage.reducer_count else self.maps
        digest_counts = Counter(output.digest for outputs in outputs_by_index.values() for output in outputs)
        for index, outputs in outputs_by_index.items():
            if candidates := list(filter(self._is_within_skip_limit, outputs)):
                best_output = max(candidates, key=lambda output: (digest_counts[output.digest], -len(output.skipped)))
                self._complete_task(task_set.tasks[index], TaskEvent.RECOVERED, best_output, None)
        if self.region_table.digest is not None:
            self._handle_digest_change()

    def _is_within_skip_limit(self, output: tasks.TaskOutput) -> bool:
        """An earlier run may have had a higher limit. Its task then runs again, and may succeed with more memory."""
        skipped_count = self.maps.skipped_record_count + self.reduces.skipped_record_count
        return skipped_count + len(output.skipped) <= self._get_skip_budget()

    def _complete_task(self, task: Task, event: TaskEvent, output: tasks.TaskOutput, worker: Worker | None) -> None:
        index = task.id.index
        self._get_task_set(task).complete_task(task, event, output, self._context.now)
        self._join_key_types.add_types(output.join_key_types)
        if task.id.task_type is TaskType.REDUCE:
            self.placement.finish_partition(index)
            return
        self.locality_queue.discard_map(index)
        if worker and isinstance(output, tasks.MapResult):
            previous_digest = self.region_table.digest
            self.region_table.record_map_output(index, worker, output.digest, output.region_sizes)
            if self.region_table.digest != previous_digest:
                self._handle_digest_change()
            if self.maps.is_complete:
                self._maps_completed_at = self._context.now
                self.publisher.publish_updates()

    def _list_obsolete_attempts(self, previous_digest: int | None) -> list[Attempt]:
        if self.region_table.digest == previous_digest:
            return []
        return [attempt for task in self.reduces.tasks for attempt in task.running_attempts][::-1]

    def _handle_digest_change(self) -> None:
        """All maps have completed, or a rerun changed an output. Rerun the reduces that read other map outputs."""
        self._join_key_types.check_joins()
        self._context.should_offer_all_slots = True
        digest = self.region_table.digest
        for task, input_bytes in zip(self.reduces.tasks, self.region_table.partition_bytes.tolist(), strict=True):
            task.input_bytes = input_bytes
            self._failure_tracker.clear_skipped_records(task)
            if task.state is TaskStatus.COMPLETED and self.reduces.outputs[task.id.index].digest != digest:
                self._context.outbox.log_event("warning", "reduce.restarted", job=task.id.job_id, task=str(task.id))
                self._discard_output(task, TaskEvent.INPUT_CHANGED)

    def _mark_outputs_lost(self, map_indexes: Sequence[int], reason: str) -> None:
        for index in map_indexes:
            self.region_table.mark_output_lost(index)
            self.lost_maps[index] = reason

    def _rerun_needed_maps(self) -> None:
        """A rerun is wasted if no reduce task will fetch it, and restarts them all if its output differs."""
        if self.lost_maps and not (self.maps.is_complete and self.placement.is_fetch_complete()):
            self._rerun_lost_maps()

    def _rerun_lost_maps(self) -> None:
        lost_maps, self.lost_maps = self.lost_maps, {}
        for index, reason in lost_maps.items():
            task = self.maps.tasks[index]
            self._context.outbox.log_event("info", "map.lost", job=task.id.job_id, task=str(task.id), reason=reason)
            self._discard_output(task, TaskEvent.OUTPUT_LOST)
            self._failure_tracker.record_infrastructure_retry(task, reason)

    def _discard_output(self, task: Task, event: TaskEvent) -> None:
        self._get_task_set(task).apply_event(task, event)
        self._failure_tracker.record_discarded_output(task)
        self._requeue_task(task)
