"""The API that user code calls inside a task, and the per-process state behind it."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from zmr.errors import UsageError
from zmr.model.limits import DEFAULT_MEMORY_BYTES

_TASK_MARKER = "_ZMR_IN_TASK"
"""Inherited by every process that a task starts, whose counts could not reach the task."""


class Position(NamedTuple):
    """The position of a record in its input file."""

    path: str
    offset: int
    """The offset of the record's first byte after decompression, or its index in a format without byte offsets."""


def _raise_outside_map() -> Position:
    raise UsageError("zmr.position() works only inside a map function. In a dataset, it must directly follow read_*")


def _get_initial_count() -> int:
    """Return 0 for a new counter of a process that runs no task. Raise if a task started this process."""
    in_task = _TASK_MARKER in os.environ
    if "multiprocessing.process" in sys.modules:
        in_task = _get_multiprocessing_config().get(_TASK_MARKER, in_task)
    if in_task:
        raise UsageError(
            "zmr.count() in a process that a task has started would be lost: return the number to the task"
        )
    return 0


def _get_multiprocessing_config() -> dict[str, bool]:
    """Return the settings that multiprocessing copies to each new process.

    The children of its fork server get the environment that the server started with, which may be out of date.
    """
    from multiprocessing import current_process

    return current_process()._config  # type: ignore[attr-defined, no-any-return]


class TaskState:
    """The task that this process runs. The engine resets it for each attempt."""

    def __init__(self) -> None:
        self.submitter_directory = ""
        """The base of the relative paths in a job file."""
        self.reset_attempt_state()
        self.detach_counters()

    def reset_attempt_state(self, memory_bytes: int = DEFAULT_MEMORY_BYTES) -> None:
        """Start a new attempt, with empty counters and a memory limit of `memory_bytes`."""
        self.memory_bytes = memory_bytes
        # With a factory in C, the GIL makes `+=` atomic, so a task's threads need no lock on this per-record path.
        self.counters: defaultdict[str, int | float] = defaultdict(int)
        self.engine_counters: defaultdict[str, int] = defaultdict(int)
        self.read_fraction: float | None = None
        """The fraction of its file range that a reader has yielded, if the stream position does not show it."""
        self.position: Callable[[], Position] = _raise_outside_map

    def detach_counters(self) -> None:
        """Replace `counters` with counters that belong to no task."""
        self.counters = defaultdict(_get_initial_count)


current_task = TaskState()
call_counters: ContextVar[dict[str, int | float]] = ContextVar("call_counters")
"""The counters of a call that runs concurrently with others."""
_task_scope = ContextVar("task_scope", default=False)
os.register_at_fork(after_in_child=current_task.detach_counters)


@contextlib.contextmanager
def enter_task_scope() -> Iterator[None]:
    """Mark this process as one that runs tasks. On exit, restore `current_task`, which may be an enclosing task's."""
    saved_state, was_marked = dict(vars(current_task)), _TASK_MARKER in os.environ
    config = _get_multiprocessing_config()
    os.environ[_TASK_MARKER], config[_TASK_MARKER] = "1", True
    current_task.reset_attempt_state()
    try:
        with _task_scope.set(True):
            yield
    finally:
        vars(current_task).update(saved_state)
        config[_TASK_MARKER] = was_marked
        if not was_marked:
            os.environ.pop(_TASK_MARKER, None)


def is_inside_task() -> bool:
    """Return whether the caller is a job's code that a task runs or loads."""
    return _task_scope.get()


def count(name: str, n: int | float = 1) -> None:
    """Add `n` to the job counter `name`. Retried attempts count once, and skipped records do not count."""
    call_counters.get(current_task.counters)[name] += n


def position() -> Position:
    """Return the file and offset of the record that map is processing."""
    return current_task.position()
