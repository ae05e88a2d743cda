"""The stages of one job. Each starts once its upstream stages are durably complete, and follows `stage_state`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from zmr.master.attempts import AttemptTracker
from zmr.master.context import MasterContext
from zmr.master.limited_stage_run import LimitedStageRun
from zmr.master.open_stages import OpenStages
from zmr.master.stage_order import StageOrder
from zmr.master.stage_run import StageEnvironment, StageRun
from zmr.master.stage_state import STAGE_TRANSITIONS, StageEvent, StageStatus
from zmr.master.task_failures import FailureTracker, JobAbortError, format_skip_limit_error
from zmr.master.task_source import ControlTask, TaskSource, build_plan_task_spec
from zmr.master.task_state import Attempt, SlotType, Task, Worker
from zmr.model import tasks
from zmr.model.ids import TaskId, TaskType
from zmr.model.jobs import JobSpec, format_file_limit_error
from zmr.model.stages import StagePlan

MAX_ACTIVE_STAGES = 16
"""For each job. The master visits every active stage after each event."""


@dataclass(slots=True, eq=False)
class _ActiveStage:
    index: int
    status: StageStatus = StageStatus.PLANNING
    task_source: TaskSource = field(default_factory=TaskSource)
    plan_result: tasks.PlanResult | None = None
    """Held only until the stage runs."""

    @property
    def plan(self) -> StagePlan:
        """The plan in `plan_result`."""
        assert self.plan_result and self.plan_result.plan
        return self.plan_result.plan


class StageGraph(TaskSource):
    """Schedules the stages of a job, and passes each event of a task to the `TaskSource` of its stage."""

    def __init__(
        self,
        context: MasterContext,
        spec: JobSpec,
        tracker: FailureTracker,
        attempts: AttemptTracker,
        open_stages: OpenStages,
        graph: tasks.JobGraph,
    ) -> None:
        self._context, self._spec, self._failure_tracker = context, spec, tracker
        self._attempts, self._open_stages = attempts, open_stages
        self._environment = StageEnvironment(context, tracker, spec, self._get_skip_budget)
        self.nodes = graph.stages
        self.summaries = dict(graph.completed_stages)
        """By stage index, for the stages whose tasks are complete."""
        self.stage_runs: dict[int, StageRun] = {}
        """By stage index, for the stages that are running their map and reduce tasks."""
        self._order = StageOrder(graph.stages, graph.completed_stages)
        self._active_stages: dict[int, _ActiveStage] = {}
        """By stage index, in order of priority."""
        self._completed_skip_count = sum(len(summary.skipped) for summary in self.summaries.values())
        self._has_pending_transitions = True

    @property
    def is_complete(self) -> bool:
        """Whether only the job commit remains."""
        return not self._active_stages and self._order.is_complete

    @property
    def has_outputs(self) -> bool:
        """Whether any task has produced output that `--resume` could use."""
        return bool(self.summaries) or any(stage_run.has_outputs for stage_run in self.stage_runs.values())

    @property
    def phase(self) -> str:
        """The value of `Report.phase`: that of the oldest running stage, or else "sample" or "plan"."""
        if stage_run := next(iter(self.stage_runs.values()), None):
            return stage_run.phase
        return str(TaskType.SAMPLE if self._find_stage(StageStatus.SAMPLING) else TaskType.PLAN)

    def start_first_stage(self, result: tasks.PlanResult) -> None:
        """Continue from `result` of the job's first plan task, which also plans stage 0 unless that is complete."""
        if result.plan:
            self._order.remove_ready_stage(0)
            stage = self._active_stages[0] = _ActiveStage(0)
            self._handle_plan(stage, result)
            self._start_planned_stages()

    def build_summaries(self) -> dict[int, tasks.StageSummary]:
        """Return the summary of each completed or running stage, by index."""
        return self.summaries | {index: stage_run.build_summary() for index, stage_run in self.stage_runs.items()}

    def advance_state(self) -> None:
        """After an event: end the stages that are complete, and start those that can start."""
        while True:
            for index, stage_run in tuple(self.stage_runs.items()):
                if stage_run.is_complete:
                    self._apply_event(self._active_stages[index], StageEvent.TASKS_COMPLETED)
                else:
                    stage_run.advance_state()
            if not self._has_pending_transitions:
                return
            self._has_pending_transitions = False
            self._check_skip_limit()
            self._start_checkpoint()
            self._start_planned_stages()
            self._plan_ready_stages()

    def has_work(self, slot_type: SlotType) -> bool:
        """Return whether a task of any stage is waiting for a slot of `slot_type`."""
        for stage in self._active_stages.values():  # noqa: SIM110 - Twice as fast as `any`, and called for each event.
            if stage.task_source.has_work(slot_type):
                return True
        return False

    def pop_task(self, worker: Worker, slot_type: SlotType) -> Task | None:
        """Dequeue a task of the first stage that has one for `worker`."""
        for stage in self._active_stages.values():
            if stage.task_source.has_work(slot_type) and (task := stage.task_source.pop_task(worker, slot_type)):
                return task
        return None

    def build_task_spec(self, task: Task) -> tasks.TaskSpec:
        """Return the payload of an assignment of `task`."""
        return self._get_source(task).build_task_spec(task)

    def is_valid_result(self, task: Task, result: tasks.TaskResult | None) -> bool:
        """Return whether `result` has the type and the contents that `task` must produce."""
        return self._get_source(task).is_valid_result(task, result)

    def record_launch(self, attempt: Attempt) -> None:
        """Mark the task of `attempt` as running."""
        self._get_source(attempt.task).record_launch(attempt)

    def record_success(self, attempt: Attempt, result: tasks.TaskResult) -> list[Attempt]:
        """Complete the task of `attempt`. Return the running attempts that `result` makes obsolete."""
        stage = self._active_stages[attempt.task.id.stage_index]
        obsolete_attempts = stage.task_source.record_success(attempt, result)
        if stage.status is StageStatus.RUNNING:
            self._check_skip_limit()
        elif isinstance(result, tasks.PlanResult):
            self._handle_plan(stage, result)
        elif stage.status is StageStatus.SAMPLING:
            self._apply_event(stage, StageEvent.PLAN_READY)
        elif stage.status is StageStatus.CHECKPOINTING:
            self._apply_event(stage, StageEvent.CHECKPOINT_STORED)
            # Until the summary is stored, a resumed job needs the map output to reuse the stage's reduces.
            self._open_stages.close_stage(stage.index, keep_map_output=False)
        return obsolete_attempts

    def record_failure(self, attempt: Attempt) -> None:
        """Requeue the task of `attempt`, unless another attempt of it is running."""
        self._get_source(attempt.task).record_failure(attempt)

    def defer_error(self, task: Task, error: JobAbortError) -> bool:
        """Return whether the stage of `task` may complete without it."""
        return self._get_source(task).defer_error(task, error)

    def evict_workers(self, workers: Iterable[Worker]) -> None:
        """Unassign the partitions of `workers` in every stage."""
        for worker in workers:
            for stage_run in self.stage_runs.values():
                stage_run.placement.evict_worker(worker)

    def handle_worker_loss(self, worker: Worker) -> None:
        """Rerun the map tasks whose output was on `worker`."""
        for stage_run in self.stage_runs.values():
            stage_run.handle_worker_loss(worker)

    def handle_tick(self) -> None:
        """Run the periodic checks of the running stages."""
        for stage_run in self.stage_runs.values():
            stage_run.handle_tick()

    def release_resources(self) -> None:
        """Close the fetch groups of the running stages."""
        while self.stage_runs:
            self.stage_runs.popitem()[1].release_resources()
        self._active_stages.clear()

    def _get_source(self, task: Task) -> TaskSource:
        return self._active_stages[task.id.stage_index].task_source

    def _find_stage(self, status: StageStatus) -> _ActiveStage | None:
        return next((stage for stage in self._active_stages.values() if stage.status is status), None)

    def _apply_event(self, stage: _ActiveStage, event: StageEvent) -> None:
        """Enter the state that `event` leads to, and create the tasks of that state."""
        stage.status, stage.task_source = STAGE_TRANSITIONS[stage.status, event], TaskSource()
        self._has_pending_transitions = self._context.should_offer_all_slots = True
        match stage.status:
            case StageStatus.SAMPLING:
                self._create_control_task(stage, TaskType.SAMPLE, partial(tasks.SampleTaskSpec, stage.plan.stage))
            case StageStatus.RUNNING:
                self._start_run(stage)
            case StageStatus.WAITING_FOR_CHECKPOINT:
                self._finish_run(stage.index)
            case StageStatus.CHECKPOINTING:
                fields = self.summaries[stage.index], self._order.list_obsolete_stages(stage.index)
                self._create_control_task(stage, TaskType.CHECKPOINT, partial(tasks.CheckpointTaskSpec, *fields))
            case StageStatus.COMPLETE:
                del self._active_stages[stage.index]
                self._order.complete_stage(stage.index)

    def _create_control_task(
        self, stage: _ActiveStage, task_type: TaskType, build_spec: Callable[[], tasks.TaskSpec]
    ) -> None:
        task_id = TaskId(self._spec.id, stage.index, task_type, 0)
        stage.task_source = ControlTask(task_id, self._failure_tracker, build_spec)

    def _plan_ready_stages(self) -> None:
        # A plan takes more memory than a running stage, so none is added while another waits.
        while len(self._active_stages) < MAX_ACTIVE_STAGES and not self._find_stage(StageStatus.WAITING_FOR_MEMORY):
            if (index := self._order.pop_ready_stage()) is None:
                return
            stage = self._active_stages[index] = _ActiveStage(index)
            upstream = {other: self.summaries[other] for other in self.nodes[index].upstream_stages}
            build_spec = partial(build_plan_task_spec, self._context, self._failure_tracker, upstream)
            self._create_control_task(stage, TaskType.PLAN, build_spec)
            indexes = sorted(self._active_stages, key=self._order.get_priority)
            self._active_stages = {other: self._active_stages[other] for other in indexes}
            self._context.should_offer_all_slots = True

    def _handle_plan(self, stage: _ActiveStage, result: tasks.PlanResult) -> None:
        stage.plan_result = result
        should_sample = stage.plan.needs_sampling and not self._spec.dry_run
        self._apply_event(stage, StageEvent.SAMPLE_REQUIRED if should_sample else StageEvent.PLAN_READY)

    def _start_planned_stages(self) -> None:
        while stage := self._find_stage(StageStatus.WAITING_FOR_MEMORY):
            used_bytes = sum(stage_run.stage.region_count for stage_run in self.stage_runs.values())
            if used_bytes and used_bytes + stage.plan.stage.region_count > self._context.settings.region_table_bytes:
                return
            self._apply_event(stage, StageEvent.MEMORY_AVAILABLE)

    def _start_run(self, stage: _ActiveStage) -> None:
        assert stage.plan_result
        run_class = StageRun if stage.plan.record_limit is None else LimitedStageRun
        stage_run = run_class(self._environment, stage.index, stage.plan_result)
        stage.task_source = self.stage_runs[stage.index] = stage_run
        stage.plan_result = None
        if not self._spec.dry_run:
            self._open_stages.open_stage(stage.index, stage_run.stage.fingerprint)
            stage_run.recovery.request_map_outputs()

    def _finish_run(self, index: int) -> None:
        attempts = [attempt for attempt in self._attempts.running if attempt.task.id.stage_index == index]
        self._attempts.kill_attempts(attempts, "the stage is complete")
        self.stage_runs[index].release_resources()
        summary = self.summaries[index] = self.stage_runs[index].finish_stage()
        self._completed_skip_count += len(summary.skipped)
        del self.stage_runs[index]

    def _start_checkpoint(self) -> None:
        while not self._find_stage(StageStatus.CHECKPOINTING):
            if not (stage := self._find_stage(StageStatus.WAITING_FOR_CHECKPOINT)):
                return
            is_commit_next = len(self.summaries) == len(self.nodes)
            self._apply_event(stage, StageEvent.CHECKPOINT_OMITTED if is_commit_next else StageEvent.CHECKPOINT_STARTED)

    def _get_skip_budget(self, excluded_index: int | None = None) -> int:
        """Return the skip limit, less the skips of all stages but `excluded_index`, including those of earlier runs."""
        budget = self._spec.skip_bad_records + self._spec.skip_bad_files - self._completed_skip_count
        for index, stage_run in self.stage_runs.items():
            if index != excluded_index:
                budget -= stage_run.skipped_record_count
        return budget

    def _check_skip_limit(self) -> None:
        if self._get_skip_budget() < 0:
            records = [record for summary in self.summaries.values() for record in summary.skipped]
            records += [record for stage_run in self.stage_runs.values() for record in stage_run.list_skipped_records()]
            detail = f"Completed tasks have skipped {len(records)}, including {records[-1].where}: {records[-1].cause}"
            summary = format_skip_limit_error(self._spec.skip_bad_records)
            if sum(record.is_file for record in records) > self._spec.skip_bad_files:
                summary = format_file_limit_error(self._spec.skip_bad_files)
            raise JobAbortError(f"{summary}. {detail}")
