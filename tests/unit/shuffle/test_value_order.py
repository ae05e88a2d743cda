"""`sort_values` produces one order for every group size and type of reduce function, or fails and names the key."""

import dataclasses
import functools
import math
from collections import namedtuple
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from tests.support.stage_harness import run_stage
from zmr import Job
from zmr.executor.error_classification import RecordError

MEMORY_LIMITS = [200_000, 10**9]
Reading = namedtuple("Reading", "level sensor")


@dataclasses.dataclass(order=True)
class Score:
    points: float


@functools.total_ordering
@dataclasses.dataclass
class Task:
    priority: int
    name: int

    def __lt__(self, other):
        return self.priority < other.priority


def sort_with_job(values, memory_bytes, sort_values=True):
    output = run_stage(
        Job(sort_values=sort_values), [("hot-key", value) for value in values], map_count=3, memory_bytes=memory_bytes
    )
    return [value for _, value in output.records]


def make_floats_with_nan():
    random = Random(0)
    return [math.nan if random.random() < 0.1 else random.randrange(-50, 50) / 2 for _ in range(1500)]


def sort_nan_last(numbers):
    return sorted(numbers, key=lambda number: (math.isnan(number), 0 if math.isnan(number) else number))


@pytest.mark.parametrize("memory_bytes", MEMORY_LIMITS)
@pytest.mark.parametrize(
    "make_value",
    [
        float,
        np.float32,
        Decimal,
        lambda item: (1, item),
        lambda item: [("a", item), None],
        lambda item: Reading(item, "a"),
    ],
    ids=["float", "numpy", "decimal", "tuple", "nested", "namedtuple"],
)
def test_nan_sorts_last(make_value, memory_bytes):
    numbers = make_floats_with_nan()

    result = sort_with_job(list(map(make_value, numbers)), memory_bytes)

    assert list(map(repr, result)) == [repr(make_value(number)) for number in sort_nan_last(numbers)]


@pytest.mark.parametrize("memory_bytes", MEMORY_LIMITS)
def test_nan_from_a_key_function_sorts_last_in_input_order(memory_bytes):
    numbers = make_floats_with_nan()

    result = sort_with_job(range(len(numbers)), memory_bytes, numbers.__getitem__)

    assert result == np.argsort(numbers, kind="stable").tolist()


@pytest.mark.parametrize("memory_bytes", MEMORY_LIMITS)
@pytest.mark.parametrize("sort_values", [True, lambda value: value])
@pytest.mark.parametrize("is_tuple", [False, True])
def test_nan_sorts_last_for_reduce_batch(is_tuple, sort_values, memory_bytes):
    numbers = make_floats_with_nan()
    job = Job(sort_values=sort_values, reduce_batch=lambda table: table)

    output = run_stage(job, [(0, (1, number) if is_tuple else number) for number in numbers], memory_bytes=memory_bytes)

    result = [row["value"]["1"] if is_tuple else row["value"] for row in output.records]
    assert repr(result) == repr(sort_nan_last(numbers))


@pytest.mark.parametrize("memory_bytes", MEMORY_LIMITS)
@pytest.mark.parametrize(
    "make_value",
    [
        lambda index: {index % 7},
        lambda index: (index % 2, frozenset({index % 7})),
        lambda index: Score(math.nan if index == 700 else -index),
        lambda index: None if index == 700 else index,
    ],
    ids=["sets", "sets in tuples", "nan in a dataclass", "none"],
)
def test_unordered_values_are_an_error(make_value, memory_bytes):
    with pytest.raises(RecordError, match="hot-key") as failure:
        sort_with_job(list(map(make_value, range(1500))), memory_bytes)

    assert isinstance(failure.value.__cause__, TypeError)


@pytest.mark.parametrize("memory_bytes", MEMORY_LIMITS)
@pytest.mark.parametrize(
    "make_value",
    [
        lambda index: Task(index % 5, index),
        lambda index: Score(index % 5),
        lambda index: set(range(index % 5)),
        lambda index: (-index, {index}, None),
        lambda index: (math.inf, -math.inf, 0.5)[index % 3],
    ],
    ids=["ties that are not equal", "dataclass", "nested sets", "unused unordered field", "infinities"],
)
def test_total_orders_match_sorted(make_value, memory_bytes):
    values = list(map(make_value, range(1500)))

    assert sort_with_job(values, memory_bytes) == sorted(values)


@pytest.mark.parametrize("memory_bytes", MEMORY_LIMITS)
def test_aware_datetimes_sort_by_instant(memory_bytes):
    zones = [ZoneInfo("Europe/Berlin"), ZoneInfo("Europe/Berlin"), UTC]
    start = datetime(2024, 10, 27, tzinfo=UTC)
    expected = [(start + timedelta(seconds=7 * index)).astimezone(zones[index % 3]) for index in range(1000)]

    result = sort_with_job(Random(0).sample(expected, len(expected)), memory_bytes)

    assert list(map(datetime.isoformat, result)) == list(map(datetime.isoformat, expected))
