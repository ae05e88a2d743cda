"""The rows of the master's tables (workers, tasks and attempts), and every legal transition of a task's state."""

from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

from msgspec import Struct

from zmr.model.ids import AttemptId, TaskId
from zmr.model.tasks import AttemptStatus
from zmr.protocol.worker_messages import RegisterWorker


class SlotType(IntEnum):
    """A worker has `RegisterWorker.slots` slots of each type."""

    MAP = 0
    REDUCE = 1


class TaskStatus(StrEnum):
    """The state of a task."""

    IDLE = "idle"
    RUNNING = "running"
    COMPLETED = "completed"


class TaskEvent(StrEnum):
    """The cause of a transition between two `TaskStatus` values. The values label the diagram in the manual."""

    ASSIGNED = "assigned"
    BACKUP_ASSIGNED = "backup assigned"
    SUCCEEDED = "an attempt succeeds"
    ALL_ATTEMPTS_FAILED = "its last attempt fails or is lost"
    RECOVERED = "--resume finds its output"
    OUTPUT_LOST = "map output lost"
    INPUT_CHANGED = "a re-run map differs"


TRANSITIONS = {
    (TaskStatus.IDLE, TaskEvent.ASSIGNED): TaskStatus.RUNNING,
    (TaskStatus.IDLE, TaskEvent.RECOVERED): TaskStatus.COMPLETED,
    (TaskStatus.RUNNING, TaskEvent.BACKUP_ASSIGNED): TaskStatus.RUNNING,
    (TaskStatus.RUNNING, TaskEvent.SUCCEEDED): TaskStatus.COMPLETED,
    (TaskStatus.RUNNING, TaskEvent.ALL_ATTEMPTS_FAILED): TaskStatus.IDLE,
    (TaskStatus.COMPLETED, TaskEvent.OUTPUT_LOST): TaskStatus.IDLE,
    (TaskStatus.COMPLETED, TaskEvent.INPUT_CHANGED): TaskStatus.IDLE,
}


@dataclass(slots=True, eq=False)
class Worker:
    """The master's record of one worker."""

    id: str
    registration: RegisterWorker
    host_names: tuple[str, ...]
    """The names and the address by which a storage system may identify the worker's host."""
    last_heartbeat_uptime: float
    attempts: dict[AttemptId, Attempt] = field(default_factory=dict)
    busy_slots: list[int] = field(default_factory=lambda: [0, 0])
    """The number of running attempts, by `SlotType`."""
    assigned_partition_count: int = 0
    """The number of unfinished partitions in the worker's fetch groups."""
    is_draining: bool = False
    is_alive: bool = True

    def count_free_slots(self, slot_type: SlotType) -> int:
        """Return the number of free slots of `slot_type`."""
        return self.registration.slot_count - self.busy_slots[slot_type]


class Task(Struct, eq=False, gc=False):
    """One task. Tasks and attempts have `gc=False`: collecting a large job would pause the master for 0.2 s."""

    id: TaskId
    input_bytes: int = 0
    state: TaskStatus = TaskStatus.IDLE
    attempts: tuple[Attempt, ...] = ()

    @property
    def running_attempts(self) -> list[Attempt]:
        """The attempts that have not finished."""
        return [attempt for attempt in self.attempts if attempt.status is None]

    def apply_event(self, event: TaskEvent) -> None:
        """Change `state` according to `TRANSITIONS`. Raise `KeyError` if `event` is illegal in the current state."""
        self.state = TRANSITIONS[self.state, event]

    def is_running_on(self, worker: Worker) -> bool:
        """Return whether an attempt is running on `worker`."""
        return any(attempt.worker is worker for attempt in self.running_attempts)


class Attempt(Struct, eq=False, gc=False):
    """One execution of a task on a worker. `status` is None while it runs."""

    task: Task
    number: int
    worker: Worker
    slot_type: SlotType
    is_backup: bool
    started_at: float
    finished_at: float = 0.0
    status: AttemptStatus | None = None

    @property
    def id(self) -> AttemptId:
        """The id that messages use for this attempt."""
        return AttemptId(self.task.id, self.number)
