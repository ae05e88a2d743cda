"""Decides what one fetch group fetches, from which source, and when. The caller does the I/O of each `PendingFetch`.

A fetch is queued as soon as a source has enough pending bytes. Small regions would cause too many requests that way,
so they wait for the source's one fetch round, late in the map phase, and for the end of that phase. This takes two
requests for each pair of workers.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from zmr.mapoutput import segments
from zmr.mapoutput.region_file import SIZE_BY_CODE
from zmr.protocol import worker_messages as messages
from zmr.protocol.shuffle_messages import FetchRequest
from zmr.protocol.worker_messages import CREDIT_BYTES, FetchErrorType, FetchFailed, OpenFetchGroup
from zmr.worker.fetch_state import CORRUPT, LOCAL_OFFSET, PENDING, QUEUED, FetchState, MapIndexes

MAX_FETCHES_IN_FLIGHT = 16
MAX_MAPS_PER_FETCH = 4096
RETRY_DELAY_SECONDS = 1.0
FETCH_ROUND_COUNT = 16
FIRST_ROUND_PROGRESS, LAST_ROUND_PROGRESS = 0.75, 0.97
"""The fetch rounds are spread between these fractions of completed map tasks."""
_SMALL_REGION_BYTES = 2000


@dataclass(frozen=True, slots=True)
class FetchPolicy:
    """The thresholds for batching fetches."""

    batch_bytes: int = CREDIT_BYTES
    min_regions_to_copy: int = 4
    """A local map output with this many small regions is fetched too, so that each reducer need not open its file."""


@dataclass(slots=True, eq=False)
class PendingFetch:
    """A queued or running fetch of several map outputs from one source."""

    source_id: int
    address: str
    map_indexes: MapIndexes
    attempts: NDArray[np.uint16]
    digests: NDArray[np.uint64]
    skip_bytes: int = 0
    base_offset: int = 0
    """The offset, in the fetched data file, of the partial segment that continues at `skip_bytes`."""

    def build_request(self, request_id: int, spec: OpenFetchGroup) -> FetchRequest:
        """Return the message to send to the source."""
        indexes, digests = self.map_indexes.astype("<u4").tobytes(), self.digests.astype("<u8").tobytes()
        fingerprint = spec.stage.fingerprint
        return FetchRequest(request_id, fingerprint, spec.partitions, indexes, digests, self.skip_bytes, CREDIT_BYTES)

    def retain_maps(self, selection: slice | NDArray[np.bool_]) -> None:
        """Remove the maps that are not in `selection`."""
        self.map_indexes = self.map_indexes[selection]
        self.attempts = self.attempts[selection]
        self.digests = self.digests[selection]


class FetchScheduler:
    """Batches, limits and retries the fetches of one fetch group, and records their results in `state`."""

    def __init__(self, spec: OpenFetchGroup, worker_id: str, rack: str, policy: FetchPolicy = FetchPolicy()) -> None:
        self.spec = spec
        self.state = FetchState(spec)
        self.metrics = messages.FetchMetrics()
        self.seen_sequence = 0
        self._worker_id, self._rack, self._policy = worker_id, rack, policy
        self._local_source_id: int | None = None
        self._pending_bytes_by_source = np.zeros(0)
        self._had_round_by_source = np.zeros(0, bool)
        self._started_round_count = 0
        self._queue: deque[PendingFetch] = deque()
        self._in_flight: set[PendingFetch] = set()
        self._retries: list[tuple[float, PendingFetch]] = []
        self._failure_counts: dict[int, int] = {}

    @property
    def digest(self) -> int | None:
        """The combined digest of all map outputs, or None while any is missing."""
        return self.state.digest

    def apply_update(self, update: messages.RegionUpdate) -> bool:
        """Apply `update` if it is next in sequence. Return whether to request missed updates from the master."""
        if not (update.since <= self.seen_sequence < update.until and self.state.is_valid_update(update)):
            return self.seen_sequence < update.since
        self.seen_sequence = update.until
        indexes = self.state.apply_update(update)
        if update.sources:
            self._add_sources(update.sources)
        self._schedule_maps(indexes)
        return self.seen_sequence < update.latest

    def iter_due_fetches(self, now: float) -> Iterator[PendingFetch]:
        """Yield the fetches to start at time `now`, and count them as in flight."""
        if self._retries:
            self._queue.extend(fetch for retry_time, fetch in self._retries if retry_time <= now)
            self._retries = [(retry_time, fetch) for retry_time, fetch in self._retries if retry_time > now]
        busy_source_ids = {fetch.source_id for fetch in self._in_flight}
        for _ in range(len(self._queue)):
            if len(self._in_flight) >= MAX_FETCHES_IN_FLIGHT:
                return
            fetch = self._queue.popleft()
            if (
                fetch.source_id in busy_source_ids
            ):  # One fetch per source, so that a slow source cannot block the others.
                self._queue.append(fetch)
            elif self._remove_stale_maps(fetch):
                busy_source_ids.add(fetch.source_id)
                self._in_flight.add(fetch)
                yield fetch

    def record_response(
        self, fetch: PendingFetch, segment_sizes: list[int], size_bytes: int, base_offset: int, error: str
    ) -> FetchFailed | None:
        """Record a response of `size_bytes` that is stored at `base_offset`. Return the failure to report, if any."""
        self._in_flight.remove(fetch)
        self._failure_counts.pop(fetch.source_id, None)
        state, segment_count = self.state, len(segment_sizes)
        is_partial = segment_count == 1 and fetch.skip_bytes + size_bytes < segment_sizes[0]
        self._update_metrics(fetch.source_id, size_bytes, 0 if is_partial else segment_count)
        if is_partial:
            fetch.skip_bytes, fetch.base_offset = fetch.skip_bytes + size_bytes, base_offset
            self._queue.appendleft(fetch)
            return None
        indexes, attempts = fetch.map_indexes[:segment_count], fetch.attempts[:segment_count]
        is_received, statuses = np.array(segment_sizes, bool), state.statuses[indexes]
        # A copy from any attempt is valid, unless the output has since changed or been marked as corrupt.
        is_valid = is_received & (state.digests[indexes] == fetch.digests[:segment_count]) & (statuses < CORRUPT)
        stride = segment_count - segment_sizes.count(0)
        base_offsets = segments.compute_base_offsets(base_offset, stride)[is_valid[is_received]]
        state.mark_fetched(indexes[is_valid], attempts[is_valid], base_offsets, stride)
        if segment_count < len(fetch.map_indexes):
            remainder = PendingFetch(fetch.source_id, fetch.address, fetch.map_indexes, fetch.attempts, fetch.digests)
            remainder.retain_maps(slice(segment_count, None))
            self._queue.appendleft(remainder)
        if not error:
            return None
        corrupt_indexes = indexes[~is_received & (state.attempts[indexes] == attempts) & (statuses == QUEUED)]
        state.statuses[corrupt_indexes] = CORRUPT
        return state.build_failure(FetchErrorType.CORRUPT, corrupt_indexes, error)

    def record_failure(self, fetch: PendingFetch, cause: FetchErrorType, reason: str, now: float) -> FetchFailed | None:
        """Schedule a retry of `fetch`. Return the failure to report, if any."""
        self._in_flight.remove(fetch)
        self._failure_counts[fetch.source_id] = failure_count = self._failure_counts.get(fetch.source_id, 0) + 1
        self._retries.append((now + RETRY_DELAY_SECONDS, fetch))
        if cause is FetchErrorType.LOCAL_DISK:
            return FetchFailed(self.spec.fetch_group_id, cause, [], reason)
        self._remove_stale_maps(fetch)
        return self.state.build_failure(cause, fetch.map_indexes, reason, failure_count)

    def mark_corrupt(self, map_index: int, attempt: int, reason: str) -> FetchFailed | None:
        """Discard the copy from `attempt`, which a reduce task found corrupt. Return the failure to report, if any."""
        status = self.state.discard_copy(map_index, attempt)
        if status == CORRUPT:
            return self.state.build_failure(FetchErrorType.CORRUPT, np.array([map_index]), reason)
        if status == PENDING:
            self._schedule_maps(np.array([map_index]))
        return None

    def _add_sources(self, sources: dict[int, messages.SourceWorker]) -> None:
        local_ids = (source_id for source_id, source in sources.items() if source.worker_id == self._worker_id)
        self._local_source_id = next(local_ids, self._local_source_id)
        padding = (0, len(self.state.sources) - len(self._had_round_by_source))
        self._pending_bytes_by_source = np.pad(self._pending_bytes_by_source, padding)
        self._had_round_by_source = np.pad(self._had_round_by_source, padding)

    def _schedule_maps(self, indexes: MapIndexes) -> None:
        """Mark the maps at `indexes` as pending, or as fetched if they need no copy. Then queue the due fetches."""
        state = self.state
        size_codes, source_ids = state.size_codes[indexes], state.source_ids[indexes]
        sizes = SIZE_BY_CODE.take(size_codes).sum(axis=1)
        state.statuses[indexes] = PENDING
        is_local = (source_ids == self._local_source_id) | (sizes == 0)
        if is_local.any():
            self.metrics.local_bytes += int(sizes[is_local].sum())
            region_counts = np.count_nonzero(size_codes, axis=1)
            has_large_regions = sizes > region_counts * _SMALL_REGION_BYTES
            is_local &= (region_counts < self._policy.min_regions_to_copy) | has_large_regions
            state.mark_fetched(indexes[is_local], state.attempts[indexes[is_local]], LOCAL_OFFSET)
            sizes[is_local] = 0
        self._pending_bytes_by_source += np.bincount(source_ids, sizes, len(self._pending_bytes_by_source))
        self._queue_due_fetches()

    def _queue_due_fetches(self) -> None:
        state = self.state
        is_due = self._pending_bytes_by_source >= (self._policy.batch_bytes if state.unreported_count else 1)
        if state.unreported_count:
            self._start_due_rounds(is_due)
        if not is_due.any():
            return
        self._pending_bytes_by_source[is_due] = 0
        indexes = np.flatnonzero(state.statuses == PENDING)
        indexes = indexes[is_due[state.source_ids[indexes]]]
        # Each fetch group starts at a different source, to spread the load.
        source_ranks = (state.source_ids[indexes] + self.spec.fetch_group_id) % len(is_due)
        indexes = indexes[np.argsort(source_ranks, kind="stable")]
        state.statuses[indexes] = QUEUED
        source_ids, positions = state.source_ids[indexes], np.arange(len(indexes))
        source_starts = np.maximum.accumulate(positions * (np.diff(source_ids, prepend=-1) != 0))
        fetch_starts = np.flatnonzero((positions - source_starts) % MAX_MAPS_PER_FETCH == 0)
        self._queue_fetches(indexes, source_ids[fetch_starts], np.append(fetch_starts, len(indexes)))

    def _queue_fetches(self, indexes: MapIndexes, source_ids: NDArray[np.int32], bounds: NDArray[np.intp]) -> None:
        """Queue one fetch for each of `source_ids`, for the slice of `indexes` between two adjacent `bounds`."""
        attempts, digests = self.state.attempts[indexes], self.state.digests[indexes]
        for source_id, (start, end) in zip(source_ids.tolist(), pairwise(bounds.tolist()), strict=True):
            address = self.state.sources[source_id].address
            fetch = PendingFetch(source_id, address, indexes[start:end], attempts[start:end], digests[start:end])
            self._queue.append(fetch)

    def _start_due_rounds(self, is_due: NDArray[np.bool_]) -> None:
        """Set `is_due` for each source whose one fetch round starts now."""
        map_progress = 1 - self.state.unreported_count / self.spec.stage.map_count
        round_progress = (map_progress - FIRST_ROUND_PROGRESS) / (LAST_ROUND_PROGRESS - FIRST_ROUND_PROGRESS)
        round_count = min(FETCH_ROUND_COUNT, int(round_progress * FETCH_ROUND_COUNT) + 1)
        if round_progress < 0 or round_count <= self._started_round_count:
            return
        self._started_round_count, source_count = round_count, len(is_due)
        source_ranks = (np.arange(source_count) + self.spec.fetch_group_id) % source_count
        is_started = source_ranks * FETCH_ROUND_COUNT // source_count < round_count
        is_due |= is_started & ~self._had_round_by_source
        self._had_round_by_source |= is_started

    def _remove_stale_maps(self, fetch: PendingFetch) -> bool:
        """Remove from `fetch` the maps that have since been rerun or fetched. Return whether any map remains."""
        is_queued = self.state.statuses[fetch.map_indexes] == QUEUED
        is_current = is_queued & (self.state.attempts[fetch.map_indexes] == fetch.attempts)
        if np.count_nonzero(is_current) < len(is_current):
            fetch.skip_bytes = fetch.skip_bytes if is_current[0] else 0
            fetch.retain_maps(is_current)
        return len(fetch.map_indexes) > 0

    def _update_metrics(self, source_id: int, size_bytes: int, map_count: int) -> None:
        if source_id == self._local_source_id:
            return
        self.metrics.fetch_count += 1
        self.metrics.fetched_map_count += map_count
        if self.state.sources[source_id].rack == self._rack:
            self.metrics.on_rack_bytes += size_bytes
        else:
            self.metrics.off_rack_bytes += size_bytes
