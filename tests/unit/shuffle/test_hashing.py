"""Hashing, factorization and sorting of key columns match their pure Python equivalents."""

from random import Random

import pyarrow as pa
import pytest
from cityhash import CityHash64

from zmr.shuffle import arrow_buffers, hashing
from zmr.shuffle.hashing import factorize_keys, hash_keys
from zmr.shuffle.integer_sort import sort_by_high_bits
from zmr.shuffle.sort import sort_keys

KEY_DISTRIBUTIONS = [
    (seed, max_length, distinct_count)
    for seed, max_length in enumerate([2, 8, 10, 16, 40, 90, 400])
    for distinct_count in (9, 30_000)
]
PROXY_POOLS = []
"""Never freed, because a buffer that outlives its memory pool crashes the process."""


def make_random_keys(seed, max_length, distinct_count, row_count=20_000):
    random = Random(seed)
    alphabet = random.choice([b"\0a", b"\0\1\xff", bytes(range(256))])
    prefix = random.choice([b"", b"shared"])
    keys = [prefix + bytes(random.choices(alphabet, k=random.randint(0, max_length))) for _ in range(distinct_count)]
    return random.choices(keys, k=row_count)


@pytest.fixture
def proxy_pool():
    default_pool = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default_pool)
    PROXY_POOLS.append(pool)
    pa.set_memory_pool(pool)
    yield pool
    pa.set_memory_pool(default_pool)


@pytest.mark.parametrize("distinct_count", [70, 7000])
def test_hash_keys_matches_cityhash(distinct_count):
    random = Random(0)
    keys = [random.randbytes(index % 70) for index in range(distinct_count)] * (7000 // distinct_count)

    assert hash_keys(arrow_buffers.from_bytes(keys)[5:]).tolist() == list(map(CityHash64, keys[5:]))


def test_frequent_keys_are_hashed_once(monkeypatch):
    hashed_keys = []

    def record_key(key):
        hashed_keys.append(key)
        return 0

    monkeypatch.setattr(hashing, "CityHash64", record_key)

    hash_keys(arrow_buffers.from_bytes([b"a", b"b", b"c"] * 2000))

    assert hashed_keys == [b"a", b"b", b"c"]


@pytest.mark.parametrize("row_count", [20_000, 60_000])
@pytest.mark.parametrize("distribution", KEY_DISTRIBUTIONS)
def test_each_row_is_grouped_with_first_occurrence_of_its_key(distribution, row_count):
    keys = make_random_keys(*distribution, row_count)
    expected_indices = {}
    for index, key in enumerate(keys):
        expected_indices.setdefault(key, index)

    group_ids, first_indices = factorize_keys(arrow_buffers.from_bytes([b"not in the slice", *keys])[1:])

    assert sorted(first_indices.tolist()) == list(expected_indices.values())
    assert first_indices[group_ids].tolist() == [expected_indices[key] for key in keys]


@pytest.mark.parametrize("has_many_duplicates", [True, False])
@pytest.mark.parametrize("distribution", KEY_DISTRIBUTIONS[1::2])
def test_sort_keys_is_stable_and_returns_group_starts(distribution, has_many_duplicates):
    keys = make_random_keys(*distribution)
    if not has_many_duplicates:
        keys = [*dict.fromkeys(keys), keys[0]]

    order, starts = sort_keys(arrow_buffers.from_bytes(keys))

    assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
    assert [keys[index] for index in order[starts[:-1]]] == sorted(set(keys))


def test_short_keys_with_colliding_checksums_are_separate_groups(monkeypatch):
    monkeypatch.setattr(hashing, "sort_by_high_bits", lambda checksums: sort_by_high_bits(checksums * 0))

    group_ids, first_indices = factorize_keys(arrow_buffers.from_bytes([b"a", b"a\0", b""] * 20_000))

    assert first_indices[group_ids].tolist() == [0, 1, 2] * 20_000


def test_long_keys_with_colliding_hashes_are_separate_groups(monkeypatch):
    monkeypatch.setattr(hashing, "CityHash64", len)
    keys = arrow_buffers.from_bytes([b"%1000d" % (index % 3) for index in range(900)])

    group_ids, first_indices = factorize_keys(keys)

    assert first_indices.tolist() == [0, 1, 2]
    assert group_ids.tolist() == [0, 1, 2] * 300


@pytest.mark.parametrize("function", [factorize_keys, sort_keys])
@pytest.mark.parametrize(("row_count", "distinct_count"), [(100, 100), (2000, 2000), (20_000, 10_000), (20_000, 90)])
def test_long_keys_are_copied_at_most_once(function, row_count, distinct_count, proxy_pool):
    """The memory budgets of a task assume this."""
    key_length = 4_000_000 // row_count
    keys = arrow_buffers.from_bytes([b"%*d" % (key_length, index * 7 % distinct_count) for index in range(row_count)])

    function(keys)

    assert proxy_pool.max_memory() < 1.1 * keys.nbytes
