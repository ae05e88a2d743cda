"""Reading and writing Parquet."""

import datetime
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr
from tests.support.format_harness import read_blocks, read_records, save_file, write_part
from zmr.errors import FatalError
from zmr.executor import sample_task
from zmr.formats import get_writer
from zmr.formats.parquet import writer


def test_rows_of_public_samples_match_pyarrow(samples):
    paths = sorted((samples / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        assert read_records("parquet", path, path.stat().st_size // 7) == pq.read_table(path).to_pylist()


def test_row_groups_are_split_across_ranges_and_columns_are_selectable(tmp_path):
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"a": range(100), "b": range(100)}), path, row_group_size=10)
    assert read_records(zmr.Parquet(columns=["b"]), path, 100) == [{"b": index} for index in range(100)]
    assert [block.get_position(0).offset for block in read_blocks("parquet", path, 100)] == list(range(0, 100, 10))


def test_truncated_or_corrupt_file_error_includes_the_path(tmp_path):
    original_bytes = write_part(zmr.Parquet(compression=None), tmp_path, [{"a": "some text"}]).read_bytes()
    for corrupt_bytes in (original_bytes[:-6], original_bytes.replace(b"some text", b"same text", 1), b""):
        with pytest.raises(FatalError, match="input is truncated, corrupt"):
            read_records("parquet", save_file(tmp_path, corrupt_bytes))


def test_types_widen_after_row_groups_are_spilled(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_ROW_GROUP_BYTES", 1)
    rows = (
        [{"n": 1, "more": None}] * 30 + [{"n": 1, "more": {"a": []}}] * 300 + [{"n": 2.5, "more": {"b": "x"}, "c": 1}]
    )
    actual = read_records("parquet", write_part("parquet", tmp_path, rows))
    assert len(actual) == len(rows)
    assert actual[0] == {"n": 1, "more": None, "c": None}
    assert actual[30] == {"n": 1, "more": {"a": [], "b": None}, "c": None}
    assert actual[-1] == {"n": 2.5, "more": {"a": None, "b": "x"}, "c": 1}


def test_tuple_columns_are_named_by_the_schema(tmp_path):
    assert read_records("parquet", write_part("parquet", tmp_path, [("a", 1)])) == [{"key": "a", "value": 1}]
    path = write_part(zmr.Parquet(schema={"word": "string", "n": "int8"}), tmp_path, [("a", 1), {"n": 2}])
    assert pq.read_table(path) == pa.table({"word": ["a", None], "n": pa.array([1, 2], pa.int8())})


@pytest.mark.parametrize("repeat_count", [1, 3])
@pytest.mark.parametrize(
    ("values", "arrow_type"),
    [
        (["a", b"b"], None),
        ([1.5, True], None),
        ([[1.5], [True]], None),
        ([2**60 + 1, 0.5], None),
        ([2**70], None),
        ([{1, 2}], None),
        ([datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1, 5)], None),
        ([datetime.datetime(2024, 1, 1), datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)], None),
        ([1.5], pa.int64()),
        (["ab"], pa.list_(pa.string())),
        ([{"a": 1, "b": 2}], pa.struct({"a": pa.int64()})),
    ],
)
def test_lossy_conversion_to_column_type_is_rejected(tmp_path, values, arrow_type, repeat_count):
    rows = [{"x": value} for value in values for _ in range(repeat_count)]
    with pytest.raises(FatalError, match="column 'x"):
        write_part(zmr.Parquet(schema=arrow_type and {"x": arrow_type}), tmp_path, rows)


def test_time_with_time_zone_is_rejected(tmp_path):
    with pytest.raises(FatalError, match="would change a time"):
        write_part("parquet", tmp_path, [{"at": datetime.time(1, tzinfo=datetime.UTC)}])


def test_rewrite_of_corrupt_part_fails_checksum_verification(tmp_path):
    uncompressed_format = zmr.Parquet(compression=None)
    original_bytes = write_part(uncompressed_format, tmp_path, [{"n": 0x4141_4141_4141}]).read_bytes()
    widened_schema = bytes(pa.schema({"n": pa.float64()}).serialize())

    with pytest.raises(OSError, match="checksum"):
        get_writer(uncompressed_format).rewrite_file(
            io.BytesIO(original_bytes.replace(b"AAAAAA", b"BAAAAA", 1)), io.BytesIO(), widened_schema
        )


@pytest.mark.parametrize("row_group_size", [10_000, 100_000])
def test_range_partitions_of_sorted_parquet_file_are_balanced(tmp_path, monkeypatch, row_group_size):
    monkeypatch.setattr(sample_task, "_MAX_SCANNED_BLOCKS", 16)
    pq.write_table(pa.table({"n": range(200_000)}), tmp_path / "input", row_group_size=row_group_size)
    job = zmr.Job(read="parquet", map=lambda row: [(row["n"], None)], partition="range", reducers=6)

    zmr.run(job, input=tmp_path / "input", output=tmp_path / "output", sequential=True)

    row_counts = [part.read_bytes().count(b"\n") for part in (tmp_path / "output").glob("part-*")]
    assert max(row_counts) < 1.25 * 200_000 / 6
