"""Every Parquet type that zmr reads is written back with the same values."""

import json
import pickle
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr
from tests.support.format_harness import read_batches, read_records, write_part
from zmr.errors import FatalError

STRING_MAP = pa.map_(pa.string(), pa.string())
INTEGER_MAP = pa.map_(pa.int64(), pa.float64())
MAP_COLUMNS = {
    "string_map": pa.array([[], None, [("a", "b"), ("a", None)]], STRING_MAP),
    "count_map": pa.array([[("a", None)], [("a", 1)], []], pa.map_(pa.string(), pa.int64())),
    "integer_map": pa.array([None, [(1, 0.5)], []], INTEGER_MAP),
    "date_map": pa.array([[(date(2024, 1, 1), [1])], [], None], pa.map_(pa.date32(), pa.list_(pa.int64()))),
    "empty_map": pa.array([[], None, []], STRING_MAP),
    "nested_map": pa.array([[("a", [])], [("b", None)], [("c", [(1, 0.5)])]], pa.map_(pa.string(), INTEGER_MAP)),
    "map_list": pa.array([[], [None, []], [[("a", "b")]]], pa.list_(STRING_MAP)),
    "map_struct": pa.array([None, {"m": None}, {"m": [("a", "b")]}], pa.struct({"m": STRING_MAP})),
}
SCALAR_EXTREMES = [
    *(
        (pa.from_numpy_dtype(dtype), int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        for dtype in map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))
    ),
    *((arrow_type, -0.5, float("inf")) for arrow_type in (pa.float16(), pa.float32(), pa.float64())),
    *((arrow_type, "", "é") for arrow_type in (pa.string(), pa.large_string(), pa.string_view())),
    *((arrow_type, b"\0", b"\xff") for arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1))),
    *(
        (create_type(9, 2), Decimal("0.00"), Decimal("-1234567.89"))
        for create_type in (pa.decimal32, pa.decimal64, pa.decimal128)
    ),
    *((arrow_type, date.min, date.max) for arrow_type in (pa.date32(), pa.date64())),
    *((arrow_type, time(0), time(23, 59, 59)) for arrow_type in (pa.time32("ms"), pa.time64("us"), pa.time64("ns"))),
    *((pa.timestamp(unit), datetime(1700, 1, 1), datetime(2200, 1, 1, 1)) for unit in ("s", "ms", "us", "ns")),
    *((pa.duration(unit), timedelta(-1), timedelta(seconds=1)) for unit in ("s", "ms", "us", "ns")),
    *(
        (create_type(pa.int64()), [], [1, None])
        for create_type in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
    ),
    (pa.null(), None, None),
    (pa.bool_(), False, True),
    (pa.decimal256(76, 10), Decimal("1E-10"), Decimal(10**65)),
    (pa.timestamp("us"), datetime.min, datetime.max),
    (pa.timestamp("us", "Europe/Berlin"), datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 7, 1, tzinfo=UTC)),
    (pa.uuid(), UUID(int=0), UUID(int=2**128 - 1)),
    (pa.json_(), "{}", "[1]"),
    (pa.dictionary(pa.int32(), pa.string()), "a", "b"),
    (pa.struct({"a": pa.int8(), "b": pa.list_(pa.string())}), {"a": None, "b": None}, {"a": 1, "b": ["x"]}),
]
OTHER_COLUMNS = {
    **{
        f"c{index}": pa.array([minimum, None, maximum], arrow_type)
        for index, (arrow_type, minimum, maximum) in enumerate(SCALAR_EXTREMES)
    },
    "fixed_list": pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.int64(), 2)),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2)),
    "uuid_list": pa.array([[bytes(16)], None, []], pa.list_(pa.binary(16))).cast(pa.list_(pa.uuid())),
    "dotted.name": pa.array([1, 2, 3]),
}


def pack_rows(batch):
    return {"key": np.zeros(len(batch), int), "value": batch.to_struct_array()}


def unpack_rows(table):
    return pa.Table.from_struct_array(table["value"])


COPY_JOBS = {
    "map": {"map": lambda row: [row], "reducers": 0},
    "map_batch": {"map_batch": lambda batch: batch, "reducers": 0},
    "map, reduce": {"map": lambda row: [(0, row)], "reduce": lambda key, rows: iter(rows), "reducers": 1},
    "map, reduce_batch": {"map": lambda row: [(0, row)], "reduce_batch": unpack_rows, "reducers": 1},
    "map_batch, reduce": {"map_batch": pack_rows, "reduce": lambda key, rows: iter(rows), "reducers": 1},
    "map_batch, reduce_batch": {"map_batch": pack_rows, "reduce_batch": unpack_rows, "reducers": 1},
}


def copy_file(cluster, path, output_directory, functions, schema=None, **options):
    job = zmr.Job(read="parquet", write=zmr.Parquet(schema=schema), **functions)
    cluster.run(job, input=path, output=output_directory, **options)
    return pa.concat_tables(map(pq.read_table, sorted(output_directory.glob("*.parquet"))))


