"""The states of a stage whose upstream stages are complete, and every legal transition between them."""

from enum import Enum, auto


class StageStatus(Enum):
    """What a stage is running or waiting for."""

    PLANNING = auto()
    SAMPLING = auto()
    WAITING_FOR_MEMORY = auto()
    """Its region table must fit in `region-memory`, together with those of the job's running stages."""
    RUNNING = auto()
    WAITING_FOR_CHECKPOINT = auto()
    """A job runs one checkpoint task at a time, so that each knows which other stages are durably complete."""
    CHECKPOINTING = auto()
    COMPLETE = auto()


class StageEvent(Enum):
    """The cause of a transition between two `StageStatus` values."""

    SAMPLE_REQUIRED = auto()
    PLAN_READY = auto()
    MEMORY_AVAILABLE = auto()
    TASKS_COMPLETED = auto()
    CHECKPOINT_STARTED = auto()
    CHECKPOINT_STORED = auto()
    CHECKPOINT_OMITTED = auto()
    """No other stage remains, so the job commit stores the summary."""


STAGE_TRANSITIONS = {
    (StageStatus.PLANNING, StageEvent.SAMPLE_REQUIRED): StageStatus.SAMPLING,
    (StageStatus.PLANNING, StageEvent.PLAN_READY): StageStatus.WAITING_FOR_MEMORY,
    (StageStatus.SAMPLING, StageEvent.PLAN_READY): StageStatus.WAITING_FOR_MEMORY,
    (StageStatus.WAITING_FOR_MEMORY, StageEvent.MEMORY_AVAILABLE): StageStatus.RUNNING,
    (StageStatus.RUNNING, StageEvent.TASKS_COMPLETED): StageStatus.WAITING_FOR_CHECKPOINT,
    (StageStatus.WAITING_FOR_CHECKPOINT, StageEvent.CHECKPOINT_STARTED): StageStatus.CHECKPOINTING,
    (StageStatus.WAITING_FOR_CHECKPOINT, StageEvent.CHECKPOINT_OMITTED): StageStatus.COMPLETE,
    (StageStatus.CHECKPOINTING, StageEvent.CHECKPOINT_STORED): StageStatus.COMPLETE,
}
