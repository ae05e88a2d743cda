"""Reading Delta Lake tables."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr

deltalake = pytest.importorskip("deltalake")


def write_table(path, rows, **options):
    deltalake.write_deltalake(path, pa.Table.from_pylist(rows), **options)


def read_table(path, **options):
    return sorted(zmr.read_delta(path, **options).collect(sequential=True), key=repr)


def test_current_and_earlier_versions_are_read(embedded_cluster, tmp_path):
    path = tmp_path / "table"
    write_table(path, [{"id": 0}])
    write_table(path, [{"id": 1}, {"id": 2}], mode="overwrite")
    deltalake.DeltaTable(path).create_checkpoint()
    deltalake.DeltaTable(path).delete("id = 1")
    job = zmr.Job(read="delta", map_batch=lambda batch: batch, reducers=0)

    embedded_cluster.run(job, input=path, output=tmp_path / "out")

    assert list(zmr.read(tmp_path / "out")) == [{"id": 2}]
    assert [[row["id"] for row in read_table(path, version=version)] for version in range(3)] == [[0], [1, 2], [2]]
    with pytest.raises(zmr.ZmrError, match="versions 0 to 2, not 3"):
        read_table(path, version=3)
    with pytest.raises(zmr.ZmrError, match="read='delta'"):
        zmr.read_parquet(path).collect(sequential=True)


def test_partition_values_have_their_types(tmp_path):
    values = {"text": "a b/%20é", "day": date(2024, 2, 29), "time": datetime(2024, 1, 1, 1, tzinfo=UTC)}
    values |= {"price": Decimal("1.50"), "flag": True, "number": -1}
    rows = [{"id": 0, **values}, {"id": 1, **dict.fromkeys(values)}]
    write_table(tmp_path, rows, partition_by=list(values))

    assert read_table(tmp_path) == rows
    assert read_table(tmp_path, columns=["number"]) == [{"number": -1}, {"number": None}]


def test_older_files_get_the_current_schema(tmp_path):
    write_table(tmp_path, [{"id": 0, "point": {"x": 1}}])
    write_table(tmp_path, [{"id": 1, "point": {"x": 2, "y": 3}, "new": "a"}], mode="append", schema_mode="merge")

    assert read_table(tmp_path)[0] == {"id": 0, "point": {"x": 1, "y": None}, "new": None}
    assert read_table(tmp_path, columns=["point.y"]) == [{"point.y": 3}, {"point.y": None}]
    with pytest.raises(zmr.ZmrError, match="has no column 'old'"):
        read_table(tmp_path, columns=["old"])


def test_int96_timestamps_as_spark_writes_them_are_in_utc(tmp_path):
    rows = [{"time": datetime(9999, 1, 1, tzinfo=UTC)}]
    write_table(tmp_path, rows)
    [path] = tmp_path.glob("*.parquet")
    pq.write_table(pa.Table.from_pylist(rows), path, use_deprecated_int96_timestamps=True, store_schema=False)

    assert read_table(tmp_path) == rows


def test_table_without_rows_is_empty(tmp_path):
    deltalake.DeltaTable.create(tmp_path, pa.schema({"id": pa.int64(), "day": pa.date32()}), partition_by="day")

    assert read_table(tmp_path) == []


@pytest.mark.parametrize(
    ("feature", "configuration"),
    [
        ("deletionVectors", {"delta.enableDeletionVectors": "true"}),
        ("columnMapping", {"delta.columnMapping.mode": "name"}),
    ],
)
def test_feature_that_changes_rows_or_columns_is_rejected(tmp_path, feature, configuration):
    write_table(tmp_path, [{"id": 0}], configuration=configuration)

    with pytest.raises(zmr.ZmrError, match=feature):
        read_table(tmp_path)


def test_unknown_feature_is_rejected(tmp_path):
    write_table(tmp_path, [{"id": 0}])
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    action = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    (tmp_path / f"_delta_log/{1:020}.json").write_text(json.dumps(action))

    with pytest.raises(zmr.ZmrError, match="futureFeature"):
        read_table(tmp_path)


def test_incomplete_table_is_rejected(tmp_path):
    with pytest.raises(zmr.ZmrError, match="has no _delta_log"):
        read_table(tmp_path)
    for index in range(3):
        write_table(tmp_path, [{"id": index}], mode="append")
    next(tmp_path.glob("*.parquet")).unlink()
    with pytest.raises(zmr.ZmrError, match="VACUUM"):
        read_table(tmp_path)
    for version in (1, 0):
        (tmp_path / f"_delta_log/{version:020}.json").unlink()
        with pytest.raises(zmr.ZmrError, match="cannot read the log"):
            read_table(tmp_path)
