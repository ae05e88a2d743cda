"""The states of a job, and every legal transition between them. `stage_state` has those of a stage."""

from enum import Enum, auto

from zmr.model.ids import TaskType


class JobStatus(Enum):
    """What a job is running. A state that runs a control task has the task type as its value."""

    PLANNING = TaskType.PLAN
    RUNNING_STAGES = "stages"
    COMMITTING = TaskType.COMMIT
    CLEANING_UP = TaskType.CLEANUP
    FINISHED = "finished"


class JobEvent(Enum):
    """The cause of a transition between two `JobStatus` values."""

    GRAPH_READY = auto()
    ALL_STAGES_COMPLETED = auto()
    COMMITTED = auto()
    STOPPED = auto()
    """The job failed or was cancelled, and may have written to its output directory."""
    STOPPED_WITHOUT_CLEANUP = auto()
    CLEANUP_ENDED = auto()


_ACTIVE_STATES = (JobStatus.PLANNING, JobStatus.RUNNING_STAGES, JobStatus.COMMITTING)

JOB_TRANSITIONS = {
    (JobStatus.PLANNING, JobEvent.GRAPH_READY): JobStatus.RUNNING_STAGES,
    # With `--resume`, the first plan task may report that an earlier run committed the output.
    (JobStatus.PLANNING, JobEvent.COMMITTED): JobStatus.FINISHED,
    (JobStatus.RUNNING_STAGES, JobEvent.ALL_STAGES_COMPLETED): JobStatus.COMMITTING,
    (JobStatus.COMMITTING, JobEvent.COMMITTED): JobStatus.FINISHED,
    **{(state, JobEvent.STOPPED): JobStatus.CLEANING_UP for state in _ACTIVE_STATES},
    **{(state, JobEvent.STOPPED_WITHOUT_CLEANUP): JobStatus.FINISHED for state in _ACTIVE_STATES},
    (JobStatus.CLEANING_UP, JobEvent.CLEANUP_ENDED): JobStatus.FINISHED,
}
