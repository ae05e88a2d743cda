"""Aware datetimes are grouped by instant, also in the hour that a time zone repeats."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from tests.support.stage_harness import run_stage
from zmr import Job

BERLIN = ZoneInfo("Europe/Berlin")
FIRST_HOUR = datetime(2024, 10, 27, 2, tzinfo=BERLIN)
HOURS = [FIRST_HOUR, FIRST_HOUR.replace(fold=1)]


class Timestamp(datetime):
    pass


def convert_to_subclass(value):
    return Timestamp.combine(value.date(), value.timetz()).replace(fold=value.fold)


@pytest.mark.parametrize("map_count", [1, 7])
@pytest.mark.parametrize("job", [Job(combine=sum), Job(reduce=lambda key, values: [(key, len(values))])])
@pytest.mark.parametrize("make_key", [lambda hour: hour, lambda hour: ("a", (hour, 1.0)), convert_to_subclass])
def test_repeated_hour_is_two_groups(make_key, job, map_count):
    pairs = [(make_key(hour), 1) for hour in HOURS for _ in range(3000)]

    output = run_stage(job, pairs, map_count=map_count)

    assert repr(output.records) == repr([(make_key(hour), 3000) for hour in HOURS])


def test_repeated_hour_from_map_batch_is_two_groups():
    keys = pa.array([hour.astimezone(UTC) for hour in HOURS], pa.timestamp("us", "Europe/Berlin"))

    output = run_stage(Job(map_batch=lambda _: {"key": keys, "value": [1, 2]}, combine=sum), [0])

    assert [(key.isoformat(), total) for key, total in output.records] == [
        ("2024-10-27T02:00:00+02:00", 1),
        ("2024-10-27T02:00:00+01:00", 2),
    ]


def test_one_instant_in_two_zones_is_one_group():
    pairs = [(key, 1) for hour in HOURS for key in (hour, hour.astimezone(UTC))]

    assert repr(run_stage(Job(combine=sum), pairs).records) == repr([(hour, 2) for hour in HOURS])


def test_partition_function_may_return_the_repeated_hour():
    start = FIRST_HOUR.astimezone(UTC)
    pairs = [(minute, 1) for minute in range(120)] * 2

    def get_local_hour(minute):
        return (start + timedelta(hours=minute // 60)).astimezone(BERLIN)

    job = Job(partition=get_local_hour, combine=sum)
    parts = [run_stage(job, pairs, map_count=map_count, reducer_count=16).parts for map_count in (1, 4, 5)]

    assert parts[0] == parts[1] == parts[2]
    assert sorted(map(len, filter(None, parts[0]))) == [60, 60]
