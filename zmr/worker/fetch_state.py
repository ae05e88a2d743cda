"""The state of each map task's output, as one fetch group sees it. This module does no I/O."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from zmr.mapoutput import region_file, segments
from zmr.protocol import worker_messages as messages
from zmr.protocol.worker_messages import NO_SOURCE, REGION_ENTRY, FetchErrorType, FetchFailed

MapIndexes = NDArray[np.intp]

# The status of a map output. These are not enum members, because NumPy compares arrays faster with plain integers.
UNAVAILABLE, PENDING, QUEUED, CORRUPT, FETCHED = range(5)
LOCAL_OFFSET = -1
"""The base offset of regions that are read from this worker's map output file, not from the fetched data file."""
_ENTRY_BYTES = np.dtype(REGION_ENTRY).itemsize


class FetchState:
    """A table with one row for each map task: the output that the master reported, and the copy on this worker."""

    def __init__(self, spec: messages.OpenFetchGroup) -> None:
        map_count = spec.stage.map_count
        self.spec = spec
        self.sources: dict[int, messages.SourceWorker] = {}
        self.statuses = np.zeros(map_count, np.uint8)
        self.source_ids = np.zeros(map_count, np.int32)
        self.attempts = np.zeros(map_count, np.uint16)
        self.digests = np.zeros(map_count, np.uint64)
        self.size_codes = np.zeros((map_count, len(spec.partitions)), np.uint8)
        self.fetched_attempts = np.zeros(map_count, np.uint16)
        """The attempt that produced each local copy."""
        self._base_offsets = np.zeros(map_count, np.int64)
        self._strides = np.zeros(map_count, np.uint16)
        self.unreported_count = self._missing_count = map_count
        self._combined_digest: int | None = None

    @property
    def digest(self) -> int | None:
        """The combined digest of all map outputs, or None while any is missing."""
        if self._missing_count:
            return None
        if self._combined_digest is None:
            self._combined_digest = region_file.combine_map_digests(self.digests)
        return self._combined_digest

    def is_valid_update(self, update: messages.RegionUpdate) -> bool:
        """Return whether `update` has this stage's shape, and refers only to known sources and to those it adds."""
        entry_count, remainder = divmod(len(update.entries), _ENTRY_BYTES)
        if remainder or not entry_count or len(update.sizes) != entry_count * len(self.spec.partitions):
            return False
        entries = np.frombuffer(update.entries, REGION_ENTRY)
        new_ids = sorted(source_id for source_id in update.sources if source_id not in self.sources)
        source_count = len(self.sources) + len(new_ids)
        if new_ids != list(range(len(self.sources), source_count)):
            return False
        return bool(entries["source"].max() < source_count and entries["map"].max() < len(self.statuses))

    def apply_update(self, update: messages.RegionUpdate) -> MapIndexes:
        """Store the entries of a valid `update`. Return the indexes of the maps that have a new output to fetch."""
        self.sources.update(update.sources)
        entries = np.frombuffer(update.entries, REGION_ENTRY)
        indexes, source_ids, digests = entries["map"].astype(np.intp), entries["source"], entries["digest"]
        old_attempts = self.attempts[indexes]
        self.unreported_count -= len(indexes) - int(np.count_nonzero(old_attempts))
        if old_attempts.any():
            # A fetched copy remains valid when its source is lost. A local map output is itself the file that was lost.
            is_fetched = self.statuses[indexes] == FETCHED
            is_local = (self._base_offsets[indexes] == LOCAL_OFFSET) & self.size_codes[indexes].any(axis=1)
            is_valid = is_fetched & ~is_local & (self.digests[indexes] == digests)
            is_changed = ~is_valid & ((old_attempts != entries["attempt"]) | (source_ids <= NO_SOURCE))
            self._missing_count += int(np.count_nonzero(is_fetched & is_changed))
        else:
            is_changed = np.ones(len(indexes), bool)
        self.source_ids[indexes] = source_ids
        self.attempts[indexes] = entries["attempt"]
        self.digests[indexes] = digests
        self.size_codes[indexes] = np.frombuffer(update.sizes, np.uint8).reshape(len(entries), -1)
        self.statuses[indexes[is_changed]] = UNAVAILABLE
        return indexes.compress(is_changed & (source_ids > NO_SOURCE))

    def mark_fetched(
        self, indexes: MapIndexes, attempts: NDArray[np.uint16], base_offsets: NDArray[np.int64] | int, stride: int = 1
    ) -> None:
        """Record that this worker has the outputs that `attempts` produced for the maps at `indexes`."""
        self.statuses[indexes], self.fetched_attempts[indexes] = FETCHED, attempts
        self._base_offsets[indexes], self._strides[indexes] = base_offsets, stride
        self._missing_count -= len(indexes)
        self._combined_digest = None

    def discard_copy(self, map_index: int, attempt: int) -> int | None:
        """Discard the corrupt copy that `attempt` produced. Return the new status, or None if there is no such copy."""
        if self.statuses[map_index] != FETCHED or self.fetched_attempts[map_index] != attempt:
            return None
        self._missing_count += 1
        status = UNAVAILABLE
        if self.source_ids[map_index] > NO_SOURCE:
            status = CORRUPT if self.attempts[map_index] == attempt else PENDING
        self.statuses[map_index] = status
        return status

    def build_failure(
        self, error_type: FetchErrorType, indexes: MapIndexes, reason: str, failure_count: int = 1
    ) -> FetchFailed | None:
        """Return the message that reports the maps at `indexes` to the master, or None if `indexes` is empty."""
        maps = list(zip(indexes.tolist(), self.attempts[indexes].tolist(), strict=True))
        return FetchFailed(self.spec.fetch_group_id, error_type, maps, reason, failure_count) if maps else None

    def iter_unresolved_failures(self) -> Iterator[FetchFailed | None]:
        """Yield a failure for each source with corrupt outputs. Heartbeats repeat these until the maps have rerun."""
        if self._missing_count:
            corrupt_indexes = np.flatnonzero(self.statuses == CORRUPT)
            source_ids = self.source_ids[corrupt_indexes]
            for source_id in set(source_ids.tolist()):
                indexes = corrupt_indexes[source_ids == source_id]
                yield self.build_failure(FetchErrorType.CORRUPT, indexes, "the map output is corrupt")

    def iter_region_locations(self, partition: int) -> Iterator[tuple[int, bytes, tuple[int, int] | None]]:
        """Yield `(input_index, segment_locations, local_output)` for the maps that have data for `partition`.

        Each item is a run of maps with the same input and file. A map that is read from its map output file is a run
        by itself, and `local_output` is its index and digest. For the fetched data file, `local_output` is None.
        """
        indexes = np.flatnonzero(self.size_codes[:, self.spec.partitions.index(partition)])
        input_indexes = np.searchsorted(self.spec.input_starts, indexes, "right") - 1
        locations = np.empty(len(indexes), segments.SEGMENT_LOCATION_DTYPE)
        locations["map"] = indexes
        locations["base"], locations["stride"] = self._base_offsets[indexes], self._strides[indexes]
        is_local = locations["base"] == LOCAL_OFFSET
        is_run_start = is_local.copy()
        is_run_start[:1] = True
        is_run_start[1:] |= is_local[:-1] | (input_indexes[1:] != input_indexes[:-1])
        for start, end in pairwise([*np.flatnonzero(is_run_start).tolist(), len(indexes)]):
            input_index, map_index = input_indexes.item(start), indexes.item(start)
            if is_local.item(start):
                local_output = map_index, self.digests.item(map_index)
                yield input_index, segments.pack_standalone_location(map_index), local_output
            else:
                yield input_index, locations[start:end].tobytes(), None
