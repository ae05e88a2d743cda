"""Worker loss, draining, master restarts, and jobs that have no worker."""

import gc
import sys

from simulator.network import MASTER
from tests.support.scenario import Scenario


def test_worker_is_lost_after_heartbeat_timeout():
    cluster = Scenario(worker_count=2)

    cluster["h1"].kill_worker()

    assert 15 <= cluster.wait_for_event("worker.lost", worker="h1").time < 15.2
    cluster.run_for(60)
    assert len(cluster.list_events("worker.lost")) == 1


def test_master_pause_does_not_time_out_workers():
    cluster = Scenario(worker_count=3)
    job = cluster.submit_job(map_count=9, reducer_count=2)
    cluster.wait_for_event("task.succeeded", task="map")

    cluster.pause_process(cluster.master_process, 50)

    cluster.wait_for_job(job)
    assert not cluster.list_events("worker.lost")


def test_completed_maps_of_lost_worker_are_rerun_in_parallel():
    cluster = Scenario(worker_count=4)
    job = cluster.submit_job(map_count=12, reducer_count=4, task_seconds=30)
    cluster.wait_for_event("task.succeeded", 3, task="map", worker="h3")

    cluster["h3"].kill_worker()

    cluster.wait_for_job(job)
    lost_maps = [event.fields["task"] for event in cluster.list_events("map.lost")]
    assert sorted(cluster.list_attempt_hosts(task)[-1] for task in lost_maps) == ["h0", "h1", "h2"]


def test_completed_reduce_is_not_rerun_when_worker_is_lost():
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(map_count=2, reducer_count=4, task_seconds=30)
    success_event = cluster.wait_for_event("task.succeeded", task="reduce", worker="h1")

    cluster["h1"].kill_worker()

    cluster.wait_for_job(job)
    assert cluster.list_attempt_hosts(success_event.fields["task"]) == ["h1"]


def test_lost_worker_reregisters_with_new_id():
    cluster = Scenario(worker_count=1)
    previous_worker_id = cluster["h0"].worker.state_machine.worker_id

    cluster.network.cut_links([("h0", MASTER)], 20)

    assert cluster.wait_for_event("worker.joined", 2).fields["worker"] != previous_worker_id


def test_draining_worker_completes_its_task_and_gets_no_assignment():
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(map_count=8, reducer_count=0)
    cluster.wait_for_event("task.started", task="map", worker="h1")
    cluster.run_for(0.1)

    cluster["h1"].worker.start_draining()

    assert cluster.wait_for_job(job).steps[0].maps.attempts == 8
    assert len(cluster.list_events("task.started", task="map", worker="h1")) == 1


def test_job_without_workers_reports_wait_reason_and_times_out():
    cluster = Scenario(worker_count=0)
    job = cluster.submit_job(map_count=1, reducer_count=1)

    cluster.run_for(1)

    assert cluster.master.get_job(job.spec.id).get_report().waiting == "no worker has joined the master"
    report = cluster.wait_for_job(job, "failed")
    assert "no available worker for 2 min" in report.failure.message
    assert 120 <= report.seconds < 121


def test_waiting_job_runs_when_worker_registers_before_timeout():
    cluster = Scenario(worker_count=0)
    job = cluster.submit_job(map_count=1, reducer_count=1)
    cluster.run_for(100)

    cluster.add_host()

    cluster.wait_for_job(job)


def test_resumed_job_reuses_map_outputs_after_master_restart():
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(map_count=10, reducer_count=2)
    cluster.wait_for_event("task.succeeded", 8, task="map")

    cluster.kill_master()
    cluster.run_for(5)
    retained_count = sum(len(files) for host in cluster.hosts.values() for files in host.disk.map_outputs.values())
    cluster.restart_master()

    maps = cluster.wait_for_job(job).steps[0].maps
    assert retained_count >= 8
    assert (maps.reused, maps.attempts) == (retained_count, 10 - retained_count)


def test_tasks_of_finished_job_are_freed_with_attempt_history():
    cluster = Scenario(worker_count=1)
    job = cluster.submit_job(map_count=2, reducer_count=1)
    cluster.wait_for_job(job)
    history = cluster.master.get_job(job.spec.id).attempts.history
    tasks = [attempt.task for attempt in history]

    history.clear()
    gc.collect()

    assert [sys.getrefcount(task) for task in tasks] == [sys.getrefcount(task) for task in [object() for _ in tasks]]
