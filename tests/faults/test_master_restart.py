"""Jobs and clients that outlive a real master process, and a state directory that the master cannot use."""

import resource
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import zmr
from tests.faults import master_crashes
from tests.support.cluster import (
    BIN_DIRECTORY,
    TIMEOUT_SECONDS,
    build_flags,
    find_free_port,
    run_zmr,
    start_zmr,
    wait_for_command,
    wait_until,
)
from tests.support.gated_job import GATED_JOB
from zmr.model.jobs import JobSpec
from zmr.protocol.client_messages import CancelJob, GetReport, ReportList, SubmitJob
from zmr.report import UNSTORED_STATE_WARNING

SECRET = "open-sesame-" * 1000


@pytest.fixture
def start_restartable_cluster(start_cluster):
    def create_cluster(worker_count, **settings):
        return start_cluster(worker_count, listen=f"127.0.0.1:{find_free_port()}", resume_wait="200ms", **settings)

    return create_cluster


def request_report(cluster, request):
    return cluster.send_request(request, ReportList).reports[0]


def submit_empty_job(cluster, job_id):
    return request_report(cluster, SubmitJob(JobSpec(id=job_id, name=job_id, inputs=(), output=f"/{job_id}"), b""))


def read_state_files(cluster):
    return b"".join(path.read_bytes() for path in cluster.state_directory.iterdir())


def test_jobs_survive_crashes_at_random_moments(tmp_path):
    assert master_crashes.run_jobs(tmp_path, run_count=2, seed=1).total() >= 2


def test_overwriting_job_and_its_clients_continue_after_restart(start_restartable_cluster, gated_job):
    cluster = start_restartable_cluster(1)
    options = gated_job.build_options() | {"env": f"PASSWORD={SECRET}"}
    first_report = cluster.submit_job(GATED_JOB, **options).report
    gated_job.close_gates("map5")
    command = cluster.start_job(GATED_JOB, overwrite=True, **options)
    job_id = command.stderr.readline().removeprefix("submitted job ").strip()
    log_command = start_zmr("logs", job_id, follow=True, **cluster.connection_options)
    assert "job.submitted" in log_command.stdout.readline()
    wait_until(lambda: len(cluster.list_completed_tasks("map-")) == gated_job.map_count + 5, "five more map tasks")
    assert SECRET[:100].encode() in read_state_files(cluster)
    assert {stat.S_IMODE(path.stat().st_mode) for path in cluster.state_directory.iterdir()} == {0o600}

    cluster.restart_master()
    cluster.master.wait_for_event("worker.joined")
    gated_job.open_gates()

    report = wait_for_command(command).report
    assert report["id"] == job_id != first_report["id"]
    assert report["steps"][0]["maps"]["reused"] == 5
    gated_job.check_output(report)
    assert "job.restored" in wait_for_command(log_command).stdout
    assert b"sesame" not in read_state_files(cluster)
    cluster.wait_until_clean()

    cluster.restart_master()
    assert [report.id for report in cluster.list_reports()] == [first_report["id"], job_id]
    assert run_zmr("wait", job_id, json=True, **cluster.connection_options).report == report


def test_action_continues_after_restart_without_new_input(start_restartable_cluster, tmp_path):
    cluster = start_restartable_cluster(1)
    input_directory, started_path, gate_path = tmp_path / "in", tmp_path / "started", tmp_path / "gate"
    input_directory.mkdir()
    (input_directory / "a.txt").write_text("a\n")

    def wait_for_gate(line):
        import time

        started_path.touch()
        while not gate_path.exists():
            time.sleep(0.01)
        return line

    with zmr.Cluster(work_directory=tmp_path / "work", **cluster.connection_options), ThreadPoolExecutor(1) as executor:
        future = executor.submit(zmr.read_text(input_directory).map(wait_for_gate).collect)
        wait_until(lambda: started_path.exists() or future.done(), "the map task")
        (input_directory / "b.txt").write_text("b\n")
        cluster.restart_master()
        gate_path.touch()

        assert future.result() == ["a"]


def test_job_fails_after_too_many_crashes_but_not_after_shutdowns(start_restartable_cluster):
    cluster = start_restartable_cluster(0, max_restarts=0, no_page=True)
    for job_id in "older", "newer", "cancelled":
        submit_empty_job(cluster, job_id)
    request_report(cluster, CancelJob("cancelled"))

    cluster.master.process.terminate()
    cluster.master.process.wait(TIMEOUT_SECONDS)
    cluster.start_master()
    assert [report.state for report in cluster.list_reports()] == ["cancelled", "running", "running"]

    cluster.restart_master()
    assert request_report(cluster, GetReport("older")).state == "running"
    assert "max-restarts=0" in run_zmr("wait", "newer", exit_status=1, **cluster.connection_options).stderr


def test_failed_writes_reject_submissions_and_are_retried_for_results(start_restartable_cluster):
    cluster = start_restartable_cluster(0, no_page=True)
    submit_empty_job(cluster, "accepted")
    master_process = psutil.Process(cluster.master.process.pid)
    original_limits = master_process.rlimit(resource.RLIMIT_FSIZE)
    master_process.rlimit(resource.RLIMIT_FSIZE, (4000, original_limits[1]))  # Enough for the log, but not a page.

    with pytest.raises(zmr.UsageError, match="cannot use its state-directory"):
        submit_empty_job(cluster, "rejected")
    report = request_report(cluster, CancelJob("accepted"))
    assert report.state == "cancelled" and UNSTORED_STATE_WARNING in str(zmr.JobFailed(report))

    master_process.rlimit(resource.RLIMIT_FSIZE, original_limits)
    wait_until(lambda: not request_report(cluster, GetReport("accepted")).hints, "the retry")
    cluster.restart_master()
    assert [(report.id, report.state) for report in cluster.list_reports()] == [("accepted", "cancelled")]


def test_second_master_rejects_a_state_directory_in_use(healthy_cluster):
    key_path, state_directory = healthy_cluster.key_directory / "master.key", healthy_cluster.state_directory
    flags = build_flags(key=key_path, listen="127.0.0.1:0", state_directory=state_directory)

    result = subprocess.run([BIN_DIRECTORY / "zmr-master", *flags], capture_output=True, text=True, timeout=60)

    assert result.returncode == 2
    assert f"{state_directory}: another master is using it" in result.stderr
