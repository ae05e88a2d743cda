"""Peak RSS of a task process that reads and writes Parquet files which expand greatly when decoded."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr
from tests.support.format_harness import read_blocks, read_records

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MAX_PEAK_RSS_BYTES = 450_000_000
LONG_STRING = "x" * 50_000


def measure_copy_peak_rss(cluster, path, function_name):
    """Copy the file at `path` to Parquet, and return the peak RSS of the task process."""

    def report_peak_rss(inputs):
        yield from inputs
        status = Path("/proc/self/status").read_text()
        peak_bytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024
        with path.with_suffix(".rss").open("a") as log:
            print(peak_bytes, file=log)

    function = report_peak_rss if function_name == "map_split" else lambda batch: report_peak_rss([batch])
    job = zmr.Job(read="parquet", write="parquet", reducers=0, **{function_name: function})
    report = cluster.run(job, input=path, output=path.with_suffix(".out"), split_size="1GB")
    assert report.counters["zmr.output_records"] == pq.read_metadata(path).num_rows
    return max(map(int, path.with_suffix(".rss").read_text().split()))


def write_repeated_strings(path, short_count, long_count, **options):
    """Write short strings and then long ones, so that the first rows do not predict the size of later rows."""
    chunks = [pa.array(["short"] * short_count, pa.string()), *[pa.array([LONG_STRING] * 100)] * (long_count // 100)]
    pq.write_table(pa.table({"text": pa.chunked_array(chunks)}), path, **options)


@pytest.mark.parametrize("function_name", ["map_split", "map_batch"])
def test_repeated_long_strings_are_copied_in_bounded_memory(embedded_cluster, tmp_path, function_name):
    write_repeated_strings(tmp_path / "in.parquet", 3000, 8000)

    assert measure_copy_peak_rss(embedded_cluster, tmp_path / "in.parquet", function_name) < MAX_PEAK_RSS_BYTES


def test_many_columns_are_copied_in_bounded_memory(embedded_cluster, tmp_path):
    column = pa.array(np.arange(12_000) * 0.5)
    pq.write_table(pa.table({f"c{index}": column for index in range(2000)}), tmp_path / "in.parquet")

    assert measure_copy_peak_rss(embedded_cluster, tmp_path / "in.parquet", "map_batch") < MAX_PEAK_RSS_BYTES


def test_blocks_of_records_are_sized_by_their_value_count(tmp_path):
    column = pa.array([True] * 2048)
    pq.write_table(pa.table({f"c{index}": column for index in range(2000)}), tmp_path / "in.parquet")

    assert len(next(read_blocks("parquet", tmp_path / "in.parquet"))) * 2000 < 500_000


@pytest.mark.parametrize("encoding", [None, "DELTA_BYTE_ARRAY"])
def test_batches_are_sized_by_decoded_bytes(tmp_path, encoding):
    write_repeated_strings(tmp_path / "in.parquet", 300, 2000, use_dictionary=not encoding, column_encoding=encoding)

    sizes = [block.to_batch().nbytes for block in read_blocks("parquet", tmp_path / "in.parquet", arrow=True)]

    assert max(sizes) < 40_000_000


def test_batches_are_sized_by_strings_that_follow_empty_lists(tmp_path):
    pq.write_table(pa.table({"texts": [[]] * 1000 + [[LONG_STRING]] * 1500}), tmp_path / "in.parquet")

    blocks = read_blocks("parquet", tmp_path / "in.parquet", arrow=True)

    assert max(block.to_batch().nbytes for block in blocks) < 40_000_000


def test_one_long_string_or_leading_nulls_do_not_shrink_batches(tmp_path):
    table = pa.table(
        {"text": [LONG_STRING] + ["a"] * 19_999, "sparse": [None] * 10_000 + list(map(str, range(10_000)))}
    )
    pq.write_table(table, tmp_path / "in.parquet")

    batches = [block.to_batch() for block in read_blocks("parquet", tmp_path / "in.parquet", arrow=True)]

    assert batches == table.to_batches()


def test_multi_pass_decoding_returns_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("zmr.formats.parquet.reader._MAX_DECODER_BYTES", 0)
    monkeypatch.setattr("zmr.formats.parquet.reader._PASS_DECODER_BYTES", 0)
    monkeypatch.setattr("zmr.formats.parquet.format._BLOCK_ROWS", 7)
    rows = [{"a": index, "b": {"c": [str(index)], "d": None}, "e": str(index % 3)} for index in range(50)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet", row_group_size=20)

    assert read_records("parquet", tmp_path / "in.parquet") == rows


@pytest.mark.parametrize(
    "make_value",
    [str, str.encode, lambda text: [text], lambda text: {"a": [{"b": text}]}],
    ids=["str", "bytes", "list", "nested"],
)
def test_large_rows_after_small_rows_are_written_in_bounded_batches(tmp_path, make_value):
    def generate_rows(_):
        for length in [1] * 5000 + [200_000] * 400:
            yield {"id": length, "value": make_value("x" * length)}

    (tmp_path / "input").write_text("x\n")
    job = zmr.Job(map=generate_rows, reducers=0, write="parquet")
    zmr.run(job, input=tmp_path / "input", output=tmp_path / "output", sequential=True)

    metadata = pq.read_metadata(tmp_path / "output/part-00000.parquet")
    assert metadata.num_rows == 5400
    assert metadata.num_row_groups >= 4
