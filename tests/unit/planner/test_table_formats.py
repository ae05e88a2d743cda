"""Directories in which not every file is current."""

import json

import pytest

from tests.support.commit_driver import JobDriver, list_input_names
from tests.support.store_fixtures import write_files
from zmr.errors import UsageError
from zmr.model.jobs import Input
from zmr.planner.input_listing import list_inputs

TABLES = {
    "Delta Lake": ("day=1/part-00000-a1-c000.snappy.parquet", "_delta_log/00000000000000000000.json"),
    "Iceberg": ("data/day=1/00000-0-a1.parquet", "metadata/v1.metadata.json"),
    "Hudi": ("americas/brazil/a1-0_0-1-1_20240101.parquet", ".hoodie/hoodie.properties"),
    "Paimon": ("day=1/bucket-0/data-a1-0.parquet", "snapshot/snapshot-1"),
    "Lance": ("data/a1.lance", "_versions/1.manifest"),
    "Hive ACID": ("day=1/base_2/bucket_00000", "day=1/delta_0000001_0000001_0000/bucket_00000"),
    "Structured Streaming": ("day=1/part-00000-a1.c000.json", "_spark_metadata/0"),
    "DuckLake": ("day=1/ducklake-01234567-0123-0123-0123-0123456789ab.parquet",),
}


def write_empty_files(root, *paths):
    write_files(str(root), dict.fromkeys(paths, b""))


@pytest.mark.parametrize("format_name", TABLES)
def test_table_with_transaction_log_is_rejected_unless_files_are_named(root, format_name):
    write_empty_files(f"{root}/lake/table", *TABLES[format_name])
    data_file = f"lake/table/{TABLES[format_name][0]}"
    data_directory, _, name = data_file.rpartition("/")

    for path in ("lake", "lake/table", data_directory, f"{data_directory}/*", f"lake/**/{name}"):
        with pytest.raises(UsageError, match=format_name):
            list_input_names(root, path)
    assert list_input_names(root, data_file) == [data_file]


@pytest.mark.parametrize("version", ["v2.gz", "00001-a1", "01234567-0123-0123-0123-0123456789ab"])
def test_iceberg_table_is_recognized_by_each_metadata_file_name(tmp_path, version):
    write_empty_files(tmp_path, "data/a.parquet", f"metadata/{version}.metadata.json")

    with pytest.raises(UsageError, match="Iceberg"):
        list_input_names(tmp_path, "data")


def test_link_into_table_is_rejected(tmp_path):
    write_empty_files(tmp_path / "table", *TABLES["Delta Lake"])
    (tmp_path / "link").symlink_to("table/day=1")

    with pytest.raises(UsageError, match="Delta Lake"):
        list_input_names(tmp_path, "link")


def test_table_log_and_unrelated_files_are_readable(tmp_path):
    paths = ["_delta_log/10.checkpoint.parquet", "exports/rows.csv"]
    write_empty_files(tmp_path, *TABLES["Delta Lake"], *paths)

    assert list_input_names(tmp_path, "_delta_log/*.parquet", "exports") == paths


def test_names_that_only_resemble_table_or_incomplete_file_are_read(tmp_path):
    paths = ["base_2024/a.csv", "data/a.parquet", "metadata/a.json", "shard.1.part", "snapshot/data-1.csv", "x.tmp"]
    paths += ["metadata/sales.metadata.json", "orders.eu.pending", "tickets.team.open"]
    write_empty_files(tmp_path, *paths)

    assert list_input_names(tmp_path, "") == sorted(paths)


@pytest.mark.parametrize(
    "name",
    [
        "b.csv._COPYING_",
        "b.csv.crdownload",
        "b.inprogress",
        "b.csv.part",
        "FlumeData.1.tmp",
        "b.warc.gz.open",
        "b.csv.pending",
    ],
)
def test_incomplete_file_is_rejected_unless_requested(tmp_path, name):
    write_empty_files(tmp_path, "a.csv", name)

    for path in ("", "*"):
        with pytest.raises(UsageError, match=name):
            list_input_names(tmp_path, path)
    assert list_input_names(tmp_path, "*.csv") == ["a.csv"]
    assert list_input_names(tmp_path, name) == list_input_names(tmp_path, f"*.{name.rpartition('.')[2]}") == [name]


def test_databricks_markers_reject_only_replaced_and_uncommitted_files(tmp_path):
    first_name, second_name = (f"part-00000-tid-{transaction_id}-a1-c000.csv" for transaction_id in (1, 2))
    write_empty_files(tmp_path, first_name, "_started_1")
    (tmp_path / "_committed_1").write_text(json.dumps({"added": [first_name], "removed": []}))
    assert list_input_names(tmp_path, "") == [first_name]

    write_empty_files(tmp_path, second_name, "_started_2")
    with pytest.raises(UsageError, match=f"{second_name}.*Databricks"):
        list_input_names(tmp_path, "")

    (tmp_path / "_committed_2").write_text(json.dumps({"added": [second_name], "removed": [first_name]}))
    with pytest.raises(UsageError, match=f"{first_name}.*Databricks"):
        list_input_names(tmp_path, "*.csv")


def test_files_not_listed_in_success_file_are_not_read(local_paths, tmp_path):
    JobDriver(*local_paths).run_job()
    write_empty_files(local_paths.output_directory, "part-00009.jsonl", "backup/rows.jsonl", "notes.txt")

    for path in ("out", "out/*", "out/part-*"):
        assert list_input_names(tmp_path, path) == ["out/part-00000.jsonl"]
    assert list_input_names(tmp_path, "out/*.txt") == list_input_names(tmp_path, "out/notes.txt") == ["out/notes.txt"]
    assert "out/backup/rows.jsonl" in list_inputs((Input(str(local_paths.output_directory)),), (), ()).warnings[0]


def test_output_partition_is_verified_against_success_file(local_paths, tmp_path):
    JobDriver(*local_paths, reducers=2).run_job(directory="day=1")
    write_empty_files(local_paths.output_directory, "day=1/part-00009.jsonl")
    assert list_input_names(tmp_path, "out/day=1") == [f"out/day=1/part-0000{index}.jsonl" for index in range(2)]

    (local_paths.output_directory / "day=1/part-00001.jsonl").unlink()
    for path in ("out/day=1", "out/day=1/part-*"):
        with pytest.raises(UsageError, match=r"part-00001\.jsonl"):
            list_input_names(tmp_path, path)


def test_partition_of_partly_committed_output_is_rejected(local_paths, tmp_path):
    driver = JobDriver(*local_paths, reducers=2).run_stage(directory="day=1")
    staged = driver.completed_stages[0].files[0]
    driver.leases.record_written_names({staged.file.name}, driver.checkpoints.get_staging_directory(0))
    driver.checkpoints.store.commit_file(staged.token)
    driver.close()

    with pytest.raises(UsageError, match="_SUCCESS"):
        list_input_names(tmp_path, "out/day=1")
