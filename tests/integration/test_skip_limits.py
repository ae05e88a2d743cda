"""`--skip-bad-files`, and `--skip-bad-records` as a percentage."""

import gzip
import json
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr

COUNT_LINES = zmr.Job(map=lambda line: [(line[:4], 1)], combine=sum, reducers=2, partition="range")
SUM_NUMBERS = zmr.Job(map=lambda line: [("sum", int(line))], combine=sum).then(map=lambda pair: [pair], combine=sum)


@pytest.fixture
def input_directory(tmp_path):
    """Two valid files, and two that fail only after many valid lines."""
    directory, random = tmp_path / "in", Random(0)
    directory.mkdir()
    data = gzip.compress("".join(f"late {random.random()}\n" for _ in range(30_000)).encode())
    (directory / "a.txt.gz").write_bytes(gzip.compress(b"good\n" * 3))
    (directory / "b.txt.gz").write_bytes(data[:-100])
    (directory / "c.txt").write_text("good\n" * 4)
    (directory / "d.txt.gz").write_bytes(data[:-8] + bytes(8))
    return directory


@pytest.mark.parametrize("split_size", [10, "10MB"])
def test_bad_files_are_listed_and_none_of_their_records_is_kept(embedded_cluster, input_directory, split_size):
    output_directory = input_directory.with_name("out")
    options = {"input": input_directory, "output": output_directory, "split_size": split_size}
    with pytest.raises(zmr.JobFailed, match="bad files exceeds skip_bad_files"):
        embedded_cluster.run(COUNT_LINES, skip_bad_files=1, **options)

    report = embedded_cluster.run(COUNT_LINES, skip_bad_files=2, resume=True, **options)

    assert list(zmr.read(output_directory)) == [["good", 7]]
    skipped = list(map(json.loads, (output_directory / "_skipped.jsonl").read_text().splitlines()))
    assert [entry["where"] for entry in skipped] == [f"{input_directory}/{name}.txt.gz" for name in "bd"]
    assert "truncated" in skipped[0]["cause"]
    assert (report.counters["zmr.skipped_files"], report.counters["zmr.input_records"]) == (2, 7)


def test_parquet_file_with_one_corrupt_row_group_is_skipped_entirely(tmp_path):
    for name in ("bad", "good"):
        table = pa.table({"text": [f"{name} {index}" for index in range(100)]})
        options = {"compression": None, "write_page_checksum": True, "write_statistics": False}
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=10, **options)
    (tmp_path / "bad.parquet").write_bytes((tmp_path / "bad.parquet").read_bytes().replace(b"bad 99", b"bad 00"))

    assert zmr.read_parquet(tmp_path).count(skip_bad_files=1, split_size=200, sequential=True) == 100


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"skip_bad_files": 1, "skip_bad_records": 9}, "bad files exceeds"),
        ({"skip_bad_files": 9, "skip_bad_records": 6}, "bad records exceed"),
    ],
)
def test_each_limit_applies_separately(input_directory, limits, message):
    with pytest.raises(zmr.JobFailed, match=message):
        zmr.read_text(input_directory).map(int).count(split_size=10, sequential=True, **limits)


def test_percentage_is_of_the_input_records_of_the_entire_job(embedded_cluster, tmp_path):
    (tmp_path / "in.txt").write_text("x\n" * 3 + "1\n" * 997)
    options = {"input": tmp_path / "in.txt", "output": tmp_path / "out", "split_size": 500}
    with pytest.raises(zmr.JobFailed, match=r"0\.29% of 1,000 input records"):
        embedded_cluster.run(SUM_NUMBERS, skip_bad_records="0.29%", **options)
    assert not (tmp_path / "out/_SUCCESS").exists()

    report = embedded_cluster.run(SUM_NUMBERS, skip_bad_records="0.3%", resume=True, **options)

    assert (list(zmr.read(tmp_path / "out")), len(report.skipped)) == ([["sum", 997]], 3)


@pytest.mark.parametrize("limit", ["101%", "-1%", "%", "nan%", 0.1])
def test_invalid_limit_is_rejected(limit):
    with pytest.raises(zmr.UsageError, match="skip_bad_records"):
        zmr.run(SUM_NUMBERS, input="in", output="out", skip_bad_records=limit)
