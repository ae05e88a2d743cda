"""The region table of one stage: one byte for each pair of a map and a reducer, and one location for each map."""

from array import array
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from zmr.mapoutput.region_file import SIZE_BY_CODE, combine_map_digests
from zmr.master.task_state import Worker
from zmr.protocol.worker_messages import NO_SOURCE, REGION_ENTRY, RegionUpdate, SourceWorker

_MAX_UPDATE_BYTES = 1_000_000


class RegionTable:
    """The location and region sizes of each map output, with a change log that region updates are built from."""

    def __init__(self, map_count: int, reducer_count: int) -> None:
        self._sizes = np.zeros((map_count, reducer_count), np.uint8)
        self._entries = entries = np.zeros(map_count, REGION_ENTRY)
        entries["map"], entries["source"] = np.arange(map_count), NO_SOURCE
        self._source_indexes, self._attempts, self._digests = entries["source"], entries["attempt"], entries["digest"]
        self._change_log = array("I")
        """The map index of each change, by sequence number."""
        self._sources: list[Worker] = []
        self._source_index_by_id: dict[str, int] = {}
        self._first_sequence_by_source: list[int] = []
        self._missing_count = map_count
        self._cached_update: tuple[tuple[int, int, int], bytes, NDArray[np.intp], dict[int, SourceWorker]] | None = None
        self.partition_bytes = np.zeros(reducer_count, np.int64)
        self.digest = None if map_count else combine_map_digests(self._digests)
        """The digest of all map outputs, once each map has completed. A lost output counts until its rerun differs."""

    @property
    def latest_sequence(self) -> int:
        """The sequence number of the last change."""
        return len(self._change_log)

    def get_source_worker(self, map_index: int) -> Worker | None:
        """Return the worker that holds the output of a map task, or None."""
        source_index = int(self._source_indexes[map_index])
        return None if source_index == NO_SOURCE else self._sources[source_index]

    def is_current(self, map_index: int, attempt: int) -> bool:
        """Return whether the table lists the output of `attempt` for a map task."""
        is_available = map_index < len(self._entries) and self._source_indexes[map_index] != NO_SOURCE
        return bool(is_available and self._attempts[map_index] == attempt)

    def list_maps_on_worker(self, worker: Worker) -> list[int]:
        """Return the indexes of the map tasks whose output is on `worker`."""
        source_index = self._source_index_by_id.get(worker.id)
        return [] if source_index is None else np.flatnonzero(self._source_indexes == source_index).tolist()

    def record_map_output(self, map_index: int, worker: Worker, digest: int, region_sizes: bytes) -> None:
        """Record that `worker` holds the output of a map task, replacing any earlier output."""
        if worker.id not in self._source_index_by_id:
            self._source_index_by_id[worker.id] = len(self._sources)
            self._sources.append(worker)
            self._first_sequence_by_source.append(self.latest_sequence)
        _, _, attempt, previous_digest = self._entries[map_index].item()
        if attempt:
            self.partition_bytes -= SIZE_BY_CODE.take(self._sizes[map_index])
        else:
            self._missing_count -= 1
        self._sizes[map_index] = np.frombuffer(region_sizes, np.uint8)
        self.partition_bytes += SIZE_BY_CODE.take(self._sizes[map_index])
        self._entries[map_index] = (map_index, self._source_index_by_id[worker.id], attempt + 1, digest)
        self._change_log.append(map_index)
        if not self._missing_count and (self.digest is None or digest != previous_digest):
            self.digest = combine_map_digests(self._digests)

    def mark_output_lost(self, map_index: int) -> None:
        """Record that the output of a map task is no longer available."""
        self._source_indexes[map_index] = NO_SOURCE
        self._change_log.append(map_index)

    def build_update(self, fetch_group_id: int, partitions: NDArray[np.intp], since: int) -> RegionUpdate:
        """Return the changes after sequence number `since`, for `partitions`, up to the size limit of a message."""
        latest = self.latest_sequence
        until = min(latest, since + max(1, _MAX_UPDATE_BYTES // (self._entries.itemsize + len(partitions))))
        # Fetch groups are usually at the same sequence number, so they share everything but the sizes.
        if self._cached_update is None or self._cached_update[0] != (since, until, latest):
            map_indexes = np.array(sorted(set(self._change_log[since:until])), np.intp)
            first_new_index = bisect_left(self._first_sequence_by_source, since)
            sources = {
                index: SourceWorker(worker.id, worker.registration.address, worker.registration.rack)
                for index, worker in enumerate(self._sources[first_new_index:], first_new_index)
            }
            self._cached_update = (since, until, latest), self._entries[map_indexes].tobytes(), map_indexes, sources
        _, entries, map_indexes, sources = self._cached_update
        sizes = self._sizes[map_indexes[:, None], partitions]
        return RegionUpdate(fetch_group_id, since, until, latest, entries, sizes.tobytes(), sources)
