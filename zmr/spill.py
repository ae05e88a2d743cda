"""A task's memory budgets, and the buffer that spills to its scratch directory when a budget is exceeded."""

import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from isal.isal_zlib import crc32

from zmr.errors import WorkerEnvironmentError, ZmrError

_MIN_MEMORY_BYTES = 64_000
_MAX_BUDGET_BYTES = 2**30 - 1
"""Half of the range of the 32-bit offsets of an Arrow array."""


@dataclass
class TaskScratch:
    """The scratch directory of one task, with its progress and spill counters."""

    directory: str
    progress_count: int = 0
    """Incremented as the engine works, so that the task does not time out."""
    spill_count: int = 0
    sorted_row_count: int = 0
    grouped_row_count: int = 0
    """The rows of a reduce task's input that have been sorted, and those that it has then taken in groups."""
    failure: ZmrError | None = None
    """Recorded because user code may catch and suppress the exception."""

    @contextmanager
    def track_disk_errors(self) -> Iterator[None]:
        """Record an `OSError` in `failure`, and raise it as a `WorkerEnvironmentError`."""
        try:
            yield
        except OSError as error:
            self.failure = WorkerEnvironmentError(f"I/O error in scratch directory {self.directory}: {error}")
            raise self.failure from error

    def get_grouped_fraction(self) -> float:
        """Return the fraction of a reduce task's input that it has taken in groups."""
        return self.grouped_row_count / max(1, self.sorted_row_count)

    def raise_if_failed(self) -> None:
        """Raise the recorded failure, if there is one."""
        if self.failure:
            raise self.failure


def compute_memory_budget(memory_bytes: int, fraction: float) -> int:
    """Return `fraction` of `memory_bytes`, capped so that rows of that total size fit in one Arrow array."""
    return min(int(max(memory_bytes, _MIN_MEMORY_BYTES) * fraction), _MAX_BUDGET_BYTES)


class SpillBuffer:
    """An append-only list of byte strings that spills to an unnamed file when they exceed `max_memory_bytes`."""

    def __init__(self, scratch: TaskScratch, max_memory_bytes: int) -> None:
        self._file: IO[bytes] | None = None
        self._scratch, self._max_memory_bytes = scratch, max_memory_bytes
        self._buffered_items: list[bytes] = []
        self._buffered_bytes = 0
        self._file_offsets = array("q", [0])
        self._checksums = array("I")

    def __len__(self) -> int:
        return len(self._checksums) + len(self._buffered_items)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.read_item, range(len(self)))

    def close(self) -> None:
        """Delete the spill file. Garbage collection also does this."""
        if self._file:
            self._file.close()

    __del__ = close

    def append(self, data: bytes) -> None:
        """Append `data` as one item."""
        self._buffered_items.append(data)
        self._buffered_bytes += len(data)
        if self._buffered_bytes > self._max_memory_bytes:
            self._spill_items()

    def append_to_file(self, buffers: Iterable[bytes]) -> None:
        """Append the concatenation of `buffers` as one item on disk, without joining them in memory."""
        self._spill_items(buffers)

    def _spill_items(self, *new_items: Iterable[bytes]) -> None:
        with self._scratch.track_disk_errors():
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._scratch.directory)  # noqa: SIM115
            for buffers in (*zip(self._buffered_items), *new_items):
                end_offset, checksum = self._file_offsets[-1], 0
                for data in buffers:
                    unwritten = memoryview(data)
                    while unwritten:
                        unwritten = unwritten[self._file.write(unwritten) :]
                    end_offset, checksum = end_offset + len(data), crc32(data, checksum)
                self._file_offsets.append(end_offset)
                self._checksums.append(checksum)
        self._buffered_items, self._buffered_bytes = [], 0
        self._scratch.spill_count += 1

    def read_item(self, index: int) -> bytes:
        """Return the item at `index`, verifying its checksum if it is on disk."""
        if index >= len(self._checksums):
            return self._buffered_items[index - len(self._checksums)]
        data = bytes(self.read_slice(index, 0, self._file_offsets[index + 1] - self._file_offsets[index]))
        with self._scratch.track_disk_errors():
            if crc32(data) != self._checksums[index]:
                raise OSError(f"checksum mismatch in item {index} of a spill file")
        return data

    def read_slice(self, index: int, start: int, end: int) -> bytes | memoryview:
        """Return bytes `start:end` of the item at `index` unverified, for data that has its own checksums."""
        if self._file is None or index >= len(self._checksums):
            return memoryview(self.read_item(index))[start:end]
        with self._scratch.track_disk_errors():
            data = os.pread(self._file.fileno(), end - start, self._file_offsets[index] + start)
            if len(data) < end - start:
                raise OSError(f"a spill file is truncated in item {index}")
        return data
