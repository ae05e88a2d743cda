"""`overwrite_partitions`, as a daily pipeline uses it."""

import shutil

import pyarrow.parquet as pq
import pytest

import zmr
from tests.support.cluster import run_zmr, write_file
from tests.support.store_fixtures import read_files


@pytest.fixture
def write_rows(embedded_cluster, tmp_path):
    def run_job(rows, writer, **options):
        sink = zmr.from_items(rows).write_records(tmp_path / "out", writer, lazy=True)
        return embedded_cluster.run([sink], overwrite_partitions=True, **options)

    return run_job


def read_rows(directory):
    return sorted((row["day"], str(row["value"])) for row in zmr.read(directory))


@pytest.mark.parametrize("writer_class", [zmr.Parquet, zmr.Jsonl, zmr.Csv])
def test_only_the_written_partitions_are_replaced(write_rows, tmp_path, writer_class):
    writer = writer_class(by="day")
    write_rows([{"day": 1, "value": "a"}, {"day": 2, "value": "b"}], writer)

    report = write_rows([{"day": 2, "value": "c"}, {"day": 3, "value": "d"}], writer)
    write_rows([], writer)

    assert read_rows(tmp_path / "out") == [(1, "a"), (2, "c"), (3, "d")]
    assert (report.version, len(report.files), report.outputs[0].record_count) == (1, 3, 2)


@pytest.mark.parametrize(
    ("first_writer", "writer", "row", "message"),
    [
        (zmr.Parquet(by="day"), zmr.Jsonl(by="day"), {"day": 2, "value": 1}, "its format is parquet"),
        (zmr.Jsonl(by="day"), zmr.Jsonl(by="value"), {"day": 2, "value": 1}, r"by=\['day'\], not \['value'\]"),
        (zmr.Jsonl(by="day"), zmr.Jsonl(), {"day": 2, "value": 1}, "^overwrite_partitions needs an output with by="),
        (zmr.Jsonl(by="day"), zmr.Jsonl(by="day"), {"day": "2", "value": 1}, "'day' has type int, not str"),
        (zmr.Parquet(by="day"), zmr.Parquet(by="day"), {"day": 2, "value": "a"}, "value: int64.*value: string"),
        (zmr.Parquet(by="day"), zmr.Parquet(by="day"), {"day": 2, "value": 1, "extra": 1}, "extra: int64"),
        (zmr.Parquet(by="day"), zmr.Parquet(by="day", schema={"value": "int8"}), {"day": 2, "value": 1}, "int8"),
        (zmr.Csv(by="day"), zmr.Csv(by="day"), {"day": 2, "other": 1}, r"\['value'\].*\['other'\]"),
        (zmr.Csv(by="day"), zmr.Csv(by="day", separator=";"), {"day": 2, "value": 1}, "separator=',', not ';'"),
    ],
)
def test_mismatch_is_rejected_and_changes_nothing(write_rows, tmp_path, first_writer, writer, row, message):
    write_rows([{"day": 1, "value": 1}], first_writer)
    previous_files = read_files(str(tmp_path / "out"))

    with pytest.raises(zmr.JobFailed, match=message) as raised:
        write_rows([row], writer, overwrite=True)

    assert raised.value.report.failure.wrong_call and "--" not in str(raised.value)
    files = read_files(str(tmp_path / "out"))
    assert {name: data for name, data in files.items() if not name.startswith("_temporary")} == previous_files


def test_narrower_parquet_columns_get_the_existing_schema(write_rows, tmp_path):
    write_rows([{"day": 1, "value": 0.5, "tags": ["a"], "note": "a"}], zmr.Parquet(by="day"))

    report = write_rows([{"tags": ["b"], "day": 2, "value": 1, "note": None}], zmr.Parquet(by="day"))

    first_schema, second_schema = (pq.read_schema(tmp_path / "out" / file.name) for file in report.files)
    assert first_schema == second_schema
    assert read_rows(tmp_path / "out") == [(1, "0.5"), (2, "1.0")]


def test_none_and_the_empty_string_are_separate_partitions(write_rows, tmp_path):
    write_rows([{"day": None, "value": "a"}], zmr.Jsonl(by="day"))
    write_rows([{"day": "", "value": "b"}], zmr.Jsonl(by="day"))

    assert {row["day"]: row["value"] for row in zmr.read(tmp_path / "out")} == {None: "a", "": "b"}


def test_deleted_partition_is_dropped_and_truncated_one_is_rejected(write_rows, tmp_path):
    writer = zmr.Jsonl(by="day")
    write_rows([{"day": 1, "value": "a"}, {"day": 2, "value": "b"}], writer)
    shutil.rmtree(tmp_path / "out/day=1")

    report = write_rows([{"day": 3, "value": "c"}], writer)

    assert read_rows(tmp_path / "out") == [(2, "b"), (3, "c")]
    assert any("1 deleted partitions" in hint for hint in report.hints)
    next((tmp_path / "out/day=2").iterdir()).write_text("")
    with pytest.raises(zmr.JobFailed, match="_SUCCESS does not match day=2/"):
        write_rows([{"day": 4, "value": "d"}], writer)


def test_unpartitioned_output_of_the_same_job_needs_overwrite(embedded_cluster, tmp_path):
    def run_job(day, **options):
        rows = zmr.from_items([{"day": day, "value": "a"}])
        sinks = [
            rows.write_jsonl(tmp_path / "last", lazy=True),
            rows.write_jsonl(tmp_path / "all", by="day", lazy=True),
        ]
        embedded_cluster.run(sinks, overwrite_partitions=True, **options)

    run_job(1)
    with pytest.raises(zmr.JobFailed, match="last is not empty"):
        run_job(2)
    run_job(2, overwrite=True)

    assert (read_rows(tmp_path / "last"), read_rows(tmp_path / "all")) == ([(2, "a")], [(1, "a"), (2, "a")])


def test_flag_with_resume_adds_each_day_once(tmp_path):
    job = write_file(
        tmp_path / "job.py", "import zmr\njob = zmr.Job(read='jsonl', write=zmr.Jsonl(by='day'), reducers=0)"
    )
    paths = [write_file(tmp_path / f"{day}.jsonl", f'{{"day": {day}, "value": "a"}}\n') for day in (1, 2)]
    options = {
        "output": tmp_path / "out",
        "overwrite_partitions": True,
        "resume": True,
        "json": True,
        "sequential": True,
    }

    reports = [run_zmr("submit", job, input=path, **options).report for path in (*paths, paths[1])]

    assert reports[0]["id"] != reports[1]["id"] == reports[2]["id"]
    assert read_rows(tmp_path / "out") == [(1, "a"), (2, "a")]
