"""The plan task: reducer counts, stored plans, intermediate files and `--resume`."""

import os

import pytest

from tests.support.commit_driver import JobDriver, read_committed_files
from tests.support.store_fixtures import read_files
from zmr.commit.checkpoints import CheckpointStore
from zmr.commit.lease import LeaseManager, load_spec
from zmr.errors import FatalError, UsageError
from zmr.graph.job import Job
from zmr.model.tasks import CommitResult

THREE_STAGE_JOB = Job(reducers=2).then(reducers=2).then(reducers=2)


def test_dry_run_does_not_create_output_directory(local_paths):
    assert JobDriver(*local_paths, dry_run=True).plan_stage().plan.stage.map_count == 1
    assert not local_paths.output_directory.exists()


def test_empty_input_yields_empty_parts(local_paths):
    local_paths.input_file.write_text("")
    driver = JobDriver(*local_paths, reducers=3).run_job()

    assert read_committed_files(local_paths.output_directory) == driver.get_expected_parts(3)


def test_reducers_option_applies_only_to_compatible_stages(local_paths):
    os.truncate(local_paths.input_file, 5_000_000)
    job = Job(reducers=1, partition="range").then().then(combine=sum, partition="range")

    def plan_all_stages(**options):
        driver = JobDriver(*local_paths, job, overwrite=True, **options)
        plans = []
        for _ in driver.stages:
            plans.append(driver.plan_stage().plan)
            driver.complete_stage(files=[])
        driver.close()
        return [(plan.stage.reducer_count, plan.needs_sampling) for plan in plans]

    assert plan_all_stages() == [(1, False), (1, False), (1, False)]
    assert plan_all_stages(reducers=5) == [(1, False), (5, False), (5, True)]
    assert plan_all_stages(reducers=0) == [(1, False), (0, False), (1, False)]
    with pytest.raises(UsageError, match="--reducers 0"):
        JobDriver(*local_paths, Job(combine=sum), reducers=0).plan_stage()


def test_retried_plan_task_returns_stored_plan(local_paths):
    os.truncate(local_paths.input_file, 5_000_000)
    driver = JobDriver(*local_paths)

    assert driver.plan_stage(slot_count=2) == driver.plan_stage(slot_count=8)

    local_paths.input_file.write_text("other")
    with pytest.raises(FatalError, match="input changed"):
        driver.plan_stage()


def test_new_run_has_new_stage_fingerprint(local_paths):
    first_job = JobDriver(*local_paths).run_stage().close()

    second_plan = JobDriver(*local_paths, overwrite=True).plan_stage().plan

    assert second_plan.stage.fingerprint != first_job.plan_result.plan.stage.fingerprint


def test_stage_reads_previous_output_and_deletes_older_files(paths):
    driver = JobDriver(*paths, THREE_STAGE_JOB).run_stage().run_stage()
    first_paths, second_paths = ([file.token for file in summary.files] for summary in driver.completed_stages)

    splits = driver.plan_stage().plan.splits

    assert [file_range.path for split in splits for file_range in split.ranges] == second_paths
    contents = [driver.checkpoints.store.read_file(path) for path in first_paths + second_paths]
    assert contents == [None] * 2 + [driver.job_id.encode()] * 2
    assert all(name.startswith("_temporary/") for name in read_files(paths.output_directory))


def test_resume_handles_new_unfinished_and_committed_jobs(paths):
    first_job = JobDriver(*paths, THREE_STAGE_JOB, resume=True).run_stage().run_stage()
    assert not first_job.plan_stage().is_resumed
    recovered_output = first_job.write_part(1)
    first_job.close()

    second_job = JobDriver(*paths, THREE_STAGE_JOB, resume=True)
    result = second_job.plan_stage(slot_count=50)
    assert result.is_resumed
    assert (second_job.completed_stages, result.plan) == (first_job.completed_stages, first_job.plan_result.plan)
    assert result.recovered_outputs == {1: [recovered_output]}
    second_job.complete_stage(files=[*second_job.write_part(0).files, *recovered_output.files])
    report = second_job.commit_job()

    assert read_committed_files(paths.output_directory) == first_job.get_expected_parts(
        2
    ) | second_job.get_expected_parts(1)
    assert JobDriver(*paths, THREE_STAGE_JOB, resume=True).plan_stage() == CommitResult(report)


def test_output_with_missing_file_is_not_recovered(local_paths):
    first_job = JobDriver(*local_paths, reducers=2).run_stage().close()
    os.unlink(first_job.get_first_staged_path())

    assert list(JobDriver(*local_paths, reducers=2, resume=True).plan_stage().recovered_outputs) == [1]


@pytest.mark.parametrize("run_first_job", [JobDriver.run_stage, JobDriver.run_job])
def test_resume_error_names_changed_component(local_paths, run_first_job):
    run_first_job(JobDriver(*local_paths)).close()

    for options, component in [
        ({"code_digest": "new"}, "code"),
        ({"params": {"a": "1"}}, "parameters"),
        ({"reducers": 2}, "param"),
    ]:
        with pytest.raises(UsageError, match=f"its {component}\\w* changed"):
            JobDriver(*local_paths, resume=True, **options).plan_stage()
    local_paths.input_file.write_text("longer\n")
    with pytest.raises(UsageError, match="its input changed"):
        JobDriver(*local_paths, resume=True).plan_stage()
    assert not JobDriver(*local_paths, resume=True, overwrite=True).plan_stage().is_resumed


def test_resume_rejects_committed_output_with_missing_part(local_paths):
    JobDriver(*local_paths).run_job()
    (local_paths.output_directory / "part-00000.jsonl").unlink()

    with pytest.raises(UsageError, match="is missing"):
        JobDriver(*local_paths, resume=True).plan_stage()


def test_failed_job_retains_replay_data_but_no_environment(paths):
    driver = JobDriver(*paths, params={"a": "1"}, env={"KEY": "hunter2"})
    plan = driver.plan_stage().plan
    driver.checkpoints.save_code(b"pickled")
    driver.checkpoints.save_bounds(plan.stage, b"first")
    driver.checkpoints.save_bounds(plan.stage, b"second")
    driver.abort_job(keep_checkpoints=True)

    checkpoints = CheckpointStore(LeaseManager(load_spec(paths.output_directory)))

    assert (checkpoints.leases.spec.id, checkpoints.leases.spec.params) == (driver.job_id, {"a": "1"})
    assert checkpoints.load_plan(0) == plan
    assert (checkpoints.load_code(), checkpoints.load_bounds(plan.stage)) == (b"pickled", b"first")
    assert not any(b"hunter2" in (data or b"") for data in read_files(paths.output_directory).values())
