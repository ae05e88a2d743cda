"""Concurrent jobs on one cluster, and the `status`, `workers`, `cancel` and `logs` commands."""

import json
import signal

from tests.fuzz.control import make_submission
from tests.support.cluster import run_zmr, start_zmr, wait_for_command, wait_until, write_file
from tests.support.gated_job import GATED_JOB, GatedJob
from zmr.master.state_machine import MAX_LISTED_JOBS
from zmr.protocol import client_messages

ESCAPE_SEQUENCE = "\x1b[2J"


def read_job_log(cluster, job_id, **filters):
    result = run_zmr("logs", job_id, **filters, **cluster.connection_options)
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_small_job_finishes_during_large_job_which_can_be_inspected_and_cancelled(start_cluster, tmp_path):
    cluster = start_cluster(1, slots=2)
    connection = cluster.connection_options
    (tmp_path / "large").mkdir()
    large_job, small_job = GatedJob(tmp_path / "large", 900), GatedJob(tmp_path, 2)
    job_options = large_job.build_options(sleep_seconds=0.3)
    job_id = run_zmr("submit", GATED_JOB, detach=True, **connection, **job_options).stdout.strip()
    large_job.wait_at_gate("map1")

    assert cluster.submit_job(GATED_JOB, **small_job.build_options()).report["state"] == "done"

    reports = run_zmr("status", json=True, **connection).report
    assert {report["id"] == job_id: report["state"] for report in reports} == {True: "running", False: "done"}
    assert "/900" in run_zmr("status", job_id, **connection).stdout
    (worker,) = run_zmr("workers", json=True, **connection).report
    assert (worker["id"], worker["state"], worker["maps"]) == (cluster.workers[0].id, "alive", 2)

    assert run_zmr("cancel", job_id, json=True, **connection).report["state"] == "cancelled"
    assert [path.name for path in large_job.output.iterdir()] == ["_temporary"]
    cluster.wait_until_clean(allow_map_output=True)
    assert "missing-id" in run_zmr("cancel", "missing-id", exit_status=2, **connection).stderr


def test_list_of_finished_jobs_is_bounded(start_cluster):
    cluster = start_cluster(0)
    job_ids = [f"job{index}" for index in range(MAX_LISTED_JOBS + 5)]

    for job_id in job_ids:
        cluster.send_request(make_submission(job_id), client_messages.ReportList)
        cluster.send_request(client_messages.CancelJob(job_id), client_messages.ReportList)

    assert [report.id for report in cluster.list_reports()] == job_ids[5:]


def test_submit_does_not_import_expensive_modules(healthy_cluster, gated_job):
    gated_job.set_map_count(1)
    environment = {"PYTHONPROFILEIMPORTTIME": "1"}

    result = healthy_cluster.submit_job(GATED_JOB, environment=environment, **gated_job.build_options())

    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "zmq" in imported_modules
    assert not imported_modules & {"numpy", "pyarrow", "rich", "structlog", "aiohttp", "cloudpickle", "zmr.master"}


def test_new_worker_removes_scratch_directories_of_crashed_worker(start_cluster, gated_job):
    cluster = start_cluster(1)
    gated_job.close_gates("map2")
    job_id = cluster.submit_job(GATED_JOB, detach=True, **gated_job.build_options()).report["id"]
    gated_job.wait_at_gate("map2")
    (crashed_worker,) = cluster.workers
    crashed_worker.kill_process()
    cluster.send_request(client_messages.CancelJob(job_id), client_messages.ReportList)
    stale_paths = list(crashed_worker.scratch.iterdir())
    assert sorted(path.name.partition("-")[0] for path in stale_paths) == ["maps", "worker"]

    cluster.add_worker(scratch=crashed_worker.scratch, keep_maps_for="0s")

    wait_until(lambda: not any(path.exists() for path in stale_paths), "the stale directories to be removed")


def test_logs_command_follows_job_and_filters_by_task_level_and_worker(healthy_cluster, tmp_path):
    cluster, gate_path = healthy_cluster, tmp_path / "gate"
    source = f"""
        import os, time, zmr

        def print_line(line):
            while not os.path.exists({str(gate_path)!r}):
                time.sleep(0.01)
            print("read", line, {ESCAPE_SEQUENCE!r})
            if line == "b" and not os.path.exists({str(tmp_path / "marker")!r}):
                os.mkdir({str(tmp_path / "marker")!r})
                raise ValueError("transient error")
            yield line

        job = zmr.Job(map=print_line, reducers=0)
        """
    job_path = write_file(tmp_path / "job.py", source)
    options = {"input": write_file(tmp_path / "in.txt", "a\nb\n"), "output": tmp_path / "out", "split_size": "2B"}
    job_id = cluster.submit_job(job_path, detach=True, no_backups=True, **options).report["id"]
    follower, stopped_follower = (
        start_zmr("logs", job_id, follow=True, **cluster.connection_options) for _ in range(2)
    )
    for process in (follower, stopped_follower):
        assert json.loads(process.stdout.readline())["event"] == "job.submitted"

    stopped_follower.send_signal(signal.SIGSTOP)
    try:
        gate_path.touch()
        job_events = [json.loads(line) for line in follower.stdout]
    finally:
        stopped_follower.kill()
        stopped_follower.wait()

    wait_for_command(follower)
    assert job_events[-1]["event"] == "job.done"
    assert {event["job"] for event in job_events} == {job_id}
    assert {event["text"] for event in job_events if "text" in event} == {"read a \\x1b[2J\n", "read b \\x1b[2J\n"}
    task_events = read_job_log(cluster, job_id, task="map-0-1")
    assert [(event["event"].removeprefix("task."), event["attempt"]) for event in task_events] == [
        *[("started", 1), ("printed", 1), ("failed", 1)],
        *[("started", 2), ("printed", 2), ("succeeded", 2)],
    ]
    assert read_job_log(cluster, job_id, level="warning", worker=task_events[0]["worker"]) == [task_events[2]]
    assert "transient error" in task_events[2]["reason"]
