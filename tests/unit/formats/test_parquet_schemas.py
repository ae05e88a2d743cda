"""Parquet files whose schemas are empty, incomplete or different from each other."""

import json
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr
from tests.support.format_harness import read_batches, read_records, write_part
from zmr.errors import FatalError


def copy_jsonl(cluster, directory, rows, writer="parquet", **options):
    (directory / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = zmr.Job(read="jsonl", map=lambda row: [row], reducers=0, write=writer)
    cluster.run(job, input=directory / "in.jsonl", output=directory / "out", **options)
    return directory / "out"


@pytest.mark.parametrize("split_size", [16, None])
def test_empty_dicts_are_written_at_any_split_size(embedded_cluster, tmp_path, split_size):
    rows = [{}] * 8 + [{"always": {}, "rarely": {}, "nested": [{"a": {}}]}, {"always": None, "rarely": {"a": 1}}]

    output_directory = copy_jsonl(embedded_cluster, tmp_path, rows, split_size=split_size)

    expected = [{"always": None, "rarely": None, "nested": None}] * 8
    expected += [{"always": {}, "rarely": {"a": None}, "nested": [{"a": {}}]}]
    expected += [{"always": None, "rarely": {"a": 1}, "nested": None}]
    assert list(zmr.read(output_directory)) == expected
    assert len({pq.read_schema(path) for path in output_directory.glob("*.parquet")}) == 1


@pytest.mark.parametrize("rows", [[], [{}, {}]])
def test_file_without_fields_has_one_column_for_other_engines(tmp_path, rows):
    path = write_part("parquet", tmp_path, rows)

    assert pq.read_schema(path).names == ["_empty"]
    assert read_records("parquet", path) == rows


@pytest.mark.parametrize("schema", [None, {"day": "int64"}])
def test_all_columns_may_be_partition_columns(embedded_cluster, tmp_path, schema):
    rows = [{"day": 1}, {"day": 1}, {"day": 2}]

    assert list(zmr.read(copy_jsonl(embedded_cluster, tmp_path, rows, zmr.Parquet(by="day", schema=schema)))) == rows


@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 2), (2, 0)])
def test_multidimensional_array_is_written_as_nested_lists(tmp_path, shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    rows = [{"a": array}, {"a": np.asfortranarray(array)}]

    assert read_records("parquet", write_part("parquet", tmp_path, rows)) == [{"a": array.tolist()}] * 2
    job = zmr.Job(read="parquet", map_batch=lambda _: {"a": np.asfortranarray(array)}, reducers=0, write="parquet")
    zmr.run(job, input=tmp_path / "part-00000.parquet", output=tmp_path / "out", sequential=True)
    assert list(zmr.read(tmp_path / "out")) == [{"a": row} for row in array.tolist()]


@pytest.mark.parametrize("read_rows", [read_records, read_batches])
def test_columns_select_struct_fields_and_missing_ones_are_null(tmp_path, read_rows):
    rows = [{"a": {"b": 1, "c": {"d": 2}, "e": 3}, "x.y": 4, "list": [1]}, {"a": None, "x.y": 5, "list": []}]
    path = write_part("parquet", tmp_path, rows)

    actual = read_rows(zmr.Parquet(columns=["x.y", "a.c.d", "new", "a.b", "a.new"]), path)

    assert [list(row.items()) for row in actual] == [
        [("x.y", 4), ("a.c.d", 2), ("new", None), ("a.b", 1), ("a.new", None)],
        [("x.y", 5), ("a.c.d", None), ("new", None), ("a.b", None), ("a.new", None)],
    ]
    assert read_rows(zmr.Parquet(columns=["new"]), path) == [{"new": None}] * 2
    assert read_rows(zmr.Parquet(columns=["a.b", "a"]), path)[0] == {"a.b": 1, "a": rows[0]["a"]}
    with pytest.raises(FatalError, match="not a struct"):
        read_rows(zmr.Parquet(columns=["list.a"]), path)


def pack_rows(batch):
    return {"key": batch["name"], "value": batch.to_struct_array()}


@pytest.mark.parametrize(
    "functions",
    [
        {"map": lambda row: [row], "reducers": 0},
        {"map_batch": lambda batch: batch, "reducers": 0},
        {"map_batch": pack_rows, "reduce_batch": lambda table: pa.Table.from_struct_array(table["value"])},
    ],
    ids=" ".join,
)
def test_files_may_differ_in_encoding_time_unit_and_columns(embedded_cluster, tmp_path, functions):
    name, times = pa.array(["a"]), [datetime(2024, 1, 1)]
    (tmp_path / "in").mkdir()
    for index, (column, unit) in enumerate([(name, "ms"), (name.dictionary_encode(), "ns"), (name, "us")]):
        columns = {"name": column, "time": pa.array(times, pa.timestamp(unit))} | ({"new": [1]} if index == 1 else {})
        pq.write_table(pa.table(columns), tmp_path / f"in/{index}.parquet")
    job = zmr.Job(read=zmr.Parquet(columns=["name", "time", "new"]), write="parquet", **functions)

    embedded_cluster.run(job, input=tmp_path / "in", output=tmp_path / "out")

    assert list(zmr.read(tmp_path / "out")) == [{"name": "a", "time": times[0], "new": new} for new in (None, 1, None)]


@pytest.mark.parametrize("format_class", [zmr.Parquet, zmr.Jsonl])
def test_empty_string_partition_is_distinct_from_null(embedded_cluster, tmp_path, format_class):
    rows = [{"n": 0, "a": first, "b": second} for first in ("", None, "x") for second in ("", None)]

    output_directory = copy_jsonl(embedded_cluster, tmp_path, rows, format_class(by=["a", "b"]))

    assert not [path for path in output_directory.rglob("*") if path.name.endswith("=")]
    assert sorted(map(repr, zmr.read(output_directory))) == sorted(map(repr, rows))
    assert sorted(map(repr, zmr.read(output_directory / "a=x"))) == ["{'n': 0, 'b': ''}", "{'n': 0, 'b': None}"]
    with pytest.raises(zmr.UsageError, match="not a partition"):
        zmr.read(output_directory / "a=y")


def test_column_that_no_file_has_is_rejected(tmp_path):
    path = write_part("parquet", tmp_path, [{"name": "a"}])

    with pytest.raises(zmr.ZmrError, match=r"no input file has the column 'nmae'.*\['name'\]"):
        zmr.read_parquet(path, columns=["nmae"]).collect(sequential=True)
