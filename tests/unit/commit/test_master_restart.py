"""A job that takes over its own lease after a restart of the master."""

import time

import msgspec
import pytest

from tests.support.commit_driver import JobDriver, read_committed_files
from zmr.errors import FatalError
from zmr.model.tasks import CommitResult
from zmr.storage import read_report


@pytest.mark.parametrize("flags", [{"overwrite": True}, {"overwrite": True, "resume": True}])
def test_restarted_job_reuses_its_parts_and_not_the_previous_output(local_paths, flags):
    JobDriver(*local_paths, reducers=2, code_digest="old" if "resume" in flags else "code").run_job()
    driver = JobDriver(*local_paths, reducers=2, **flags)
    driver.plan_stage()
    result = driver.write_part(0)

    restarted_job = driver.restart_job()

    assert restarted_job.plan_stage().recovered_outputs == {0: [result]}
    restarted_job.complete_stage()
    restarted_job.commit_job()
    assert read_committed_files(local_paths.output_directory) == driver.get_expected_parts(2)


def test_job_that_had_not_started_still_overwrites(local_paths):
    JobDriver(*local_paths).run_job()

    restarted_job = JobDriver(*local_paths, overwrite=True).restart_job().run_job()

    assert read_committed_files(local_paths.output_directory) == restarted_job.get_expected_parts(1)


def test_job_that_had_committed_returns_its_report(local_paths):
    driver = JobDriver(*local_paths).run_job()

    result = driver.restart_job().plan_stage()

    assert isinstance(result, CommitResult) and result.report.id == driver.job_id


def test_tasks_of_the_earlier_run_are_fenced(local_paths):
    driver = JobDriver(*local_paths).run_stage()
    restarted_job = driver.restart_job().run_stage()

    with pytest.raises(FatalError, match="has taken over"):
        driver.commit_job()
    with pytest.raises(FatalError, match="has taken over"):
        driver.run_plan_task(0)
    driver.abort_job(keep_checkpoints=False)

    restarted_job.commit_job()
    assert read_committed_files(local_paths.output_directory) == driver.get_expected_parts(1)


def test_cleanup_after_restart_releases_the_earlier_lease(local_paths):
    driver = JobDriver(*local_paths).run_stage().close()

    driver.restart_job().abort_job(keep_checkpoints=False)

    assert not local_paths.output_directory.exists()


def test_restarted_job_does_not_replace_a_later_job(local_paths):
    restarted_job = JobDriver(*local_paths, overwrite=True).run_stage().close().restart_job()
    later_job = JobDriver(*local_paths, overwrite=True).run_stage()
    with pytest.raises(FatalError, match=f"job {later_job.job_id} has taken over"):
        restarted_job.plan_stage()

    later_job.commit_job()
    report = msgspec.structs.replace(read_report(str(local_paths.output_directory)), started=time.time())
    (local_paths.output_directory / "_SUCCESS").write_bytes(report.to_json())
    with pytest.raises(FatalError, match=f"job {later_job.job_id} wrote"):
        restarted_job.plan_stage()
