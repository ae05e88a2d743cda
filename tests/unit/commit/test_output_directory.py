"""Staging, commit, overwrite and abort in an output directory."""

import copy
import json
import os
import shutil
import tempfile
import zlib
from pathlib import Path

import msgspec
import pytest
from pyarrow import parquet

from tests.support.commit_driver import JobDriver, kill_process, read_committed_files, start_paused_process
from tests.support.commit_fixtures import JobPaths
from tests.support.store_fixtures import read_files, write_files
from zmr.commit.lease import LeaseManager
from zmr.errors import FatalError, UsageError, WorkerEnvironmentError, ZmrError
from zmr.formats import get_writer
from zmr.formats.jsonl.reader import Jsonl
from zmr.graph.job import Job
from zmr.model.ids import TaskId, TaskType
from zmr.model.stages import StageInfo
from zmr.report import OutputFile, SkippedRecord
from zmr.storage import read_report


def open_part(driver, task_index=0, stage=None, readable=False):
    task_id = TaskId(driver.job_id, 0, TaskType.REDUCE, task_index)
    stage = stage or driver.plan_result.plan.stage
    return driver.checkpoints.open_part(task_id, stage, readable=readable, output_index=0)


def test_no_final_name_exists_before_commit(paths):
    driver = JobDriver(*paths, reducers=2)
    driver.plan_stage()
    driver.write_part(0)
    driver.complete_stage()
    assert all(name.startswith("_temporary/") for name in read_files(paths.output_directory))

    report = driver.commit_job()

    data = driver.job_id.encode()
    assert read_committed_files(paths.output_directory) == driver.get_expected_parts(2)
    stored_report = msgspec.structs.replace(
        read_report(paths.output_directory), dependencies="", outputs=report.outputs
    )
    assert (report.state, report.format, report) == ("done", "jsonl", stored_report)
    checksum = f"crc32:{zlib.crc32(data):08x}"
    assert report.files == [OutputFile(name, len(data), checksum) for name in driver.get_expected_parts(2)]


def test_data_is_synced_before_commit_and_names_before_success_file(local_paths, monkeypatch):
    def record_sync(descriptor):
        visible_names = sorted(name for name in os.listdir(local_paths.output_directory) if name != "_temporary")
        sync_events.append((os.fstat(descriptor).st_ino, visible_names))

    JobDriver(*local_paths).run_job()
    sync_events = []
    monkeypatch.setattr(os, "fsync", record_sync)

    driver = JobDriver(*local_paths, reducers=2, overwrite=True).run_stage()
    synced_before_commit = dict(sync_events)
    driver.commit_job()

    names = list(driver.get_expected_parts(2))
    assert all((local_paths.output_directory / name).stat().st_ino in synced_before_commit for name in names)
    assert ((local_paths.output_directory / "_SUCCESS").stat().st_ino, names) in sync_events
    directory_listings = [
        listing for inode, listing in sync_events if inode == local_paths.output_directory.stat().st_ino
    ]
    assert directory_listings == [names[:1], names, ["_SUCCESS", *names]]


def test_overwrite_deletes_only_files_created_by_zmr(paths):
    skipped_records = [SkippedRecord("location", "record", "cause")]
    JobDriver(*paths, reducers=4, skip_bad_records=1).run_job(directory="day=1/hour=2", skipped_records=skipped_records)
    stored_record = json.loads(read_committed_files(paths.output_directory)["_skipped.jsonl"])
    assert stored_record == {"where": "location", "record": "record", "cause": "cause"}
    foreign_files = dict.fromkeys(["day=1/notes.txt", "part-00009.jsonl", "part-00000.jsonl.bak"], b"foreign")
    write_files(paths.output_directory, foreign_files)
    with pytest.raises(UsageError, match="not empty"):
        JobDriver(*paths).plan_stage()

    driver = JobDriver(*paths, reducers=2, overwrite=True).run_job()

    assert read_committed_files(paths.output_directory) == driver.get_expected_parts(2) | foreign_files


@pytest.mark.parametrize("keep_checkpoints", [True, False])
def test_previous_output_is_intact_after_abort(paths, keep_checkpoints):
    JobDriver(*paths, reducers=2).run_job()
    initial_files = read_files(paths.output_directory)

    JobDriver(*paths, overwrite=True).run_stage().abort_job(keep_checkpoints)

    final_files = read_files(paths.output_directory)
    if keep_checkpoints:
        final_files = {name: data for name, data in final_files.items() if not name.startswith("_temporary/")}
    assert final_files == initial_files


