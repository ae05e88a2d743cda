"""One job with several output directories: validation, the commit order, crashes and `--resume`."""

import dataclasses
import os
import shutil

import pytest

from tests.support.cluster import wait_until
from tests.support.commit_driver import (
    JobDriver,
    kill_process,
    read_committed_files,
    resume_process,
    start_paused_process,
)
from tests.support.store_fixtures import read_files, write_files
from zmr.commit import lease_heartbeat
from zmr.commit.lease import LeaseManager, load_spec
from zmr.errors import FatalError, UsageError
from zmr.executor.lease_renewal import LeaseRenewer
from zmr.model.tasks import CommitResult
from zmr.report import SkippedRecord
from zmr.storage import read_report
from zmr.storage.job_output import find_report


class PipelineDriver(JobDriver):
    """Runs a job with one independent stage for each of `outputs`. Stage N writes N + 1 parts."""

    def __init__(self, input_path, outputs, **options):
        self.outputs = list(map(str, outputs))
        super().__init__(input_path, outputs[0], extra_outputs=tuple(self.outputs[1:]), **options)
        [stage] = self.stages
        self.stages = [
            dataclasses.replace(stage, output_index=index, reducer_count=index + 1) for index in range(len(outputs))
        ]

    def run_stages(self, **options):
        """Complete each stage that no earlier run has completed. Set `reused_report` if the outputs are complete."""
        result = self.run_plan_task(0)
        self.reused_report = result.report if isinstance(result, CommitResult) else None
        for index in range(0 if self.reused_report else len(self.stages)):
            if summary := result.graph.completed_stages.get(index):
                self.completed_stages.append(summary)
                continue
            self.plan_result = self.run_plan_task(index) if index else result
            self.complete_stage(**options)
            self.checkpoints.save_summary(index, self.completed_stages[-1])
        return self

    def run_job(self, **options):
        self.run_stages(**options)
        self.report = self.reused_report or self.commit_job()
        return self.close()

    def get_expected_outputs(self):
        return [self.get_expected_parts(index + 1) for index in range(len(self.outputs))]


def read_outputs(outputs):
    return [read_committed_files(output) for output in outputs]


@pytest.fixture
def input_file(local_paths):
    return local_paths.input_file


@pytest.fixture
def outputs(tmp_path):
    return [tmp_path / "first", tmp_path / "second", tmp_path / "third"]


def test_each_output_is_staged_and_committed_in_its_own_store(input_file, tmp_path, root):
    outputs = [str(tmp_path / "first"), f"{root}/second"]
    skipped_record = SkippedRecord("in:1", "line", "error")
    driver = PipelineDriver(input_file, outputs, skip_bad_records=2).run_stages(skipped_records=[skipped_record])
    assert all(name.startswith("_temporary/") for output in outputs for name in read_files(output))

    report = driver.commit_job()

    first_files, second_files = read_outputs(outputs)
    assert len(first_files.pop("_skipped.jsonl").splitlines()) == 2
    assert [first_files, second_files] == driver.get_expected_outputs()
    stored_reports = [read_report(output) for output in outputs]
    assert [(stored.output, stored.output_step, stored.outputs) for stored in stored_reports] == [
        (output, index, []) for index, output in enumerate(outputs)
    ]
    assert [(output.path, output.files) for output in report.outputs] == [
        (stored.output, stored.files) for stored in stored_reports
    ]
    assert (report.output, report.files) == (outputs[0], stored_reports[0].files)


@pytest.mark.parametrize(
    ("last_output", "message"),
    [
        ("first", "writes to .*/first twice"),
        ("first/nested", "first/nested is inside the output .*/first"),
        ("link", "first is the same directory as the output .*/link"),
        ("in", "the output .*/in overlaps the input"),
        ("file", "is a file, not a directory"),
        ("file/nested", "cannot write to .*/file/nested"),
        ("full", "full is not empty"),
    ],
)
def test_invalid_output_is_rejected_without_changing_any(input_file, tmp_path, last_output, message):
    write_files(str(tmp_path), {"file": b"", "full/notes.txt": b""})
    (tmp_path / "link").symlink_to(tmp_path / "first")
    initial_paths = set(tmp_path.rglob("*"))

    with pytest.raises(UsageError, match=message):
        PipelineDriver(input_file, [tmp_path / "first", tmp_path / "second", tmp_path / last_output]).run_stages()

    assert set(tmp_path.rglob("*")) == initial_paths


