"""What a fetch group fetches and when, driven by the updates of a real region table."""

from collections import Counter

import numpy as np

from zmr.mapoutput.region_file import encode_sizes
from zmr.mapoutput.segments import SEGMENT_LOCATION, pack_standalone_location
from zmr.master.region_table import RegionTable
from zmr.master.task_state import Worker
from zmr.model.stages import StageInfo
from zmr.protocol.worker_messages import CREDIT_BYTES, FetchErrorType, OpenFetchGroup, RegisterWorker
from zmr.worker.fetch_scheduler import MAX_FETCHES_IN_FLIGHT, RETRY_DELAY_SECONDS, FetchScheduler


def make_worker(worker_id):
    """Return the master's record of a worker whose host and address are `worker_id`."""
    return Worker(worker_id, RegisterWorker(worker_id, worker_id, "", 1), (), 0)


class ShuffleHarness:
    """One reducer on worker w0. By default, a map runs on the worker `map_index % worker_count`."""

    def __init__(self, map_count, worker_count, input_starts=(0,)):
        self.table = RegionTable(map_count, 1)
        self.workers = [make_worker(f"w{index}") for index in range(worker_count)]
        spec = OpenFetchGroup(1, "job", StageInfo("ab", map_count, 1), [0], list(input_starts))
        self.scheduler = FetchScheduler(spec, "w0", "")

    def complete_map(self, map_index, size_bytes=1000, *, worker_index=None, digest=1):
        """Record the output of one map task in the region table."""
        worker = self.workers[map_index % len(self.workers) if worker_index is None else worker_index]
        self.table.record_map_output(map_index, worker, digest, encode_sizes(np.array([size_bytes])))

    def complete_maps(self, map_count):
        """Record the outputs of the first `map_count` map tasks."""
        for map_index in range(map_count):
            self.complete_map(map_index)

    def build_update(self, since):
        """Return the region table's changes after the sequence number `since`."""
        return self.table.build_update(1, np.array([0]), since)

    def start_fetches(self, now=0.0):
        """Apply the latest update, and return the fetches that are due at `now`."""
        self.scheduler.apply_update(self.build_update(self.scheduler.seen_sequence))
        return list(self.scheduler.iter_due_fetches(now))

    def complete_fetch(self, fetch):
        """Record a response with 100 bytes for each map of `fetch`."""
        self.scheduler.record_response(fetch, [100] * len(fetch.map_indexes), 100 * len(fetch.map_indexes), 0, "")

    def complete_due_fetches(self):
        """Complete fetches until none is due, and return them."""
        completed_fetches = []
        while fetches := self.start_fetches():
            for fetch in fetches:
                self.complete_fetch(fetch)
            completed_fetches += fetches
        return completed_fetches


def test_large_region_is_fetched_as_soon_as_it_is_reported():
    shuffle = ShuffleHarness(map_count=100, worker_count=3)
    shuffle.complete_map(1, size_bytes=2 * CREDIT_BYTES)
    shuffle.complete_map(2)

    assert [fetch.map_indexes.tolist() for fetch in shuffle.start_fetches()] == [[1]]


def test_small_regions_take_two_fetches_per_source_and_overlap_map_phase():
    shuffle, fetches = ShuffleHarness(map_count=2000, worker_count=20), []
    for map_index in range(1999):
        shuffle.complete_map(map_index)
        fetches += shuffle.complete_due_fetches()
    prefetched_count = sum(len(fetch.map_indexes) for fetch in fetches)

    shuffle.complete_map(1999)
    fetches += shuffle.complete_due_fetches()

    assert Counter(fetch.address for fetch in fetches) == {f"w{index}": 2 for index in range(1, 20)}
    assert 0.8 < prefetched_count / 1900 < 0.9
    assert shuffle.scheduler.digest == shuffle.table.digest