def test_previous_output_is_intact_when_staged_file_is_missing(local_paths):
    previous_job = JobDriver(*local_paths).run_job()
    driver = JobDriver(*local_paths, overwrite=True).run_stage()
    os.unlink(driver.get_first_staged_path())

    with pytest.raises(ZmrError, match=r"part-00000\.jsonl is missing"):
        driver.commit_job()
    driver.abort_job(keep_checkpoints=False)

    assert read_committed_files(local_paths.output_directory) == previous_job.get_expected_parts(1)


@pytest.mark.parametrize("name", ["part-00000.jsonl", "day=1/part-00000.jsonl", "_SUCCESS", "_temporary/0/task"])
def test_conflicting_foreign_file_is_rejected_by_plan_task(local_paths, name):
    job = Job(write=Jsonl(by="day") if "=" in name else "jsonl")
    write_files(str(local_paths.output_directory), {name: b"foreign"})

    with pytest.raises(UsageError, match="not created by zmr"):
        JobDriver(*local_paths, job, overwrite=True).plan_stage()
    assert read_files(str(local_paths.output_directory)) == {name: b"foreign"}


def test_report_with_path_outside_output_directory_is_rejected(local_paths):
    JobDriver(*local_paths).run_job()
    success_file = local_paths.output_directory / "_SUCCESS"
    success_file.write_text(success_file.read_text().replace("part-00000.jsonl", "../in"))
    (local_paths.output_directory / "part-00000.jsonl").unlink()

    with pytest.raises(UsageError, match="not created by zmr"):
        JobDriver(*local_paths, overwrite=True).plan_stage()


def test_foreign_file_created_during_job_is_not_replaced(local_paths):
    driver = JobDriver(*local_paths).run_stage()
    (local_paths.output_directory / "part-00000.jsonl").write_text("foreign")

    with pytest.raises(UsageError, match="not created by zmr"):
        driver.commit_job()
    assert (local_paths.output_directory / "part-00000.jsonl").read_text() == "foreign"


def test_output_path_that_cannot_be_a_directory_is_rejected(local_paths):
    local_paths.output_directory.touch()

    for output_directory, message in [
        (local_paths.output_directory, "is a file, not a directory"),
        (local_paths.output_directory / "inside", "cannot write to"),
    ]:
        with pytest.raises(UsageError, match=message):
            JobDriver(local_paths.input_file, output_directory).plan_stage()


def test_abort_deletes_output_directory_only_if_job_created_it(local_paths):
    JobDriver(*local_paths).run_stage().abort_job(keep_checkpoints=False)
    assert not local_paths.output_directory.exists()

    local_paths.output_directory.mkdir()
    JobDriver(*local_paths).run_stage().abort_job(keep_checkpoints=False)
    assert os.listdir(local_paths.output_directory) == []


def test_lease_is_taken_over_only_after_holder_dies(local_paths):
    first_job = JobDriver(*local_paths)
    first_job.plan_stage()
    first_job.close()
    process_id = start_paused_process(0, first_job, lambda driver: (driver.leases.verify_lease(), os.listdir()))
    second_job = JobDriver(*local_paths, overwrite=True)
    with pytest.raises(UsageError, match=f"job {first_job.job_id} is writing"):
        second_job.plan_stage()
    initial_files = read_files(str(local_paths.output_directory))
    second_job.abort_job(keep_checkpoints=False)
    assert read_files(str(local_paths.output_directory)) == initial_files

    kill_process(process_id)
    third_job = JobDriver(*local_paths).run_job()

    assert read_committed_files(local_paths.output_directory) == third_job.get_expected_parts(1)


def test_completed_tasks_are_not_discarded_without_overwrite(paths):
    JobDriver(*paths).run_stage().abort_job(keep_checkpoints=True)

    with pytest.raises(UsageError, match=r"unfinished work.*--resume.*--overwrite"):
        JobDriver(*paths).plan_stage()


