"""Retries, skipped records and worker exclusion."""

from collections import Counter

import pytest

from tests.support.scenario import Scenario
from zmr.master.task_failures import EXCLUSION_SECONDS
from zmr.model.ids import TaskType
from zmr.model.tasks import AttemptStatus

FIRST_MAP = (0, TaskType.MAP, 0)


def test_task_gets_four_attempts_on_workers_with_fewest_failures():
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(map_count=1, reducer_count=1, bad_records={FIRST_MAP: [AttemptStatus.RAISED]})

    failure = cluster.wait_for_job(job, "failed").failure

    assert Counter(cluster.list_attempt_hosts("map-0-0")) == {"h0": 2, "h1": 2}
    assert "map-0-0 failed 4 times" in failure.message
    assert failure.replay == "zmr replay job map-0-0 0:0"


def kill_worker_during_each_attempt(cluster, attempt_count):
    """Kill and restart the only worker during each of the first `attempt_count` map attempts."""
    for attempt_number in range(1, attempt_count + 1):
        cluster.wait_for_event("task.started", attempt_number, task="map")
        cluster["h0"].kill_worker()
        cluster["h0"].restart_worker()


def test_worker_loss_does_not_count_as_task_failure():
    cluster = Scenario(worker_count=1)
    job = cluster.submit_job(map_count=1, reducer_count=1)

    kill_worker_during_each_attempt(cluster, attempt_count=16)

    cluster.wait_for_job(job)


def test_job_fails_when_task_exceeds_infrastructure_retry_limit():
    cluster = Scenario(worker_count=1)
    job = cluster.submit_job(map_count=1, reducer_count=1)

    kill_worker_during_each_attempt(cluster, attempt_count=17)

    assert "map-0-0 needed 17 retries" in cluster.wait_for_job(job, "failed").failure.message


@pytest.mark.parametrize(
    ("status", "expected_attempt_count"),
    [(AttemptStatus.RAISED, 3), (AttemptStatus.CRASHED, 4), (AttemptStatus.TIMED_OUT, 4)],
)
def test_record_is_skipped_after_two_failures(status, expected_attempt_count):
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(map_count=1, reducer_count=1, bad_records={FIRST_MAP: [status]}, skip_bad_records=1)

    assert [record.where for record in cluster.wait_for_job(job).skipped] == ["map-0-0:0"]
    assert len(cluster.list_attempt_hosts("map-0-0")) == expected_attempt_count


def test_record_is_not_skipped_after_one_crash():
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(
        map_count=1, reducer_count=1, transient_crashes=Counter({FIRST_MAP: 3}), skip_bad_records=5
    )

    assert not cluster.wait_for_job(job).skipped


def test_skip_limit_applies_across_tasks():
    cluster = Scenario(worker_count=2)
    bad_records = {FIRST_MAP: [AttemptStatus.RAISED], (0, TaskType.REDUCE, 0): [AttemptStatus.RAISED]}
    job = cluster.submit_job(map_count=1, reducer_count=1, bad_records=bad_records, skip_bad_records=1)

    assert "--skip-bad-records 1" in cluster.wait_for_job(job, "failed").failure.message


def test_worker_is_excluded_temporarily_when_its_failed_tasks_succeed_elsewhere():
    cluster = Scenario(worker_count=2)
    cluster["h1"].is_faulty = True
    job = cluster.submit_job(map_count=80, reducer_count=0, task_seconds=5)
    exclusion = cluster.wait_for_event("worker.excluded", worker="h1")

    cluster["h1"].is_faulty = False

    cluster.wait_for_job(job)
    start_times = [
        event.time for event in cluster.list_events("task.started", worker="h1") if event.time > exclusion.time
    ]
    assert start_times[0] == pytest.approx(exclusion.time + EXCLUSION_SECONDS, abs=0.2)


def test_no_worker_is_excluded_for_tasks_that_fail_on_all_workers():
    cluster = Scenario(worker_count=3)
    bad_records = {(0, TaskType.MAP, index): [AttemptStatus.RAISED] for index in range(6)}
    job = cluster.submit_job(map_count=6, reducer_count=1, bad_records=bad_records, skip_bad_records=6)

    cluster.wait_for_job(job)

    assert not cluster.list_events("worker.excluded")


def test_worker_with_full_disk_is_excluded():
    cluster = Scenario(worker_count=2)
    cluster["h1"].disk.is_full = True

    cluster.run_job(map_count=4, reducer_count=2)

    assert cluster.list_events("worker.excluded", worker="h1")


def test_full_disk_on_last_worker_fails_the_job():
    cluster = Scenario(worker_count=2)
    cluster["h0"].disk.is_full = cluster["h1"].disk.is_full = True

    assert (
        cluster.wait_for_job(cluster.submit_job(map_count=4, reducer_count=2), "failed").failure.message
        == "the disk is full"
    )
    assert len(cluster.list_events("worker.excluded")) == 1
