"""The in-memory sorts are stable and match `sorted`."""

from collections import Counter
from random import Random

import numpy as np
import pyarrow as pa
import pytest

from zmr.shuffle import arrow_buffers
from zmr.shuffle.sort import sort_keys, sort_within_groups

VALUE_DOMAINS = [
    pa.array([-(2**63), -1, 0, 1, 2, 2**63 - 1]),
    pa.array([-128, 0, 127], pa.int8()),
    pa.array([0, 2**63, 2**64 - 2, 2**64 - 1], pa.uint64()),
    pa.array([7]),
    pa.array(["", "a", "a\0", "é", "long and shared 1", "long and shared 0"]),
    pa.array([b"x" * 300 + bytes([last_byte]) for last_byte in (0, 255, 7)]),
    pa.array([""]),
    pa.array([0.5, -1.0]),
]


@pytest.mark.parametrize("domain", VALUE_DOMAINS, ids=lambda domain: str(domain.type))
@pytest.mark.parametrize(("row_count", "group_count"), [(1, 1), (500, 1), (3000, 700)])
def test_values_are_sorted_stably_within_their_groups(domain, row_count, group_count):
    random = Random(row_count)
    group_ids = sorted(random.randrange(group_count) for _ in range(row_count))
    column = domain.take([random.randrange(len(domain)) for _ in range(row_count + 1)])[1:]
    pairs = list(zip(group_ids, column.to_pylist(), strict=True))

    order = sort_within_groups(np.array(group_ids, np.int32), column)

    assert order.tolist() == sorted(range(row_count), key=pairs.__getitem__)


@pytest.mark.parametrize("hot_key", [b"", b"5", b"55x", b"z"])
@pytest.mark.parametrize("hot_fraction", [0.5, 0.55, 0.999])
def test_sort_with_a_majority_key_is_stable(hot_key, hot_fraction):
    random = Random(0)
    keys = [hot_key if random.random() < hot_fraction else b"%d" % random.randrange(300) for _ in range(5000)]

    order, starts = sort_keys(arrow_buffers.from_bytes(keys))

    assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
    assert np.diff(starts).tolist() == [keys.count(key) for key in sorted(set(keys))]


@pytest.mark.parametrize("collision_count", [0, 1, 6])
def test_repeated_keys_are_sorted_when_few_share_a_prefix(collision_count):
    random = Random(collision_count)
    distinct_keys = [random.randbytes(8) for _ in range(500)]
    keys = random.choices(distinct_keys, k=20_000)
    for index in range(collision_count):  # These are too rare to be in the sample.
        keys[1000 * index + 1] = distinct_keys[index // 2] + b"%d" % (9 - index)

    order, starts = sort_keys(arrow_buffers.from_bytes(keys))

    assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
    assert np.diff(starts).tolist() == [count for _, count in sorted(Counter(keys).items())]