def test_takeover_fences_previous_job(hdfs_root, monkeypatch):
    write_files(hdfs_root, {"in": b"x"})
    paths = JobPaths(f"{hdfs_root}/in", f"{hdfs_root}/out")
    first_job = JobDriver(*paths).run_stage()
    late_task = copy.copy(first_job)
    late_task.open_stores()
    late_task.completed_stages = []
    late_task.leases.verify_lease()
    monkeypatch.setattr("zmr.commit.lease_heartbeat.has_liveness_marker", lambda spec: False)

    second_job = JobDriver(*paths, overwrite=True).run_stage()
    for operation in (first_job.commit_job, lambda: late_task.write_part(0)):
        with pytest.raises(FatalError, match=f"job {second_job.job_id} has taken over"):
            operation()
    first_job.abort_job(keep_checkpoints=False)
    second_job.commit_job()

    assert read_committed_files(paths.output_directory) == second_job.get_expected_parts(1)


def test_invisible_output_directory_is_a_worker_environment_error(local_paths, monkeypatch):
    monkeypatch.setenv("ZMR_HOST", "remote-host")

    with pytest.raises(
        WorkerEnvironmentError, match=f"user .* on remote-host does not see .* {local_paths.output_directory}"
    ):
        LeaseManager(JobDriver(*local_paths).spec).verify_lease()


def test_task_after_commit_does_not_recreate_staging_directory(paths):
    driver = JobDriver(*paths).run_stage()
    driver.commit_job()
    driver.completed_stages.clear()

    with pytest.raises(ZmrError, match="already committed"):
        driver.write_part(0)
    assert read_committed_files(paths.output_directory) == driver.get_expected_parts(1)


def test_aborted_part_leaves_no_file(local_paths):
    driver = JobDriver(*local_paths)
    driver.plan_stage()
    initial_files, part = read_files(str(local_paths.output_directory)), open_part(driver)
    part.create_file(".a").close()
    part.create_file(".b").write(b"buffered")

    part.abort_files()

    assert read_files(str(local_paths.output_directory)) == initial_files


def test_part_names_are_within_output_directory_and_zero_padded(local_paths):
    driver = JobDriver(*local_paths)
    driver.plan_stage()
    part = open_part(driver, 7, StageInfo("", 100_001, 0))
    for directory in ("..", "/etc", "a/../..", "_temporary"):
        with pytest.raises(FatalError, match="not a name inside"):
            part.create_file(".txt", directory)

    part.create_file(".txt")

    assert [staged.file.name for staged in part.finish_files()] == ["part-000007.txt"]


def test_parquet_parts_are_rewritten_to_one_schema(paths):
    driver, files = JobDriver(*paths, Job(write="parquet"), reducers=3), []
    driver.plan_stage()
    for index, records in enumerate([[], [{"n": None}], [{"n": 1}]]):
        part = open_part(driver, index, readable=True)
        sink = get_writer("parquet").open_sink(part)
        sink.write_records(records)
        sink.close()
        files += part.finish_files(sink.file_metadata)
    driver.complete_stage(files=files)

    report = driver.commit_job()

    tables = [
        parquet.read_table(driver.checkpoints.store.open_file(f"{paths.output_directory}/{file.name}"))
        for file in report.files
    ]
    assert [str(table.schema.field("n").type) for table in tables] == ["int64"] * 3
    assert [len(table) for table in tables] == [0, 1, 1]
    expected_sizes = [len(data) for _, data in sorted(read_committed_files(paths.output_directory).items())]
    assert [file.size for file in report.files] == expected_sizes


@pytest.mark.skipif(os.geteuid() != 0, reason="acts as two other users")
def test_group_member_can_read_and_delete_output():
    def run_as_user(user_id, operation):
        def switch_user_and_run(driver):
            os.setgroups([5000])
            os.setgid(user_id)
            os.setuid(user_id)
            os.umask(0o077)
            operation(driver)

        driver = JobDriver(f"{shared_directory}/in", f"{shared_directory}/new/out")
        assert start_paused_process(-1, driver, switch_user_and_run) is None

    def read_and_delete_output(driver):
        read_committed_files(driver.spec.output)
        shutil.rmtree(f"{shared_directory}/new")

    # Other users cannot access `tmp_path`.
    with tempfile.TemporaryDirectory(dir="/tmp") as shared_directory:
        Path(shared_directory, "in").touch()
        JobDriver(f"{shared_directory}/in", f"{shared_directory}/imports").run_job()
        os.chown(shared_directory, 0, 5000)
        os.chmod(shared_directory, 0o770)

        run_as_user(5001, lambda driver: driver.run_job(directory="day=1"))
        run_as_user(5002, read_and_delete_output)

        assert not os.path.exists(f"{shared_directory}/new")
