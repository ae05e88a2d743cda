"""The cluster's log: bounded ring buffers that clients read by cursor, so that no reader can block a writer."""

import secrets
from array import array
from bisect import bisect_left

import msgspec

from zmr.logs import LOG_LEVELS, LogEvent
from zmr.protocol.client_messages import LogPage, ReadLog

RING_BYTES = 8_000_000
_EVENTS_PER_PAGE = 2000
_decode_event = msgspec.msgpack.Decoder(LogEvent).decode


class _RingBuffer:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._sequences = array("Q")
        self._entries: list[bytes] = []
        self._size_bytes = self._dropped_count = self._first_retained_sequence = 0

    def append(self, sequence: int, entry: bytes) -> None:
        """Add `entry`, and drop the oldest entries beyond the size limit."""
        self._sequences.append(sequence)
        self._entries.append(entry)
        self._size_bytes += len(entry)
        while self._size_bytes > self._max_bytes:
            drop_count = 1 + len(self._entries) // 16  # In batches, since each deletion shifts the remaining entries.
            self._size_bytes -= sum(map(len, self._entries[:drop_count]))
            self._dropped_count += drop_count
            self._first_retained_sequence = self._sequences[drop_count - 1] + 1
            del self._sequences[:drop_count], self._entries[:drop_count]

    def read_entries(self, cursor: int) -> list[tuple[int, bytes]]:
        """Return one page of entries with their sequence numbers, starting at `cursor`."""
        start = bisect_left(self._sequences, cursor)
        page = slice(start, start + _EVENTS_PER_PAGE)
        return list(zip(self._sequences[page], self._entries[page], strict=True))

    def count_dropped(self, cursor: int) -> int:
        """Return an upper bound on the number of dropped entries at or after `cursor`."""
        return min(self._dropped_count, max(0, self._first_retained_sequence - cursor))


class EventLogBuffer:
    """The most recent log events of the master and its workers."""

    def __init__(self, ring_bytes: int = RING_BYTES) -> None:
        # Separate buffers, so that the debug events of a large job never evict a warning.
        self._debug_ring, self._main_ring = _RingBuffer(ring_bytes), _RingBuffer(ring_bytes)
        self._event_count = 0
        self._log_id = secrets.token_hex(8)

    def append(self, event: LogEvent) -> None:
        """Add `event` under the next sequence number."""
        ring = self._debug_ring if event.level == "debug" else self._main_ring
        ring.append(self._event_count, msgspec.msgpack.encode(event))
        self._event_count += 1

    def read_page(self, query: ReadLog) -> LogPage:
        """Return the events that match `query` in the page that starts at its cursor."""
        if query.log_id not in ("", self._log_id):  # The cursor is from the log of an earlier master.
            query = msgspec.structs.replace(query, cursor=0)
        rings = [self._main_ring, self._debug_ring] if query.level == "debug" else [self._main_ring]
        entries = sorted(entry for ring in rings for entry in ring.read_entries(query.cursor))[:_EVENTS_PER_PAGE]
        cursor = entries[-1][0] + 1 if len(entries) == _EVENTS_PER_PAGE else self._event_count
        required_fields = {name: value for name in ("job", "task", "worker") if (value := getattr(query, name))}
        substring = (query.task or query.worker or query.job).encode()  # Avoids decoding events that cannot match.
        threshold = LOG_LEVELS.get(query.level, LOG_LEVELS["info"])
        events = [
            event
            for event in (_decode_event(entry) for _, entry in entries if substring in entry)
            if LOG_LEVELS.get(event.level, 0) <= threshold and required_fields.items() <= event.fields.items()
        ]
        missed_count = sum(ring.count_dropped(query.cursor) - ring.count_dropped(cursor) for ring in rings)
        return LogPage(events, cursor, missed_count, cursor < self._event_count, self._log_id)
