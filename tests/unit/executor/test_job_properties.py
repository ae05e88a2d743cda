"""Seeded random jobs, compared with MapReduce in plain Python.

Each seed selects the key and value types, the split count, the memory limit, the partitioner and the types of map and
reduce function. Set ZMR_TEST_SEED_COUNT to run more seeds.
"""

import enum
import math
import os
from collections import Counter, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import chain
from random import Random
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

import zmr
from tests.support import oracle
from tests.support.stage_harness import ListReader, run_stage

SEEDS = range(int(os.environ.get("ZMR_TEST_SEED_COUNT", "24")))
BERLIN = ZoneInfo("Europe/Berlin")
ZONES = [BERLIN, BERLIN, ZoneInfo("America/New_York"), ZoneInfo("Australia/Lord_Howe"), UTC, oracle.UTC_PLUS_2]
OFFSET_CHANGES = [
    datetime(2024, 10, 27, 1, tzinfo=UTC),
    datetime(2024, 3, 31, 1, tzinfo=UTC),
    datetime(2024, 11, 3, 6, tzinfo=UTC),
    datetime(2024, 4, 6, 15, tzinfo=UTC),
]
Cell = namedtuple("Cell", "row column")


class Level(enum.IntEnum):
    LOW = 1


class Name(str):
    __slots__ = ()


def make_instant(random):
    return random.choice(OFFSET_CHANGES) + timedelta(minutes=30 * random.randint(-3, 3))


def make_zoned_datetime(random):
    return make_instant(random).astimezone(random.choice(ZONES))


def make_local_datetime(random):
    """Return a datetime near a DST change. Include nonexistent local times, and `fold` where it has no effect."""
    month, day = random.choice([(3, 31), (10, 27)])
    return datetime(
        2024, month, day, random.randint(1, 3), fold=random.randrange(2), tzinfo=random.choice([BERLIN, None])
    )


def make_time(random):
    zone = random.choice([None, UTC, BERLIN, timezone(-timedelta(hours=23))])
    return time(random.choice([0, 2, 23]), fold=random.randrange(2), tzinfo=zone)


def make_shared_value(random):
    shared = [random.randrange(9)]
    return {"a": shared, "b": [shared]}


KEY_FACTORIES = [
    make_zoned_datetime,
    make_local_datetime,
    make_time,
    lambda random: (random.choice("ab"), make_zoned_datetime(random)),
    lambda random: Cell(make_local_datetime(random), random.choice([1, 1.0, Level.LOW])),
    lambda random: random.choice([Level.LOW, 1, Name("a"), "a", Cell(1, 2), (1, 2.0)]),
    lambda random: random.choice([np.int8(1), np.float32(0.5), 0.5, np.str_("a"), np.datetime64("2020-01-02")]),
]
VALUE_FACTORIES = [
    *oracle.VALUE_FACTORIES,
    *KEY_FACTORIES,
    make_shared_value,
    lambda random: {"id": random.randrange(9), "text": "x" * random.choice([1, 5000]), "ratio": math.nan},
    lambda random: {"id": 2**136 - 1, "page": random.choice(["/", None, ["/"]])},
    lambda random: random.choice([Decimal("1.10"), UUID(int=1), 1j, range(3), frozenset({1}), Counter("aab")]),
    lambda random: random.choice([np.arange(3), date(2020, 1, 2), timedelta(1)]),
]
ARROW_FACTORIES = [
    (pa.string(), lambda random: random.choice(["", "a", "é\0", "b" * 300])),
    (pa.binary(), lambda random: bytes(random.choices([0, 255], k=2))),
    (pa.int64(), lambda random: random.choice([0, 2**53, -(2**63)]) + random.randrange(9)),
    (pa.float64(), lambda random: random.randint(-9, 9) / 2),
    (pa.bool_(), lambda random: random.random() < 0.5),
    (pa.date32(), lambda random: date(2024, 1, random.randint(1, 9))),
    (pa.time64("us"), lambda random: time(random.randrange(5))),
    (pa.duration("us"), lambda random: timedelta(random.randint(-3, 3), 1)),
    (pa.timestamp("us"), lambda random: make_instant(random).replace(tzinfo=None)),
    (pa.timestamp("us", "Europe/Berlin"), lambda random: make_instant(random).astimezone(BERLIN)),
]


def convert_numpy_scalars(key):
    return key.item() if isinstance(key, np.generic) else key


def get_sort_key(key):
    """Return a sort key with the documented order and equality of keys, computed without zmr."""
    if isinstance(key, tuple):
        return 10, tuple(map(get_sort_key, key))
    if isinstance(key, datetime):
        return (5, key) if key.utcoffset() is None else (6, key.astimezone(UTC))
    if isinstance(key, time):
        return 7 if key.utcoffset() is None else 8, key
    type_ranks = {str: 0, type(None): 1, int: 2, float: 2, bytes: 3, date: 4, timedelta: 9}
    return next(rank for key_type, rank in type_ranks.items() if isinstance(key, key_type)), key


def group_pairs(pairs):
    groups = {}
    for key, value in pairs:
        python_key = convert_numpy_scalars(key)
        groups.setdefault(get_sort_key(python_key), (python_key, []))[1].append(value)
    return [groups[sort_key] for sort_key in sorted(groups)]