def test_local_map_output_is_copied_only_if_it_has_many_small_regions():
    table, worker = RegionTable(3, 40), make_worker("w0")
    scheduler = FetchScheduler(OpenFetchGroup(1, "job", StageInfo("ab", 3, 40), list(range(40)), [0]), "w0", "")
    for map_index, region_sizes in enumerate([[50] * 40, [50] * 3 + [0] * 37, [50_000] * 40]):
        table.record_map_output(map_index, worker, 7, encode_sizes(np.array(region_sizes)))
    scheduler.apply_update(table.build_update(1, np.arange(40), 0))

    (fetch,) = scheduler.iter_due_fetches(0.0)
    scheduler.record_response(fetch, [3000], 3000, 123, "")

    copied_run, *local_runs = scheduler.state.iter_region_locations(0)
    assert copied_run == (0, SEGMENT_LOCATION.pack(0, 123, 1), None)
    assert local_runs == [(0, pack_standalone_location(1), (1, 7)), (0, pack_standalone_location(2), (2, 7))]
    assert (scheduler.metrics.fetch_count, scheduler.metrics.on_rack_bytes, scheduler.digest) == (0, 0, table.digest)


def test_run_of_fetched_regions_ends_at_input_boundary_and_at_local_map_output():
    shuffle = ShuffleHarness(map_count=6, worker_count=4, input_starts=[0, 3])
    shuffle.complete_maps(6)
    shuffle.complete_due_fetches()

    runs = [
        ([map_index for map_index, _, _ in SEGMENT_LOCATION.iter_unpack(locations)], input_index)
        for input_index, locations, _ in shuffle.scheduler.state.iter_region_locations(0)
    ]

    assert runs == [([0], 0), ([1, 2], 0), ([3], 1), ([4], 1), ([5], 1)]


def test_local_and_empty_regions_need_no_fetch():
    shuffle = ShuffleHarness(map_count=2, worker_count=2)
    shuffle.complete_map(0)
    shuffle.complete_map(1, size_bytes=0)

    assert not shuffle.start_fetches()
    assert shuffle.scheduler.digest == shuffle.table.digest


def test_fetches_in_flight_are_bounded():
    shuffle = ShuffleHarness(map_count=40, worker_count=40)
    shuffle.complete_maps(40)

    assert len(shuffle.start_fetches()) == MAX_FETCHES_IN_FLIGHT


def test_slow_source_has_one_fetch_in_flight_and_blocks_no_other_source():
    shuffle, fetches = ShuffleHarness(map_count=100, worker_count=3), []
    for map_index in range(30):
        shuffle.complete_map(map_index, size_bytes=2 * CREDIT_BYTES, worker_index=1 if map_index < 29 else 2)
        fetches += shuffle.start_fetches()

    assert [fetch.address for fetch in fetches] == ["w1", "w2"]


def test_timed_out_fetch_is_retried_after_delay():
    shuffle = ShuffleHarness(map_count=1, worker_count=2)
    shuffle.complete_map(0, worker_index=1)
    (fetch,) = shuffle.start_fetches()

    assert shuffle.scheduler.record_failure(fetch, FetchErrorType.TIMEOUT, "no response", now=0).map_attempts == [
        (0, 1)
    ]
    assert not shuffle.start_fetches(now=RETRY_DELAY_SECONDS / 2)
    assert shuffle.start_fetches(now=RETRY_DELAY_SECONDS) == [fetch]


def test_update_after_sequence_gap_is_ignored_and_requests_missed_updates():
    shuffle = ShuffleHarness(map_count=2, worker_count=2)
    shuffle.complete_maps(2)

    assert shuffle.scheduler.apply_update(shuffle.build_update(since=1))
    assert shuffle.scheduler.seen_sequence == 0


def test_rerun_maps_are_fetched_only_if_changed_or_previously_local():
    shuffle = ShuffleHarness(map_count=3, worker_count=4)
    shuffle.complete_maps(3)
    shuffle.complete_due_fetches()

    for map_index, digest in enumerate([1, 1, 2]):
        shuffle.table.mark_output_lost(map_index)
        shuffle.complete_map(map_index, worker_index=3, digest=digest)

    assert [fetch.map_indexes.tolist() for fetch in shuffle.complete_due_fetches()] == [[0, 2]]
    assert shuffle.scheduler.digest == shuffle.table.digest


def test_response_is_discarded_if_map_output_changed_during_fetch():
    shuffle = ShuffleHarness(map_count=1, worker_count=3)
    shuffle.complete_map(0, worker_index=1)
    (stale_fetch,) = shuffle.start_fetches()
    shuffle.table.mark_output_lost(0)
    shuffle.complete_map(0, worker_index=2, digest=2)
    shuffle.start_fetches()

    shuffle.complete_fetch(stale_fetch)

    assert shuffle.scheduler.digest is None
