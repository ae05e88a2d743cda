"""The memory of a dataset's tasks is bounded with a hot key and with large records."""

import pytest
from task_probes import get_peak_bytes

import zmr

MEMORY_BYTES = 24_000_000
MAX_PEAK_BYTES = MEMORY_BYTES + 130_000_000
"""Includes what Python, NumPy and Arrow use without any data. Loading any dataset here would exceed it."""
HOT_PAIRS = zmr.from_items(range(5)).flat_map(lambda _: (("hot", f"{index:20000}") for index in range(1000)))


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with zmr.Cluster(slots=1):
        yield


def measure_peak_bytes(dataset, **options):
    """Return the record count of `dataset`, and the peak size of the processes that compute its last stage."""
    results = dataset.map_partitions(lambda records: [(sum(1 for _ in records), get_peak_bytes())])
    record_counts, sizes = zip(*results.collect(memory=MEMORY_BYTES, **options), strict=True)
    return sum(record_counts), max(sizes)


def test_group_of_hot_key_stays_on_disk_when_it_is_retried_and_skipped():
    def fail_for_hot_key(group):
        if len(group[1]) > 1:
            raise ValueError("injected error")
        return group

    groups = HOT_PAIRS.union(zmr.from_items([("cold", "")])).group_by_key().map(fail_for_hot_key)

    record_count, peak_bytes = measure_peak_bytes(groups, skip_bad_records=1)

    assert record_count == 1 and peak_bytes < MAX_PEAK_BYTES


def test_join_streams_the_right_values_of_hot_key():
    record_count, peak_bytes = measure_peak_bytes(zmr.from_items([("hot", 1)]).join(HOT_PAIRS))

    assert record_count == 5000 and peak_bytes < MAX_PEAK_BYTES


def test_default_batches_of_large_records_are_bounded():
    documents = zmr.from_items([None]).flat_map(lambda _: ({"text": f"{index:1000000}"} for index in range(150)))

    record_count, peak_bytes = measure_peak_bytes(documents.map_batches(lambda batch: batch, batch_format="list"))

    assert record_count == 150 and peak_bytes < MAX_PEAK_BYTES
