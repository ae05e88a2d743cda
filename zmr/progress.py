"""A shared memory page in which a task reports its progress and its current record to its daemon.

The page outlives the task process, so it identifies the record at which a segfault or an OOM kill occurred.
"""

import mmap
import struct
from collections.abc import Callable

import msgspec

from zmr.model.tasks import BadRecord

SHARED_PAGE_BYTES = 8192
_MAX_LOCATION_CHARS = 2000
_PROGRESS_COUNT = struct.Struct("<Q")
_RECORD_LENGTH = struct.Struct("<H")
_RECORD_OFFSET = _PROGRESS_COUNT.size + _RECORD_LENGTH.size
_INPUT_FRACTION_OFFSET = SHARED_PAGE_BYTES - 1
"""The fraction is one byte, so that the daemon cannot read a partial write."""
_CONSTRUCTION_FLAG_OFFSET, _CLOSE_FLAG_OFFSET = SHARED_PAGE_BYTES - 2, SHARED_PAGE_BYTES - 3
_INPUT_FRACTION_SCALE = 256


class InputProgress:
    """Estimates the fraction of one attempt's input that is processed, with no cost for each record."""

    def __init__(self) -> None:
        self.get_block_fraction: Callable[[], float] = lambda: 0.0
        """Returns the fraction of the current block that is processed."""
        self._block_bounds = 0.0, 0.0

    def start_block(self, end_fraction: float) -> None:
        """Note that the previous block is processed, and that the next one ends at `end_fraction` of the input."""
        start_fraction = self._block_bounds[1]
        self._block_bounds = start_fraction, max(start_fraction, end_fraction)

    def estimate_fraction(self) -> float:
        """Return the fraction, interpolated within the current block. Any thread may call this."""
        start_fraction, end_fraction = self._block_bounds
        return start_fraction + (end_fraction - start_fraction) * self.get_block_fraction()


class ProgressTracker:
    """A view of the page, which holds a progress count, an encoded record with its length, and an input fraction."""

    def __init__(self, descriptor: int = -1) -> None:
        """Map the file `descriptor` of `SHARED_PAGE_BYTES` bytes, or by default anonymous memory."""
        self._page = mmap.mmap(descriptor, SHARED_PAGE_BYTES)
        self._last_callback_value: object = None
        self.progress_callback: Callable[[], object] = lambda: None
        """Returns a value that changes with progress. Set by a hot loop for which `report_progress` is too slow."""
        self.input_progress = InputProgress()

    @property
    def input_fraction(self) -> float:
        """The estimate of `input_progress` at the last poll, which is below 1."""
        return self._page[_INPUT_FRACTION_OFFSET] / _INPUT_FRACTION_SCALE

    @property
    def progress_count(self) -> int:
        """The number of `report_progress` calls."""
        return int(_PROGRESS_COUNT.unpack_from(self._page)[0])

    @property
    def is_constructing(self) -> bool:
        """Whether the task is constructing a user's class, which has a timeout of its own."""
        return bool(self._page[_CONSTRUCTION_FLAG_OFFSET])

    @is_constructing.setter
    def is_constructing(self, value: bool) -> None:
        self._page[_CONSTRUCTION_FLAG_OFFSET] = value

    @property
    def needs_close(self) -> bool:
        """Whether the process has an instance to close before it exits."""
        return bool(self._page[_CLOSE_FLAG_OFFSET])

    @needs_close.setter
    def needs_close(self, value: bool) -> None:
        self._page[_CLOSE_FLAG_OFFSET] = value

    def report_progress(self) -> None:
        """Increment `progress_count`."""
        _PROGRESS_COUNT.pack_into(self._page, 0, self.progress_count + 1)

    def poll_callback(self) -> None:
        """Report progress if `progress_callback` has a new value, and update `input_fraction`. A thread polls this."""
        value = self.progress_callback()
        if value != self._last_callback_value:
            self._last_callback_value = value
            self.report_progress()
        scaled_fraction = round(self.input_progress.estimate_fraction() * _INPUT_FRACTION_SCALE)
        self._page[_INPUT_FRACTION_OFFSET] = min(scaled_fraction, _INPUT_FRACTION_SCALE - 1)

    def reset_callbacks(self) -> None:
        """Release the state of an attempt that has ended."""
        self.progress_callback, self.input_progress = lambda: None, InputProgress()
        self._page[_INPUT_FRACTION_OFFSET] = 0

    def set_current_record(self, record_id: tuple[int, int], location: str) -> None:
        """Store the record that user code is about to process."""
        data = msgspec.msgpack.encode((record_id, location[:_MAX_LOCATION_CHARS]))
        self._page[_PROGRESS_COUNT.size : _RECORD_OFFSET + len(data)] = _RECORD_LENGTH.pack(len(data)) + data

    def clear_current_record(self) -> None:
        """Indicate that user code is not processing a record."""
        _RECORD_LENGTH.pack_into(self._page, _PROGRESS_COUNT.size, 0)

    def get_current_record(self) -> BadRecord | None:
        """Return the stored record, or None if there is none or the process died while storing it."""
        (length,) = _RECORD_LENGTH.unpack_from(self._page, _PROGRESS_COUNT.size)
        data = self._page[_RECORD_OFFSET : _RECORD_OFFSET + length]
        try:
            return BadRecord(*msgspec.msgpack.decode(data, type=tuple[tuple[int, int], str]))
        except msgspec.DecodeError:
            return None

    def close(self) -> None:
        """Unmap the page."""
        self._page.close()
