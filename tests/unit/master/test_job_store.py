"""The master's database of submissions and final reports."""

import sqlite3
from contextlib import closing

import pytest

from zmr.config import MasterSettings
from zmr.master import job_store
from zmr.master.job_store import DATABASE_NAME, JobStore, StateDirectoryError, get_state_directory
from zmr.master.stored_jobs import DurableJobState
from zmr.model.jobs import JobSpec
from zmr.report import Report


def make_spec(job_id, **options):
    return JobSpec(id=job_id, name="name", inputs=(), output="/data/output", **options)


def make_report(job_id):
    return Report(id=job_id, name="name", state="done", output="/data/output")


def load_jobs(directory, report_count=10):
    with closing(JobStore(directory)) as store:
        return store.load_jobs(report_count)


@pytest.fixture
def directory(tmp_path):
    """A state directory with one unfinished job."""
    with closing(JobStore(tmp_path)) as store:
        store.save_submission(make_spec("job"), b"code")
    return tmp_path


def test_each_load_is_a_new_run_and_a_crash_unless_a_shutdown_was_recorded(directory):
    state = DurableJobState(is_committing=True, stage_fingerprints={1: "f"})
    with closing(JobStore(directory)) as store:
        store.save_job_state("job", state)
        store.record_shutdown()

    jobs = [load_jobs(directory).unfinished_jobs[0] for _ in range(2)]

    assert [(job.spec.run_number, job.crash_count) for job in jobs] == [(1, 0), (2, 1)]
    assert (jobs[0].spec, jobs[0].code, jobs[0].state) == (make_spec("job", run_number=1), b"code", state)


@pytest.mark.parametrize("size", [1, 1000, 100_000])
def test_no_file_contains_the_secrets_of_a_finished_job(tmp_path, size):
    with closing(JobStore(tmp_path)) as store:
        store.save_submission(make_spec("job", env={"TOKEN": "sesame" * size}), b"sesame" * size)
        for index in range(30):  # These split the pages that hold the secret.
            store.save_submission(make_spec(f"other{index}"), bytes(300))
        store.save_final_report("job", make_report("job"))

        assert not any(b"sesame" in path.read_bytes() for path in tmp_path.iterdir())
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 200_000


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_STORED_REPORTS", 3), ("MAX_STORED_REPORT_BYTES", 35_000)])
def test_oldest_reports_are_deleted_beyond_the_limit(tmp_path, monkeypatch, limit_name, limit):
    monkeypatch.setattr(job_store, limit_name, limit)
    with closing(JobStore(tmp_path)) as store:
        for job_id in "abcde":
            report = make_report(job_id)
            report.hints = ["x" * 10_000]
            store.save_final_report(job_id, report)

        assert [job_id for job_id in "abcde" if store.find_final_report(job_id)] == ["c", "d", "e"]
        assert list(store.load_jobs(2).final_reports) == ["d", "e"]


@pytest.mark.parametrize(
    "corrupt_data",
    [
        lambda data: data.replace(b"/data/output", b"/data/outpot"),
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + bytes(len(data) - 8192),
        lambda data: b"not a database" * 100,
    ],
)
def test_corrupt_database_is_rejected(directory, corrupt_data):
    path = directory / DATABASE_NAME
    path.write_bytes(corrupt_data(path.read_bytes()))

    with pytest.raises(StateDirectoryError, match=f"{path} is corrupt.*Move it away"):
        load_jobs(directory)


def test_other_schema_version_is_rejected(directory):
    with closing(sqlite3.connect(directory / DATABASE_NAME)) as database:
        database.execute("PRAGMA user_version = 2")

    with pytest.raises(StateDirectoryError, match="has schema version 2"):
        load_jobs(directory)


def test_job_of_another_zmr_version_is_not_run(directory, monkeypatch):
    monkeypatch.setattr(job_store, "VERSION", "99.0")

    [job] = load_jobs(directory).unfinished_jobs

    assert job.spec.id == "job" and "restarted with 99.0" in job.failure.message


def test_directory_that_cannot_be_created_is_rejected(directory):
    with pytest.raises(StateDirectoryError, match=r"cannot use its state-directory .*: Not a directory"):
        JobStore(directory / DATABASE_NAME / "state")


def test_default_directory_is_distinct_for_each_fixed_address(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    addresses = ["127.0.0.1:7070", "127.0.0.1:7071", "[::1]:7070"]

    directories = {get_state_directory(MasterSettings(listen=address)) for address in addresses}

    assert len(directories) == 3 and {directory.parent for directory in directories} == {tmp_path / "zmr"}
    assert get_state_directory(MasterSettings(listen="127.0.0.1:0")) is None
