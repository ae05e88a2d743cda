"""Real processes, killed or paused before each of their storage calls."""

import itertools
import os
import re

import pytest

from tests.support import webhdfs
from tests.support.commit_driver import (
    JobDriver,
    kill_process,
    read_committed_files,
    resume_process,
    start_paused_process,
)
from tests.support.commit_fixtures import JobPaths
from tests.support.store_fixtures import read_files, write_files
from zmr.errors import UsageError
from zmr.model.tasks import PlanResult
from zmr.storage.job_output import find_report

pytestmark = pytest.mark.timeout(600)

FOREIGN_FILES = {"notes.txt": b"foreign"}
REMOTE_STRIDE = int(os.environ.get("STRIDE", 4))
"""A remote store is slow to test. STRIDE=1 pauses before each request that changes it."""


@pytest.fixture
def hdfs_root():
    with webhdfs.serve_webhdfs_in_subprocess() as url:
        yield f"{url}/data"


@pytest.fixture(
    params=["local", *(pytest.param(name, marks=pytest.mark.services) for name in ("hdfs", "s3", "seaweed"))]
)
def root(request):
    root = request.getfixturevalue(f"{request.param}_root")
    write_files(root, {"in": b"x"})
    return root


def iter_paused_processes(root, set_up_operation):
    """Yield the paths, the driver and the id of a process that is paused at each storage call of an operation."""

    def is_ignored(event, arguments):
        if root.startswith("/"):
            return False
        request = event == "http.client.send" and re.match(rb"(PUT|POST|DELETE) ([^? ]*)", bytes(arguments[1][:999]))
        if not request:
            return True
        method, target = request.groups()
        # S3 and SeaweedFS cannot fence these.
        is_final_removal = method == b"DELETE" and (b"_temporary" not in target or target.endswith(b"/lease"))
        return is_final_removal and not root.startswith("hdfs:")

    for call_index in itertools.count(0, 1 if root.startswith("/") else REMOTE_STRIDE):
        paths = JobPaths(f"{root}/in", f"{root}/out{call_index}")
        driver, operation = set_up_operation(paths)
        driver.close()
        if not (process_id := start_paused_process(call_index, driver, operation, is_ignored)):
            assert call_index > 2
            return
        yield paths, driver, process_id


def set_up_commit(paths):
    JobDriver(*paths, reducers=3).run_job()
    write_files(paths.output_directory, FOREIGN_FILES)
    driver = JobDriver(*paths, reducers=2, overwrite=True).run_stage()
    return driver, JobDriver.commit_job


def assert_complete_if_committed(output_directory):
    if report := find_report(output_directory):
        visible_files = {name: data for name, data in read_files(output_directory).items() if not name.startswith("_")}
        assert visible_files == {file.name: report.id.encode() for file in report.files} | FOREIGN_FILES


def test_killed_commit_is_completed_by_retry(root):
    commit_states = set()
    for (_, output_directory), driver, process_id in iter_paused_processes(root, set_up_commit):
        kill_process(process_id)
        assert_complete_if_committed(output_directory)
        report = find_report(output_directory)
        commit_states.add(report and report.id == driver.job_id)

        driver.commit_job()

        assert read_committed_files(output_directory) == driver.get_expected_parts(2) | FOREIGN_FILES
    assert commit_states == {False, None, True} or not root.startswith("/")


def test_killed_commit_is_completed_by_resumed_job(root):
    for paths, driver, process_id in iter_paused_processes(root, set_up_commit):
        kill_process(process_id)

        resumed_job = JobDriver(*paths, reducers=2, resume=True)
        if isinstance(plan_result := resumed_job.plan_stage(), PlanResult):
            if plan_result.plan:
                files = [plan_result.recovered_outputs[index][0].files[0] for index in range(2)]
                resumed_job.complete_stage(files=files)
            resumed_job.commit_job()

        assert read_committed_files(paths.output_directory) == driver.get_expected_parts(2) | FOREIGN_FILES


def test_stale_commit_after_its_retry_does_not_change_output(root):
    for (_, output_directory), driver, process_id in iter_paused_processes(root, set_up_commit):
        driver.commit_job()
        resume_process(process_id)

        assert read_committed_files(output_directory) == driver.get_expected_parts(2) | FOREIGN_FILES


def test_stale_commit_after_later_job_does_not_change_output(root):
    for paths, driver, process_id in iter_paused_processes(root, set_up_commit):
        driver.abort_job(keep_checkpoints=False)
        assert_complete_if_committed(paths.output_directory)
        later_job = JobDriver(*paths, reducers=3, overwrite=True).run_job()
        resume_process(process_id)

        assert read_committed_files(paths.output_directory) == later_job.get_expected_parts(3) | FOREIGN_FILES


def test_stale_commit_during_later_job_does_not_change_output(root):
    for paths, driver, process_id in iter_paused_processes(root, set_up_commit):
        driver.abort_job(keep_checkpoints=True)
        later_job = JobDriver(*paths, reducers=1, overwrite=True).run_stage()
        resume_process(process_id)
        assert_complete_if_committed(paths.output_directory)

        later_job.commit_job()

        assert read_committed_files(paths.output_directory) == later_job.get_expected_parts(1) | FOREIGN_FILES


def set_up_plan(paths):
    return JobDriver(*paths), JobDriver.plan_stage


def test_stale_plan_after_commit_does_not_change_output(root):
    for (_, output_directory), driver, process_id in iter_paused_processes(root, set_up_plan):
        driver.run_job()
        resume_process(process_id)

        assert read_committed_files(output_directory) == driver.get_expected_parts(1)


def test_one_of_two_concurrent_jobs_acquires_lease(root, monkeypatch):
    monkeypatch.setattr("zmr.commit.lease_heartbeat._EXIT_TIMEOUT_SECONDS", 0)
    outcomes = set()
    for paths, first_job, process_id in iter_paused_processes(root, set_up_plan):
        try:
            lease_holder = JobDriver(*paths).run_stage()
        except UsageError:
            lease_holder = first_job
        resume_process(process_id)
        if lease_holder is first_job:
            first_job.run_stage()
        lease_holder.commit_job()

        assert read_committed_files(paths.output_directory) == lease_holder.get_expected_parts(1)
        outcomes.add(lease_holder is first_job)
    assert outcomes == {True, False}


def test_stale_abort_during_later_job_does_not_change_output(root):
    def set_up_abort(paths):
        return JobDriver(*paths).run_stage(), lambda driver: driver.abort_job(keep_checkpoints=False)

    for paths, _, process_id in iter_paused_processes(root, set_up_abort):
        later_job = JobDriver(*paths, overwrite=True).run_stage()
        resume_process(process_id)
        later_job.commit_job()

        assert read_committed_files(paths.output_directory) == later_job.get_expected_parts(1)