def test_rejected_overwrite_keeps_unfinished_work_in_other_outputs(input_file, outputs, tmp_path):
    first_job = PipelineDriver(input_file, outputs).run_stages().abort_job(keep_checkpoints=True)
    write_files(str(tmp_path), {"other/part-00000.jsonl": b"foreign"})

    with pytest.raises(UsageError, match="was not created by zmr"):
        PipelineDriver(input_file, [*outputs[:2], tmp_path / "other"], overwrite=True).run_stages()

    PipelineDriver(input_file, outputs, resume=True).run_job()
    assert read_outputs(outputs) == first_job.get_expected_outputs()


def test_other_job_is_rejected_in_every_output(input_file, outputs, monkeypatch):
    monkeypatch.setattr(lease_heartbeat, "_EXIT_TIMEOUT_SECONDS", 0)
    driver = PipelineDriver(input_file, outputs).run_stages()
    with pytest.raises(UsageError, match=f"job {driver.job_id} is writing to {outputs[2]}"):
        JobDriver(input_file, outputs[2], overwrite=True).plan_stage()

    driver.abort_job(keep_checkpoints=True)

    with pytest.raises(UsageError, match=f"unfinished work of job {driver.job_id}: add --overwrite"):
        JobDriver(input_file, outputs[2]).plan_stage()
    with pytest.raises(UsageError, match=f"its first output: use {outputs[0]}"):
        load_spec(str(outputs[2]))


def test_lease_lost_in_a_race_releases_the_other_leases(input_file, outputs, monkeypatch):
    monkeypatch.setattr(lease_heartbeat, "_EXIT_TIMEOUT_SECONDS", 0)
    competitor, append_lease = JobDriver(input_file, outputs[2]), LeaseManager.append_lease

    def append_after_competitor(leases, chain, lease):
        if lease.output_index == 2:
            competitor.run_stage()
        return append_lease(leases, chain, lease)

    monkeypatch.setattr(LeaseManager, "append_lease", append_after_competitor)
    with pytest.raises(UsageError, match=f"job {competitor.job_id} is writing"):
        PipelineDriver(input_file, outputs).run_stages()

    competitor.commit_job()
    assert [output.exists() for output in outputs] == [False, False, True]


def test_every_lease_is_renewed(input_file, outputs, monkeypatch):
    monkeypatch.setattr("zmr.executor.lease_renewal.LEASE_RENEWAL_SECONDS", 0.01)
    renewer = LeaseRenewer(PipelineDriver(input_file, outputs).run_stages().spec)
    try:
        wait_until(lambda: all(list(output.glob("_temporary/run-*/renewal-*")) for output in outputs))
    finally:
        renewer.stop_renewal()


@pytest.mark.parametrize(("keep_checkpoints", "expected"), [(False, [False] * 3), (True, [True, True, False])])
def test_abort_keeps_only_what_resume_can_use(input_file, outputs, keep_checkpoints, expected):
    PipelineDriver(input_file, outputs, work_outputs=(2,)).run_stages().abort_job(keep_checkpoints)

    assert [output.exists() for output in outputs] == expected


def test_foreign_file_in_last_output_stops_commit_before_any_change(input_file, outputs):
    old_job = PipelineDriver(input_file, outputs[:2]).run_job()
    new_job = PipelineDriver(input_file, outputs, overwrite=True).run_stages()
    (outputs[2] / "part-00002.jsonl").write_text("foreign")

    with pytest.raises(UsageError, match="was not created by zmr"):
        new_job.commit_job()

    assert [read_report(str(output)).id for output in outputs[:2]] == [old_job.job_id] * 2
    new_job.abort_job(keep_checkpoints=True)
    (outputs[2] / "part-00002.jsonl").unlink()
    PipelineDriver(input_file, outputs, resume=True).run_job()
    assert read_outputs(outputs) == new_job.get_expected_outputs()


def test_output_taken_over_by_another_job_stops_commit(input_file, outputs):
    driver = PipelineDriver(input_file, outputs).run_stages().close()
    later_job = JobDriver(input_file, outputs[1], overwrite=True).run_stage()

    with pytest.raises(FatalError, match=f"job {later_job.job_id} has taken over"):
        driver.commit_job()

    assert not any(find_report(str(output)) for output in outputs)


