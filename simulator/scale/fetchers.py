"""Real fetch schedulers whose requests complete immediately, with the responses of a healthy shuffle server."""

import numpy as np
from numpy.typing import NDArray

from simulator.scale.job import Scale
from zmr.mapoutput.region_file import compute_index_size
from zmr.protocol.worker_messages import CREDIT_BYTES, OpenFetchGroup, SourceWorker
from zmr.worker.fetch_scheduler import FetchPolicy, FetchScheduler

type Responses = tuple[NDArray[np.int64], NDArray[np.bool_]]
"""Each response's size in bytes, and whether its source is in the fetching worker's rack."""


class SimulatedFetcher(FetchScheduler):
    """Completes fetches one at a time, through the scheduler's public methods."""

    def __init__(self, spec: OpenFetchGroup, worker_id: str, rack: str, policy: FetchPolicy, scale: Scale) -> None:
        super().__init__(spec, worker_id, rack, policy)
        self._segment_bytes = compute_index_size(len(spec.partitions)) + len(spec.partitions) * scale.region_bytes
        self._segments_per_response = CREDIT_BYTES // self._segment_bytes
        assert self._segments_per_response, f"too few workers: a segment exceeds CREDIT_BYTES={CREDIT_BYTES}"
        self._is_source_on_rack = np.zeros(0, bool)

    def complete_fetches(self, now: float) -> Responses:
        """Complete every fetch that is due at `now`."""
        response_sizes, source_ids = [], []
        while fetches := list(self.iter_due_fetches(now)):
            for fetch in fetches:
                segment_count = min(len(fetch.map_indexes), self._segments_per_response)
                response_sizes.append(segment_count * self._segment_bytes)
                source_ids.append(fetch.source_id)
                self.record_response(fetch, [self._segment_bytes] * segment_count, response_sizes[-1], 0, "")
        return np.array(response_sizes, np.int64), self._is_source_on_rack[source_ids]

    def _add_sources(self, sources: dict[int, SourceWorker]) -> None:
        super()._add_sources(sources)
        if sources:
            added_count = len(self.state.sources) - len(self._is_source_on_rack)
            self._is_source_on_rack = np.pad(self._is_source_on_rack, (0, added_count))
            self._is_source_on_rack[list(sources)] = [source.rack == self._rack for source in sources.values()]


class VectorizedFetcher(SimulatedFetcher):
    """Selects fetches with the real code, but creates no object per fetch: eager fetching issues 270 million."""

    _pending_batch: tuple[NDArray[np.intp], NDArray[np.int32], NDArray[np.intp]] | None = None

    def complete_fetches(self, now: float) -> Responses:
        """Complete the pending batch of fetches with array operations."""
        if self._pending_batch is None:
            return super().complete_fetches(now)
        map_indexes, source_ids, bounds = self._pending_batch
        self._pending_batch = None
        self.state.mark_fetched(map_indexes, self.state.attempts[map_indexes], 0)
        full_counts, remainders = np.divmod(np.diff(bounds), self._segments_per_response)
        is_partial = remainders > 0
        full_responses = np.full(full_counts.sum(), self._segments_per_response)
        segment_counts = np.concatenate([full_responses, remainders[is_partial]])
        response_sources = np.concatenate([source_ids.repeat(full_counts), source_ids[is_partial]])
        return segment_counts * self._segment_bytes, self._is_source_on_rack[response_sources]

    def _queue_fetches(
        self, indexes: NDArray[np.intp], source_ids: NDArray[np.int32], bounds: NDArray[np.intp]
    ) -> None:
        assert self._pending_batch is None, "complete_fetches must be called after each region update"
        self._pending_batch = indexes, source_ids, bounds
