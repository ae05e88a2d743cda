"""Identifiers of tasks and attempts."""

from enum import StrEnum

from msgspec import Struct


class TaskType(StrEnum):
    """The type of a task. The values appear in task names."""

    PLAN = "plan"
    SAMPLE = "sample"
    MAP = "map"
    REDUCE = "reduce"
    CHECKPOINT = "checkpoint"
    COMMIT = "publish"
    CLEANUP = "cleanup"


class TaskId(Struct, frozen=True, array_like=True, gc=False):
    """Identifies a task across all jobs."""

    job_id: str
    stage_index: int
    task_type: TaskType
    index: int

    def __str__(self) -> str:
        """Return the task's name within its job, as in `map-0-17`."""
        return f"{self.task_type}-{self.stage_index}-{self.index}"

    @property
    def is_first_plan(self) -> bool:
        """Whether this is the job's first task, which acquires the output lease and returns the stage graph."""
        return self.task_type is TaskType.PLAN and not self.stage_index


def format_attempt_name(job_id: object, task_name: object, attempt_number: object) -> str:
    """Return the name of an attempt, which is unique across jobs."""
    return f"{job_id}.{task_name}.{attempt_number}"


class AttemptId(Struct, frozen=True, array_like=True, gc=False):
    """Identifies one execution of a task."""

    task_id: TaskId
    number: int

    def __str__(self) -> str:
        return format_attempt_name(self.task_id.job_id, self.task_id, self.number)
