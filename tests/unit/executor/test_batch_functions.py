"""`map_batch` and `reduce_batch`: Arrow types, grouping, joins and invalid results."""

from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from tests.support.stage_harness import run_stage
from zmr import Job
from zmr.errors import FatalError

KEY_COLUMNS = [
    pa.array(["b", "", "é"], pa.large_string()),
    pa.array(["b", None, "a"]).dictionary_encode(),
    pa.array([b"\0", b"", b"\xff"]),
    pa.array([3, -1, 2], pa.int8()),
    pa.array([2**64 - 1, 0, 2**63], pa.uint64()),
    pa.array([1.0, -0.0, 2.5], pa.float32()),
    pa.array([True, False, None]),
    pa.array([date(2020, 1, day) for day in (3, 1, 2)]),
    pa.array([datetime(2020, 1, day) for day in (3, 1, 2)], pa.timestamp("ns")),
    pa.array([{"a": "x", "b": 1}, {"a": "x", "b": 0}, {"a": "", "b": 2}]),
    pa.array([{"a": date(2020, 1, 1), "b": None}, None, {"a": date(2020, 1, 1), "b": 2}]),
]
VALUE_COLUMNS = [
    pa.array([1, None, 3], pa.int32()),
    pa.array([True, False, None]),
    pa.array([[1, None], None, []], pa.list_(pa.int16())),
    pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    pa.array([{"a": ["x"], "b": 1}, None, {"a": None, "b": 2}]),
    pa.array([Decimal("1.10"), None, Decimal("3.00")]),
    pa.array([datetime(2020, 1, 1)] * 3, pa.timestamp("ms", "UTC")),
    pa.nulls(3),
]


def make_row_selector(keys, values):
    """Return a `map_batch` function whose input records are row indices into `keys` and `values`."""
    return lambda batch: pa.table({"key": keys.take(batch["record"]), "value": values.take(batch["record"])})


@pytest.mark.parametrize("column", KEY_COLUMNS, ids=lambda column: str(column.type))
def test_arrow_keys_are_partitioned_like_python_keys(column):
    keys = [tuple(key.values()) if isinstance(key, dict) else key for key in column.to_pylist()]
    row_indices = [0, 1, 2, 1, 0]

    per_batch_output = run_stage(
        Job(map_batch=make_row_selector(column, pa.array(range(3)))), row_indices, map_count=2, reducer_count=3
    )
    per_record_output = run_stage(Job(), [(keys[row], row) for row in row_indices], map_count=2, reducer_count=3)

    assert repr(per_batch_output.parts) == repr(per_record_output.parts)


@pytest.mark.parametrize("memory_bytes", [100_000, 10**9])
@pytest.mark.parametrize("column", VALUE_COLUMNS, ids=lambda column: str(column.type))
def test_arrow_values_preserve_their_type(column, memory_bytes):
    def check_value_type(table):
        assert table["value"].type == column.type
        return table

    row_indices = [2, 0, 1] * 250
    output = run_stage(
        Job(map_batch=make_row_selector(pa.array(range(3)), column), reduce_batch=check_value_type),
        row_indices,
        map_count=3,
        memory_bytes=memory_bytes,
    )

    assert output.records == [{"key": row, "value": column[row].as_py()} for row in sorted(row_indices)]


@pytest.mark.parametrize("sort_values", [False, True, lambda value: -value])
def test_reduce_batch_receives_complete_groups_in_order(sort_values):
    pairs = [(f"k{index * index % 97:02}", index * 7919 % 1000) for index in range(5000)]
    tables = []

    def collect_groups(table):
        tables.append(table)
        return table.group_by("key", use_threads=False).aggregate([("value", "list")]).sort_by("key")

    output = run_stage(
        Job(reduce_batch=collect_groups, sort_values=sort_values), pairs, map_count=3, memory_bytes=500_000
    )

    sort_key = {False: lambda value: 0, True: None}.get(sort_values, sort_values)
    assert len(tables) > 1
    assert output.records == [
        {"key": key, "value_list": sorted((value for pair_key, value in pairs if pair_key == key), key=sort_key)}
        for key in sorted(dict(pairs))
    ]


def test_sum_of_narrow_integers_does_not_overflow():
    job = Job(map_batch=make_row_selector(pa.array("ab"), pa.array([100, -100], pa.int8())), combine=sum)

    assert run_stage(job, [0, 1] * 1000, memory_bytes=100_000).records == [("a", 100_000), ("b", -100_000)]


def test_reduce_batch_receives_tuples_and_dicts_as_structs():
    output = run_stage(Job(reduce_batch=lambda table: table), [(("a", 1.0), {"n": 1})])

    assert repr(output.records) == repr([{"key": {"0": "a", "1": 1.0}, "value": {"n": 1}}])


def test_reduce_batch_receives_one_table_per_join_input():
    def join_tables(users, orders):
        return users.rename_columns(["key", "name"]).join(orders, "key", join_type="inner", use_threads=False)

    inputs = {"users": [(1, "ann"), (2, "bob")], "orders": [(0, 4), (2, 5), (2, 6)]}

    records = run_stage(Job(map=dict.fromkeys(inputs), reduce_batch=join_tables), inputs).records

    assert sorted(tuple(record.values()) for record in records) == [(2, "bob", 5), (2, "bob", 6)]


def test_oversized_group_error_names_the_key():
    with pytest.raises(FatalError, match="key 'hot' has 9,000 values"):
        run_stage(Job(reduce_batch=lambda table: table), [("hot", 1)] * 9000, memory_bytes=100_000)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (7, "must return an Arrow table"),
        ({"word": ["a"], "value": [1]}, "columns 'key' and 'value'"),
        ({"key": np.array([np.nan]), "value": [1]}, "NaN"),
        ({"key": [[1]], "value": [1]}, "type list"),
    ],
)
def test_invalid_map_batch_result_is_rejected(result, message):
    with pytest.raises(FatalError, match=message):
        run_stage(Job(map_batch=lambda batch: result), [0])


def test_map_batch_may_yield_multiple_batches_and_none():
    def emit_batch_twice(batch):
        yield from (batch, None, batch.slice(0, 0), batch)

    output = run_stage(Job(map_batch=emit_batch_twice, reducers=0), [7])

    assert output.records == [{"record": 7}] * 2
    assert output.counters["zmr.output_records"] == 2
