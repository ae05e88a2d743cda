"""Map output is compressed only at a high ratio, and decompresses to the original."""

from operator import itemgetter
from random import Random

import pytest

from tests.support.stage_harness import run_stage
from zmr import Job
from zmr.shuffle.block_compression import compress_payload, decompress_payloads

RANDOM_BYTES = Random(0).randbytes(600_000)


def make_value(index, *, is_repetitive):
    start = 200 * (index % 3 if is_repetitive else index)
    return RANDOM_BYTES[start : start + 200]


@pytest.mark.parametrize(
    ("repetitive_maps", "min_ratio", "max_ratio"), [((), 1, 1.2), ((0,), 0.5, 0.7), ((0, 1), 0, 0.2)]
)
def test_only_repetitive_map_output_is_compressed(repetitive_maps, min_ratio, max_ratio):
    pairs = [(index % 7, make_value(index, is_repetitive=index // 1500 in repetitive_maps)) for index in range(3000)]

    output = run_stage(Job(), pairs, map_count=2, reducer_count=2)

    assert sorted(output.records, key=itemgetter(0)) == sorted(pairs, key=itemgetter(0))
    assert min_ratio < output.counters["zmr.shuffle_bytes"] / len(RANDOM_BYTES) < max_ratio


def test_list_with_compressed_payloads_is_decompressed_one_payload_at_a_time():
    large_payloads = [b"\x93" * 1_000_000] * 2

    payload_lists = decompress_payloads([[b"\x93a", *map(compress_payload, large_payloads)], [b"\x93b", b"\xdcc"]])

    assert list(payload_lists) == [[b"\x93a"], large_payloads[:1], large_payloads[1:], [b"\x93b", b"\xdcc"]]
