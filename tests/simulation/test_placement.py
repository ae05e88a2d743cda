"""Backup tasks, locality, fair sharing, and the placement of reduce partitions."""

from collections import Counter

import pytest

from tests.support.scenario import Scenario


def run_five_map_waves(worker_count, *, slow_host=None, reducer_count=7, **options):
    """Run 40 map tasks, with `slow_host` ten times slower. Return the cluster and the report."""
    cluster = Scenario(worker_count)
    if slow_host:
        cluster[slow_host].slowdown_factor = 10
    return cluster, cluster.run_job(map_count=40, reducer_count=reducer_count, **options)


@pytest.mark.parametrize("reducer_count", [1, 7, 8])
def test_backups_bound_the_slowdown_from_a_slow_worker(reducer_count):
    max_seconds = 1.2 * run_five_map_waves(7, reducer_count=reducer_count, task_seconds=8)[1].seconds

    assert run_five_map_waves(8, slow_host="h1", reducer_count=reducer_count, task_seconds=8)[1].seconds <= max_seconds
    assert (
        run_five_map_waves(8, slow_host="h1", reducer_count=reducer_count, task_seconds=8, backups=False)[1].seconds
        > max_seconds
    )


def test_original_attempt_is_killed_when_backup_succeeds():
    cluster = Scenario(worker_count=2)
    cluster["h1"].slowdown_factor = 100
    cluster.submit_job(map_count=2, reducer_count=1)

    cluster.wait_for_event("task.killed", worker="h1", reason="another attempt finished first")
    cluster.run_for(0.01)

    assert not cluster["h1"].worker.running_attempts


def test_slow_reduce_gets_backup_on_another_worker():
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(map_count=2, reducer_count=2)
    cluster.wait_for_event("task.succeeded", 2, task="map")

    cluster["h1"].slowdown_factor = 100

    assert cluster.wait_for_job(job).seconds < 6
    assert cluster.list_attempt_hosts("reduce-0-1") == ["h1", "h0"]


def test_job_without_stragglers_gets_no_backups():
    assert not run_five_map_waves(8)[0].list_events("task.backed_up")


def test_task_with_large_input_is_not_a_straggler():
    cluster = Scenario(worker_count=4)

    cluster.run_job(map_count=4, reducer_count=0, size_factors={0: 20})

    assert not cluster.list_events("task.backed_up")


def test_task_gets_at_most_one_backup():
    cluster = Scenario(worker_count=4)
    job = cluster.submit_job(map_count=2, reducer_count=0)
    cluster["h1"].slowdown_factor = 50
    cluster.wait_for_event("task.succeeded", task="map")

    for host in cluster.hosts.values():
        host.slowdown_factor = 50

    assert cluster.wait_for_job(job).steps[0].maps.attempts == 3


def test_maps_run_on_replica_hosts():
    cluster = Scenario(worker_count=4)
    replicas = {index: ((f"h{3 - index // 3}", ""),) for index in range(12)}

    locality = cluster.run_job(map_count=12, reducer_count=0, replicas=replicas).locality

    assert (locality.input_on_host, locality.input_on_rack, locality.input_off_rack) == (12_000, 0, 0)


def test_locality_wait_applies_to_each_level_and_is_not_reset_by_launches():
    cluster = Scenario(worker_count=3, racks=["a", "a", "b"])
    cluster.submit_job(map_count=30, reducer_count=0, replicas=dict.fromkeys(range(30), (("h0", "a"),)))

    start_times = [cluster.wait_for_event("task.started", task="map", worker=host).time for host in cluster.hosts]

    assert [time - start_times[0] for time in start_times] == pytest.approx([0, 3, 6], abs=0.15)


def test_locality_wait_is_skipped_for_host_without_worker():
    cluster = Scenario(worker_count=1)

    assert cluster.run_job(map_count=1, reducer_count=0, replicas={0: (("other-host", "other-rack"),)}).seconds < 2


def test_second_job_gets_fair_share_of_slots():
    cluster = Scenario(worker_count=2, slot_count=2)
    cluster.submit_job(map_count=100, reducer_count=1, name="early")
    cluster.run_for(3)
    cluster.submit_job(map_count=100, reducer_count=1, name="late")

    cluster.run_for(5)

    attempt_counts = Counter(
        attempt.task_id.job_id for host in cluster.hosts.values() for attempt in host.worker.running_attempts
    )
    assert attempt_counts == {"early.0": 2, "late.0": 2}


def test_partitions_are_rebalanced_to_workers_that_register_during_map_phase():
    cluster = Scenario(worker_count=1)
    job = cluster.submit_job(map_count=12, reducer_count=3)
    cluster.wait_for_event("task.succeeded", task="map")

    cluster.add_host()
    cluster.add_host()

    cluster.wait_for_event("task.succeeded", 6, task="map")
    assert [worker.assigned_partition_count for worker in cluster.master.registry.workers.values()] == [1, 1, 1]
    cluster.wait_for_job(job)
