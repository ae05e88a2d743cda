"""`overwrite_partitions` in the commit protocol, with a committer that is killed before each of its storage calls."""

import itertools

import pytest

import zmr
from tests.support.commit_driver import JobDriver, kill_process, read_committed_files, start_paused_process
from tests.support.commit_fixtures import JobPaths
from tests.support.store_fixtures import read_files
from zmr.errors import UsageError
from zmr.model.tasks import PlanResult
from zmr.storage import read_report
from zmr.storage.job_output import find_report

pytestmark = pytest.mark.timeout(600)

WRITER = zmr.Jsonl(by="day")
FILE_METADATA = b"\x82\xa5types\x80\xa5files\x90"
"""The metadata of a partitioned part without types and files, in msgpack."""


def create_driver(paths, day, reducers=2, **options):
    job = zmr.Job(write=WRITER)
    return JobDriver(*paths, job, f"code-{day}", reducers=reducers, overwrite_partitions=True, **options)


def stage_partition(driver, day):
    driver.plan_stage()
    parts = [driver.write_part(index, f"day={day}", FILE_METADATA) for index in range(driver.spec.reducers)]
    driver.complete_stage(files=[part.files[0] for part in parts])
    return driver


def commit_partition(driver, day):
    """Run the job of `driver`, and return the files that it wrote."""
    try:
        stage_partition(driver, day).commit_job()
    except UsageError:
        driver.abort_job(keep_checkpoints=True)
        raise
    return get_expected_files(driver.close(), day)


def get_expected_files(driver, day):
    return {f"day={day}/{name}": data for name, data in driver.get_expected_parts(driver.spec.reducers).items()}


def iter_killed_commits(directory):
    """Yield the paths, the files of day 1, and the job whose commit of a smaller day 2 was killed."""
    (directory / "in").write_text("line\n")
    for call_index in itertools.count():
        paths = JobPaths(f"{directory}/in", f"{directory}/out{call_index}")
        first_day_files = commit_partition(create_driver(paths, 1), 1)
        previous_files = first_day_files | commit_partition(create_driver(paths, 2, reducers=3), 2)
        driver = stage_partition(create_driver(paths, "2-new"), 2).close()
        if not (process_id := start_paused_process(call_index, driver, JobDriver.commit_job)):
            assert call_index > 10
            return
        kill_process(process_id)
        visible_files = {name: data for name, data in read_files(paths[1]).items() if not name.startswith("_")}
        assert first_day_files.items() <= visible_files.items()
        if report := find_report(paths.output_directory):
            new_files = first_day_files | get_expected_files(driver, 2)
            assert visible_files == (new_files if report.id == driver.job_id else previous_files)
            assert {file.name for file in report.files} == visible_files.keys()
        yield paths, first_day_files, driver


def assert_output_equals(paths, expected_files):
    assert read_committed_files(paths.output_directory) == expected_files
    assert {file.name for file in read_report(paths.output_directory).files} == expected_files.keys()


@pytest.mark.parametrize("recovery", ["retry", "resume", "master restart"])
def test_killed_commit_is_completed_with_the_other_partitions(tmp_path, recovery):
    for paths, first_day_files, driver in iter_killed_commits(tmp_path):
        if recovery == "retry":
            driver.commit_job()
        else:
            job = create_driver(paths, "2-new", resume=True) if recovery == "resume" else driver.restart_job()
            if isinstance(plan_result := job.plan_stage(), PlanResult):
                if plan_result.plan:
                    job.complete_stage(files=[plan_result.recovered_outputs[index][0].files[0] for index in range(2)])
                job.commit_job()

        assert_output_equals(paths, first_day_files | get_expected_files(driver, 2))


def test_later_jobs_never_drop_a_partition_after_a_killed_commit(tmp_path):
    rejection_counts = {"plan": 0, "commit": 0}
    for paths, first_day_files, driver in iter_killed_commits(tmp_path):
        driver.abort_job(keep_checkpoints=True)
        if not find_report(paths.output_directory):
            with pytest.raises(UsageError, match="interrupted commit"):
                create_driver(paths, 3).plan_stage()
            rejection_counts["plan"] += 1
        second_day_files = {name: data for name, data in read_files(paths[1]).items() if name.startswith("day=2")}
        try:
            third_day_files = commit_partition(create_driver(paths, 3, overwrite=True), 3)
            assert len(set(second_day_files.values())) == 1, "a partition with files of two jobs was committed"
        except UsageError as error:
            assert "an interrupted commit has changed day=2/" in str(error)
            rejection_counts["commit"] += 1
            second_day_files = commit_partition(create_driver(paths, 2, overwrite=True), 2)
            third_day_files = commit_partition(create_driver(paths, 3), 3)

        assert_output_equals(paths, first_day_files | second_day_files | third_day_files)
    assert rejection_counts["plan"] > rejection_counts["commit"] > 0


def test_other_partitions_are_retained_on_each_store(paths):
    first_day_files = commit_partition(create_driver(paths, 1), 1)
    commit_partition(create_driver(paths, 2, reducers=3), 2)

    second_day_files = commit_partition(create_driver(paths, 2), 2)

    assert_output_equals(paths, first_day_files | second_day_files)
