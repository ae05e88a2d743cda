"""The balance of range partitions, and the cost and isolation of sampling."""

from random import Random

import msgspec
import pytest

import zmr
from tests.support.stage_harness import CorruptRecord, ListReader, run_stage
from zmr import Job

RECORD_COUNT, REDUCER_COUNT = 40_000, 4
SORTED_RECORDS = list(range(RECORD_COUNT))


class UnsplittableReader(ListReader):
    def is_splittable(self, path):
        return False


class RowGroupReader(ListReader):
    """Reading can start only at a multiple of 15,000 records."""

    def read_blocks(self, file_range, *, arrow=False):
        for start in range(0, file_range.file_size, 15_000):
            if file_range.start <= start < file_range.end:
                yield from super().read_blocks(
                    msgspec.structs.replace(file_range, start=start, end=min(start + 15_000, file_range.file_size))
                )


def emit_key(record):
    yield record, None


@pytest.mark.parametrize("reader_type", [ListReader, UnsplittableReader, RowGroupReader])
@pytest.mark.parametrize(
    "map_field", [{"map": emit_key}, {"map_batch": lambda batch: {"key": batch[0], "value": batch[0]}}]
)
def test_sorted_input_produces_balanced_parts(reader_type, map_field):
    output = run_stage(
        Job(partition="range", **map_field),
        SORTED_RECORDS,
        map_count=2,
        reducer_count=REDUCER_COUNT,
        make_reader=reader_type,
    )

    assert [key for key, _ in output.records] == SORTED_RECORDS
    assert max(map(len, output.parts)) < 1.25 * RECORD_COUNT / REDUCER_COUNT


def test_remaining_keys_are_balanced_around_a_hot_key():
    random = Random(0)
    keys = [0.0 if random.random() < 0.7 else random.random() for _ in SORTED_RECORDS]

    hot_part_size, *other_sizes = map(
        len, run_stage(Job(map=emit_key, partition="range"), keys, reducer_count=REDUCER_COUNT).parts
    )

    assert hot_part_size < 1.01 * keys.count(0.0)
    assert max(other_sizes) < 1.5 * min(other_sizes)


def test_sampling_maps_few_records_and_changes_no_task_metrics():
    calls = []

    def record_call(record):
        calls.append(record)
        zmr.count("calls")
        yield 1 / record, None

    output = run_stage(
        Job(map=record_call, partition="range"),
        [0, CorruptRecord("?"), *SORTED_RECORDS[1:]],
        reducer_count=REDUCER_COUNT,
        max_skipped_records=2,
    )

    assert len(calls) < 1.05 * RECORD_COUNT
    assert (output.counters["calls"], output.counters["zmr.skipped_records"], len(output.skipped)) == (
        RECORD_COUNT - 1,
        2,
        2,
    )


def test_empty_input_produces_empty_range_parts():
    assert run_stage(Job(partition="range"), [], reducer_count=3).parts == [[], [], []]


@pytest.mark.parametrize(
    ("make_key", "is_ordered"),
    [
        (lambda index: index, True),
        (lambda index: -index, True),
        (lambda index: index // 2500, True),
        (lambda index: index * 7919 % 10_007, False),
    ],
)
def test_long_unsplittable_file_is_scanned_only_if_it_is_ordered(make_key, is_ordered):
    block_counts = []

    class CountingReader(UnsplittableReader):
        def read_blocks(self, file_range, *, arrow=False):
            block_counts.append(0)
            for block in super().read_blocks(file_range):
                block_counts[-1] += 1
                yield block

    output = run_stage(
        Job(partition="range", map=emit_key),
        list(map(make_key, SORTED_RECORDS)),
        reducer_count=REDUCER_COUNT,
        make_reader=lambda records_by_path: CountingReader(records_by_path, records_per_block=4),
    )

    assert max(map(len, output.parts)) < 1.4 * RECORD_COUNT / REDUCER_COUNT
    assert (block_counts[0] == block_counts[-1]) == is_ordered
