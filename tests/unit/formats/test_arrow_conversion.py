"""Conversions to Arrow either preserve each value or fail with an error that names it."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

import zmr
from tests.support.format_harness import read_records, write_part
from tests.support.stage_harness import run_stage
from zmr.errors import FatalError

DATE, DATETIME = date(2024, 1, 1), datetime(2024, 1, 1, 1)
BERLIN = ZoneInfo("Europe/Berlin")

# Each case has two values with no common Arrow type, and text that identifies one of them.
INCOMPATIBLE_VALUES = {
    "date, datetime": ([DATE, DATETIME], "date"),
    "naive, aware": ([DATETIME, DATETIME.replace(tzinfo=UTC)], "datetime"),
    "str, bytes": (["a", b"a"], "b'a'"),
    "float, bool": ([1.5, True], "True"),
    "numpy bool, int": ([np.True_, 2], "True"),
    "large int, float": ([2**53 + 1, 0.5], str(2**53 + 1)),
    "timedelta, int": ([timedelta(1), 5], "5"),
    "time, int": ([time(1), 5], "5"),
    "uuid, bytes": ([UUID(int=1), b"a" * 16], "aaaa"),
    "in lists": ([[DATE], [DATETIME]], "date"),
    "in dicts": ([{"a": "x"}, {"a": b"x"}], "b'x'"),
    "in tuples": ([(DATE, DATE), (DATE, DATETIME)], "date"),
    "list, str": ([["a"], "bc"], "bc"),
}
COMPATIBLE_VALUES = {
    "int, float": [1, 2.5],
    "unsigned": [1, 2**64 - 1],
    "decimal scales": [Decimal("1E+3"), Decimal("0.001"), Decimal(10**37)],
    "decimal, int": [Decimal("1.5"), 1000],
    "time zones": [datetime(2024, 1, 1, tzinfo=BERLIN), DATETIME.replace(tzinfo=UTC)],
    "numpy integers": [np.uint8(200), np.int8(-1), 70_000],
    "numpy unsigned": [np.uint64(5), -1],
    "numpy floats": [np.float16(1.5), 2049, np.float32(0.25)],
    "numpy dates": [np.datetime64("2024-01-02"), DATE],
    "numpy datetimes": [np.datetime64("2024-01-01T00:00:01"), DATETIME.replace(microsecond=1)],
    "numpy durations": [np.timedelta64(1, "s"), timedelta(microseconds=1)],
    "empty list": [[], [1], None, [2.5]],
}


def parametrize_cases(names, cases):
    return pytest.mark.parametrize(names, list(cases.values()), ids=list(cases))


def count_rows(table):
    return table.group_by("key", use_threads=False).aggregate([("value", "count")])


@pytest.mark.parametrize(
    "keys",
    [
        [DATE, DATETIME],
        [DATETIME, DATETIME.replace(tzinfo=UTC)],
        ["a", b"a"],
        [0.5, 2**53, 2**53 + 1],
        [True, 2.5],
        ["a", None, 1, DATE],
    ],
    ids=repr,
)
def test_distinct_keys_of_different_types_stay_separate_in_reduce_batch(keys):
    records = zmr.evaluate(zmr.Job(reduce_batch=count_rows, reducers=1), [(key, 1) for key in keys * 2])

    assert records == [{"key": key, "value_count": 2} for key in keys]


def test_join_preserves_groups_when_key_types_differ():
    def count_inputs(left, right):
        key = (left if len(left) else right)["key"][:1]
        return {"key": key, "left": [len(left)], "right": [len(right)]}

    inputs = {"left": [("a", 1), (DATE, 1), (DATE, 1)], "right": [(DATE, 1), (DATETIME, 1)]}

    records = run_stage(zmr.Job(map=dict.fromkeys(inputs), reduce_batch=count_inputs), inputs).records

    assert [tuple(record.values()) for record in records] == [("a", 1, 0), (DATE, 2, 1), (DATETIME, 0, 1)]


@pytest.mark.parametrize("map_count", [1, 2])
@parametrize_cases(("values", "named_value"), INCOMPATIBLE_VALUES)
def test_incompatible_values_of_one_key_are_rejected_in_reduce_batch(values, named_value, map_count):
    with pytest.raises(FatalError, match=f"column 'value.*{named_value}"):
        run_stage(zmr.Job(reduce_batch=lambda table: table), [("k", value) for value in values], map_count=map_count)


@parametrize_cases(("values", "named_value"), INCOMPATIBLE_VALUES)
def test_incompatible_values_returned_by_a_batch_function_are_rejected(values, named_value):
    with pytest.raises(FatalError, match=f"column 'x.*{named_value}"):
        run_stage(zmr.Job(map_batch=lambda batch: {"x": values}, reducers=0), [0])


@parametrize_cases(("values", "named_value"), INCOMPATIBLE_VALUES)
def test_incompatible_values_are_rejected_by_the_parquet_writer(tmp_path, values, named_value):
    # The writer converts its first row alone, so a leading null puts both values in one batch.
    with pytest.raises(FatalError, match=f"column 'x.*{named_value}"):
        write_part("parquet", tmp_path, [{"x": value} for value in [None, *values]])
    with pytest.raises(FatalError, match="column 'x"):
        write_part("parquet", tmp_path, [{"x": value} for value in values])


@parametrize_cases("values", COMPATIBLE_VALUES)
def test_compatible_values_are_preserved_in_any_order_and_batching(tmp_path, values):
    for ordered in (values, values[::-1]):
        rows = [{"x": value} for value in ordered]
        pairs = [("k", value) for value in ordered]
        assert read_records("parquet", write_part("parquet", tmp_path, rows)) == rows
        assert read_records("parquet", write_part("parquet", tmp_path, [{"x": None}, *rows]))[1:] == rows
        for map_count in (1, len(values)):
            records = run_stage(zmr.Job(reduce_batch=lambda table: table), pairs, map_count=map_count).records
            assert [record["value"] for record in records] == ordered


@pytest.mark.parametrize("map_count", [1, 3])
def test_tuples_are_structs_in_reduce_batch_at_any_split_size(map_count):
    pairs = [("k", (DATE, 1)), ("k", None), ("k", (DATE, 2))]

    records = run_stage(zmr.Job(reduce_batch=lambda table: table), pairs, map_count=map_count).records

    assert [record["value"] for record in records] == [{"0": DATE, "1": 1}, None, {"0": DATE, "1": 2}]


def test_batch_function_may_return_lists_of_scalars_and_numpy_arrays():
    columns = {"a": [pa.scalar(1), None], "b": np.array(["x\0y", "z"]), "c": range(2), "d": [np.arange(2), [0.5]]}

    records = run_stage(zmr.Job(map_batch=lambda batch: columns, reducers=0), [0]).records

    assert records == [{"a": 1, "b": "x\0y", "c": 0, "d": [0, 1]}, {"a": None, "b": "z", "c": 1, "d": [0.5]}]


@pytest.mark.parametrize("arrow_type", [pa.timestamp("ns"), pa.time64("ns"), pa.duration("ns")], ids=str)
def test_keys_that_differ_by_nanoseconds_are_rejected(arrow_type):
    columns = {"key": pa.array([1001, 1002], arrow_type), "value": [1, 1]}

    with pytest.raises(FatalError, match="1001"):
        run_stage(zmr.Job(map_batch=lambda batch: columns), [0])


@pytest.mark.parametrize("as_batch", [False, True])
@pytest.mark.parametrize(
    ("value", "declared"),
    [
        (DATETIME, pa.date32()),
        (DATETIME, pa.timestamp("us", "UTC")),
        (DATETIME.replace(tzinfo=BERLIN), pa.timestamp("us")),
        (timedelta(microseconds=1), pa.duration("s")),
        (5, pa.duration("s")),
        (2, pa.bool_()),
        (True, pa.int64()),
        (1e300, pa.float32()),
        (300, pa.int8()),
        ("007", pa.int64()),
        (b"a", pa.dictionary(pa.int32(), pa.string())),
        ({"a": 1, "b": 2}, pa.struct({"a": pa.int64()})),
        ({"a": 1.5}, pa.map_(pa.string(), pa.int64())),
    ],
    ids=str,
)
def test_declared_type_never_changes_a_value(tmp_path, value, declared, as_batch):
    rows, batches = ([], [pa.record_batch({"x": [value]})]) if as_batch else ([{"x": value}], [])

    with pytest.raises(FatalError, match="column 'x"):
        write_part(zmr.Parquet(schema={"x": declared}), tmp_path, rows, batches=batches)


def test_batches_of_different_layouts_and_units_have_one_schema(tmp_path):
    first = {"s": pa.array(["a"]).dictionary_encode(), "t": pa.array([DATETIME], pa.timestamp("ms")), "n": [1]}
    second = {"s": pa.array(["b"], pa.large_string()), "t": [DATETIME.replace(microsecond=1)], "n": [Decimal("0.5")]}
    batches = [pa.record_batch(first), pa.record_batch(second)]
    expected = [row for batch in batches for row in batch.to_pylist()]

    assert read_records("parquet", write_part("parquet", tmp_path, batches=batches)) == expected


@pytest.mark.parametrize("split_size", [30, "1MB"])
def test_parts_with_signed_and_unsigned_integers_have_one_schema(embedded_cluster, tmp_path, split_size):
    rows = [{"hash": value} for value in (1, 2, 3, 4, 2**64 - 1, 5)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = zmr.Job(read="jsonl", map=lambda row: [row], reducers=0, write="parquet")

    embedded_cluster.run(job, input=tmp_path / "in.jsonl", output=tmp_path / "out", split_size=split_size)

    assert list(zmr.read(tmp_path / "out")) == rows