@pytest.mark.parametrize(("job_name", "split_count"), [*((name, 5) for name in COPY_JOBS), ("map", 1)])
def test_maps_are_copied_as_maps(embedded_cluster, tmp_path, job_name, split_count):
    functions = COPY_JOBS[job_name]
    table, path = pa.table(MAP_COLUMNS), tmp_path / "in.parquet"
    pq.write_table(table, path, row_group_size=3 // split_count or 1)

    copied = copy_file(
        embedded_cluster, path, tmp_path / "out", functions, split_size=path.stat().st_size // split_count + 1
    )

    assert copied.schema.types == table.schema.types
    assert copied.to_pylist() == table.to_pylist()


@pytest.mark.parametrize(
    ("job_name", "has_schema"), [*((name, False) for name in COPY_JOBS), ("map", True), ("map_batch", True)]
)
def test_every_type_is_copied_with_equal_values(embedded_cluster, tmp_path, job_name, has_schema):
    table, path = pa.table(OTHER_COLUMNS | MAP_COLUMNS), tmp_path / "in.parquet"
    pq.write_table(table, path, row_group_size=1)
    functions, schema = COPY_JOBS[job_name], table.schema if has_schema else None

    copied = copy_file(embedded_cluster, path, tmp_path / "out", functions, schema, split_size=path.stat().st_size // 5)

    assert copied.to_pydict() == table.to_pydict()


@pytest.mark.parametrize("job_name", ["map", "map_batch", "map, reduce_batch", "map_batch, reduce"])
def test_public_samples_are_copied_with_equal_values(embedded_cluster, samples, tmp_path, job_name):
    functions = COPY_JOBS[job_name]
    paths = sorted((samples / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        assert (
            copy_file(embedded_cluster, path, tmp_path / path.stem, functions).to_pylist()
            == pq.read_table(path).to_pylist()
        )


def test_map_is_a_list_of_pairs_in_records_and_in_json(tmp_path):
    pq.write_table(pa.table({"m": pa.array([[("a", "b")]], STRING_MAP)}), tmp_path / "in.parquet")

    records = read_records("parquet", tmp_path / "in.parquet")

    assert records == [{"m": [("a", "b")]}]
    assert json.loads(write_part("jsonl", tmp_path, records).read_text()) == {"m": [["a", "b"]]}


def test_dict_with_non_string_keys_is_written_as_a_map(tmp_path):
    table = pq.read_table(write_part("parquet", tmp_path, [{"m": {}}, {"m": {1: 0.5}}, {"m": {}}]))

    assert table["m"].type == INTEGER_MAP
    assert table["m"].to_pylist() == [[], [(1, 0.5)], []]


@pytest.mark.parametrize("read_rows", [read_records, read_batches])
def test_int96_timestamps_are_exact_at_both_ends_of_the_range(tmp_path, read_rows):
    timestamps = [datetime.min, datetime(1969, 12, 31, 23, 59, 59, 999999), None, datetime.max]
    maps = pa.array([[("a", timestamp)] for timestamp in timestamps], pa.map_(pa.string(), pa.timestamp("us")))
    table = pa.table({"t": timestamps, "nested": [{"n": 1, "t": [timestamp]} for timestamp in timestamps], "m": maps})
    pq.write_table(table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)

    assert read_rows("parquet", tmp_path / "in.parquet") == table.to_pylist()


def test_int96_nanoseconds_are_preserved_in_batches(embedded_cluster, tmp_path):
    table = pa.table({"precise": pa.array([-1, 1001], pa.timestamp("ns")), "distant": [datetime.min, datetime.max]})
    pq.write_table(table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)

    assert copy_file(embedded_cluster, tmp_path / "in.parquet", tmp_path / "out", COPY_JOBS["map_batch"]) == table


def test_int96_nanoseconds_outside_the_nanosecond_range_are_rejected(tmp_path):
    path = tmp_path / "in.parquet"
    options = {"use_dictionary": False, "compression": "none", "use_deprecated_int96_timestamps": True}
    pq.write_table(pa.table({"t": [datetime(9999, 12, 31, 1)]}), path, **options)
    # The first 8 bytes of an INT96 value are the nanoseconds since midnight.
    hour = 3600 * 10**9
    path.write_bytes(path.read_bytes().replace(hour.to_bytes(8, "little"), (hour + 1).to_bytes(8, "little")))

    with pytest.raises(FatalError, match=r"column 't'.*9999-12-31"):
        read_batches("parquet", path)


@pytest.mark.parametrize(
    "arrow_type", [pa.timestamp("ns"), pa.timestamp("ns", "Europe/Berlin"), pa.time64("ns"), pa.duration("ns")], ids=str
)
def test_nanoseconds_survive_records_and_pickling(tmp_path, arrow_type):
    column = pa.array([1001, None, 2000, 5 if pa.types.is_time(arrow_type) else -1], arrow_type)
    columns = {"flat": column, "list": pa.ListArray.from_arrays([0, 2, 2, 3, 4], column)}
    columns["struct"] = pa.StructArray.from_arrays([column], ["t"])
    columns["map"] = pa.MapArray.from_arrays([0, 2, 2, 3, 4], list("abcd"), column)
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")

    records = pickle.loads(pickle.dumps(read_records("parquet", tmp_path / "in.parquet")))

    assert "00:00.000001001" in str(records[0]["flat"])
    assert records[0]["flat"] < records[2]["flat"]
    assert pq.read_table(write_part("parquet", tmp_path / "out", records)).equals(pa.table(columns))