def test_resume_of_finished_job_runs_nothing_only_if_all_outputs_are_intact(input_file, outputs):
    first_job = PipelineDriver(input_file, outputs).run_job()
    assert PipelineDriver(input_file, outputs, resume=True).run_job().report == first_job.report

    (outputs[2] / "part-00001.jsonl").write_bytes(bytes(len(first_job.job_id)))
    with pytest.raises(UsageError, match=r"third is corrupt.*Add --overwrite"):
        PipelineDriver(input_file, outputs, resume=True).run_job()

    shutil.rmtree(outputs[2])
    second_job = PipelineDriver(input_file, outputs, resume=True).run_job()
    assert read_outputs(outputs) == second_job.get_expected_outputs()


def test_resume_does_not_confuse_swapped_outputs(input_file, outputs):
    PipelineDriver(input_file, outputs).run_job()

    with pytest.raises(UsageError, match="cannot resume"):
        PipelineDriver(input_file, [outputs[0], outputs[2], outputs[1]], resume=True).run_job()


def test_resume_reruns_only_the_stage_whose_output_has_another_path(input_file, outputs, tmp_path):
    first_job = PipelineDriver(input_file, outputs).run_stages().close()
    new_outputs = [*outputs[:2], tmp_path / "new"]

    second_job = PipelineDriver(input_file, new_outputs, resume=True).run_job()

    assert read_outputs(new_outputs) == [*first_job.get_expected_outputs()[:2], second_job.get_expected_parts(3)]
    assert os.listdir(outputs[2]) == ["_temporary"]


def test_started_commit_is_discarded_if_an_output_is_lost(input_file, outputs):
    first_job = PipelineDriver(input_file, outputs).run_stages()
    (outputs[2] / "part-00000.jsonl").write_text("foreign")
    with pytest.raises(UsageError):
        first_job.commit_job()
    first_job.abort_job(keep_checkpoints=True)
    shutil.rmtree(outputs[2])

    second_job = PipelineDriver(input_file, outputs, resume=True).run_job()

    assert read_outputs(outputs) == second_job.get_expected_outputs()


def test_work_output_is_not_synced_on_a_single_host(input_file, outputs, monkeypatch):
    synced_paths = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_paths.append(os.readlink(f"/proc/self/fd/{descriptor}")))

    def list_synced_outputs(**options):
        synced_paths.clear()
        PipelineDriver(input_file, outputs, overwrite=True, work_outputs=(0, 2), **options).run_job()
        return [output for output in outputs if any(path.startswith(str(output)) for path in synced_paths)]

    assert list_synced_outputs(is_single_host=True) == [outputs[1]]
    assert list_synced_outputs(is_single_host=False) == outputs


def iter_paused_commits(input_file, tmp_path):
    """Yield a job that overwrites two outputs, and its commit process, paused before each call that changes a file."""
    for call_index in range(1000):
        outputs = [tmp_path / f"{name}-{call_index}" for name in ("first", "second")]
        old_job = PipelineDriver(input_file, outputs, code_digest="old code").run_job()
        driver = PipelineDriver(input_file, outputs, overwrite=True).run_stages().close()
        process_id = start_paused_process(call_index, driver, PipelineDriver.commit_job, is_read_or_trash_removal)
        if not process_id:
            assert call_index > 15
            return
        yield old_job, driver, process_id


def is_read_or_trash_removal(event, arguments):
    return event == "os.listdir" or (event in ("os.remove", "os.rmdir") and not arguments[0].startswith("/"))


@pytest.mark.parametrize("recovery", ["retry", "resume"])
def test_interrupted_commit_is_completed(input_file, tmp_path, recovery):
    commit_states = set()
    for old_job, driver, process_id in iter_paused_commits(input_file, tmp_path):
        names = {old_job.job_id: "old", driver.job_id: "new"}
        commit_states.add(tuple(report and names[report.id] for report in map(find_report, driver.outputs)))

        if recovery == "resume":
            kill_process(process_id)
            report = PipelineDriver(input_file, driver.outputs, resume=True).run_job().report
        else:
            report = driver.commit_job()
            resume_process(process_id)

        assert read_outputs(driver.outputs) == driver.get_expected_outputs()
        assert [len(output.files) for output in report.outputs] == [1, 2]
    assert commit_states == {("old", "old"), (None, "old"), (None, None), (None, "new"), ("new", "new")}
