"""Buffers a sink's records in a fraction of the task's memory, and returns them by group."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from zmr.formats.streams import BLOCK_BYTES
from zmr.serialization.pickles import join_pickles, load_pickles, make_serializer
from zmr.spill import SpillBuffer, TaskScratch, compute_memory_budget
from zmr.task_context import current_task

_MEMORY_FRACTION = 1 / 32
"""The budget of the open blocks, and also of the finished blocks that are in memory."""


@dataclass(slots=True)
class _OpenBlock:
    record_count: int = 0
    data: bytearray = field(default_factory=bytearray)


class RecordSpillBuffer:
    """Pickles each group's records into blocks of a `SpillBuffer`."""

    def __init__(self) -> None:
        self._serialize = make_serializer()
        self._max_open_bytes = compute_memory_budget(current_task.memory_bytes, _MEMORY_FRACTION)
        self._spill_buffer = SpillBuffer(TaskScratch(tempfile.gettempdir()), self._max_open_bytes)
        self._open_blocks: defaultdict[Hashable, _OpenBlock] = defaultdict(_OpenBlock)
        self._open_bytes = 0
        self._finished_blocks: defaultdict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        """By group, each block's index in the spill buffer and its record count."""

    def add_record(self, record: Any, group: Hashable = None) -> None:
        """Append a snapshot of `record` to `group`."""
        data = join_pickles([self._serialize(record)])
        block = self._open_blocks[group]
        block.record_count += 1
        block.data += data
        self._open_bytes += len(data)
        if len(block.data) > BLOCK_BYTES:
            self._finish_block(group)
        elif self._open_bytes > self._max_open_bytes:
            for open_group in list(self._open_blocks):
                self._finish_block(open_group)

    def iter_records(self, group: Hashable = None) -> Iterator[Any]:
        """Remove and yield the records of `group`, in insertion order."""
        for index, record_count in self._finished_blocks.pop(group, ()):
            yield from load_pickles(self._spill_buffer.read_item(index), record_count)
        if block := self._open_blocks.pop(group, None):
            yield from load_pickles(bytes(block.data), block.record_count)

    def close(self) -> None:
        """Delete the spill file."""
        self._spill_buffer.close()

    def _finish_block(self, group: Hashable) -> None:
        block = self._open_blocks.pop(group)
        self._open_bytes -= len(block.data)
        self._finished_blocks[group].append((len(self._spill_buffer), block.record_count))
        self._spill_buffer.append(bytes(block.data))