def make_pairs(random, value_factories):
    pairs = []
    for _ in range(random.randint(1, 3)):
        make_key = random.choice(KEY_FACTORIES) if random.random() < 0.6 else oracle.choose_key_factory(random)
        make_value = random.choice(value_factories)
        pairs += [(make_key(random), make_value(random)) for _ in range(random.choice([1, 40, 500]))]
    return pairs


def choose_options(random):
    records_per_block = random.choice([7, 1000])
    return {
        "map_count": random.choice([1, 2, 7]),
        "reducer_count": random.choice([1, 3]),
        "memory_bytes": random.choice([100_000, 10**9]),
        "make_reader": lambda records_by_path: ListReader(records_by_path, records_per_block),
    }


def choose_partitioner(random):
    return random.choice(["hash", "range", lambda key: key[:1] if isinstance(key, tuple) else key])


def assert_parts_match(parts, expected, partition):
    """Assert that each part is in key order, each key is in one part, and range parts are globally sorted."""
    expected_rows = [(get_sort_key(key), repr((key, value))) for key, value in expected]
    assert sum(map(len, parts)) == len(expected)
    for part in [list(chain.from_iterable(parts))] if partition == "range" else parts:
        part_keys = {get_sort_key(key) for key, _ in part}
        assert list(map(repr, part)) == [text for sort_key, text in expected_rows if sort_key in part_keys]


def list_values(key, values):
    yield key, list(values)


@pytest.mark.parametrize("seed", SEEDS)
def test_per_record_job_matches_the_oracle(seed):
    random = Random(f"records {seed}")
    pairs, partition = make_pairs(random, VALUE_FACTORIES), choose_partitioner(random)
    map_function = random.choice([{}, {"map": lambda pair: [pair]}, {"map_split": iter}])
    job = zmr.Job(reduce=list_values, partition=partition, **map_function)

    output = run_stage(job, pairs, **choose_options(random), **random.choice([{}, {}, {"max_skipped_records": 1}]))

    assert_parts_match(output.parts, group_pairs(pairs), partition)


@pytest.mark.parametrize("seed", SEEDS)
def test_combiner_matches_the_oracle(seed):
    random = Random(f"combine {seed}")
    pairs, partition = make_pairs(random, [lambda random: random.randint(-9, 9)]), choose_partitioner(random)
    combine = random.choice([sum, max, lambda values: values[0]])

    output = run_stage(zmr.Job(combine=combine, partition=partition), pairs, **choose_options(random))

    assert_parts_match(output.parts, [(key, combine(values)) for key, values in group_pairs(pairs)], partition)


@pytest.mark.parametrize("seed", SEEDS)
def test_batch_job_matches_the_oracle(seed):
    random = Random(f"batches {seed}")
    (key_type, make_key), (value_type, make_value) = random.choices(ARROW_FACTORIES, k=2)
    pairs = [(make_key(random), make_value(random)) for _ in range(random.choice([1, 40, 300]))]
    partition, sort_values = choose_partitioner(random), random.choice([False, True, lambda value: value])

    def map_batch(batch):
        keys, values = zip(*(pairs[index] for index in batch["record"].to_pylist()), strict=True)
        return {"key": pa.array(keys, key_type), "value": pa.array(values, value_type)}

    def reduce_pairs(key, values):
        return [{"key": key, "value": value} for value in values]

    map_function = random.choice([{"map_batch": map_batch}, {"map": lambda index: [pairs[index]]}])
    reduce_function = random.choice([{"reduce_batch": lambda table: table}, {"reduce": reduce_pairs}])
    job = zmr.Job(partition=partition, sort_values=sort_values, **map_function, **reduce_function)

    output = run_stage(
        job, list(range(len(pairs))), **choose_options(random) | {"memory_bytes": random.choice([400_000, 10**9])}
    )

    expected = [
        (key, value)
        for key, values in group_pairs(pairs)
        for value in (sorted(values, key=get_sort_key) if sort_values else values)
    ]
    assert_parts_match([[(row["key"], row["value"]) for row in part] for part in output.parts], expected, partition)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_output_files_do_not_depend_on_split_size_or_memory(seed, tmp_path):
    random = Random(f"files {seed}")
    pairs = make_pairs(random, VALUE_FACTORIES)
    (tmp_path / "input").write_text("".join(f"{index}\n" for index in range(len(pairs))))
    job = zmr.Job(map=lambda line: [pairs[int(line)]], reducers=0)
    job = job.then(reduce=lambda key, values: [(key, values)], reducers=2, write="zmr")

    outputs = []
    for name, options in {"default": {}, "small": {"split_size": "1000B", "memory": "1MB"}}.items():
        zmr.run(job, input=tmp_path / "input", output=tmp_path / name, sequential=True, **options)
        outputs.append([path.read_bytes() for path in sorted((tmp_path / name).glob("part-*"))])

    assert outputs[0] == outputs[1]
    records = sorted(zmr.read(tmp_path / "small"), key=lambda record: get_sort_key(record[0]))
    assert list(map(repr, records)) == [repr((key, tuple(values))) for key, values in group_pairs(pairs)]
