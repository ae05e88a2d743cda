"""The captured stdout and stderr of attempts: one file of bounded size for each, of which the newest are retained."""

import contextlib
import hashlib
from collections import deque
from pathlib import Path

from zmr.logs import escape_unprintable
from zmr.model.ids import AttemptId

MAX_HEAD_BYTES = 256_000
"""A log file has at most this many bytes from the start of the output, and `TAIL_BYTES` from its end."""
TAIL_BYTES = 4_000
MAX_FILES = 400


class TaskLog:
    """The output of one attempt. Most attempts print nothing, so the file is created by the first write."""

    def __init__(self, directory: Path, attempt: AttemptId | str) -> None:
        self._directory, self._attempt, self._tail = directory, attempt, b""
        self.size_bytes = 0

    @property
    def path(self) -> Path:
        """The path of the log file."""
        return self._directory / f"printed-{hashlib.sha256(str(self._attempt).encode()).hexdigest()[:16]}"

    @property
    def tail(self) -> str:
        """The last `TAIL_BYTES` of the output, as printable text."""
        return escape_unprintable(self._tail.decode(errors="replace"))

    def append_output(self, data: bytes) -> None:
        """Add `data` to the log."""
        self._write_data(data[: max(0, MAX_HEAD_BYTES - self.size_bytes)])
        self.size_bytes += len(data)
        self._tail = (self._tail + data)[-TAIL_BYTES:]

    def close(self) -> None:
        """Write the tail of an output that exceeds `MAX_HEAD_BYTES`."""
        if (excess_bytes := self.size_bytes - MAX_HEAD_BYTES) > 0:
            marker = b"\n[%d bytes cut]\n" % (excess_bytes - TAIL_BYTES) if excess_bytes > TAIL_BYTES else b""
            self._write_data(marker + self._tail[-excess_bytes:])

    def _write_data(self, data: bytes) -> None:
        if data:
            with contextlib.suppress(OSError), self.path.open("ab") as file:  # A full disk must not fail a task.
                file.write(data)


class TaskLogStore:
    """The newest `MAX_FILES` task logs of a worker, in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._retained_paths: deque[Path] = deque()

    def retain_log(self, task_log: TaskLog) -> bool:
        """Close `task_log`, and delete the oldest log if there are too many. Return False if `task_log` is empty."""
        if not task_log.size_bytes:
            return False
        task_log.close()
        self._retained_paths.append(task_log.path)
        if len(self._retained_paths) > MAX_FILES:
            self._retained_paths.popleft().unlink(missing_ok=True)
        return True

    def read_log(self, attempt_name: str) -> str | None:
        """Return the log of an attempt as printable text, or None if it has no file."""
        try:
            return escape_unprintable(TaskLog(self._directory, attempt_name).path.read_bytes().decode(errors="replace"))
        except OSError:
            return None
