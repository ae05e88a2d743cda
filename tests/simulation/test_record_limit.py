"""A map-only stage with a `record_limit`."""

from collections import Counter

import pytest

from simulator.workload import StageShape
from tests.support.scenario import Scenario
from zmr.model.ids import TaskType
from zmr.model.tasks import AttemptStatus

BAD_RECORD = [AttemptStatus.RAISED]


def list_batch_sizes(cluster):
    return list(Counter(event.time for event in cluster.list_events("task.started", task="map")).values())


@pytest.mark.parametrize(
    ("record_limit", "expected_batch_sizes", "expected_map_count"),
    [(0, [], 0), (1, [1], 1), (2, [1, 4], 2), (6, [1, 4, 16], 6), (1000, [1, 4, 16, 9], 30)],
)
def test_window_grows_until_a_prefix_has_enough_records(record_limit, expected_batch_sizes, expected_map_count):
    cluster = Scenario(1, slot_count=30)

    (stage,) = cluster.wait_for_job(cluster.submit_stages(StageShape(30, 0, record_limit=record_limit))).steps

    assert list_batch_sizes(cluster) == expected_batch_sizes
    assert (stage.maps.total, stage.maps.attempts, stage.output_records) == (expected_map_count,) * 3


def test_stage_waits_for_slow_task_in_prefix_and_kills_slow_task_beyond_it():
    cluster = Scenario(1, slot_count=4)
    shape = StageShape(9, 0, record_limit=2, size_factors={1: 5, 4: 100})

    report = cluster.wait_for_job(cluster.submit_stages(shape))

    assert report.counters["maps"] == 2
    assert [event.fields["task"] for event in cluster.list_events("task.killed")] == ["map-0-4"]


@pytest.mark.parametrize(("record_limit", "expected_state"), [(2, "done"), (3, "failed")])
def test_failed_task_fails_the_job_only_if_the_prefix_needs_it(record_limit, expected_state):
    cluster = Scenario(1, slot_count=4)
    shape = StageShape(9, 0, record_limit=record_limit, size_factors={1: 20})

    job = cluster.submit_stages(shape, bad_records={(0, TaskType.MAP, 2): BAD_RECORD})

    report = cluster.wait_for_job(job, expected_state)
    assert len(cluster.list_attempt_hosts("map-0-2")) == cluster.settings.max_task_failures
    assert not report.failure or report.failure.replay.endswith("map-0-2 0:0")


def test_skips_beyond_the_prefix_do_not_count():
    cluster = Scenario(1, slot_count=4)
    shape = StageShape(9, 0, record_limit=2, size_factors={1: 20})
    bad_records = {(0, TaskType.MAP, index): BAD_RECORD for index in (1, 2, 3)}

    report = cluster.wait_for_job(cluster.submit_stages(shape, bad_records=bad_records, skip_bad_records=1))

    assert [record.where for record in report.skipped] == ["map-0-1:0"]


def test_straggler_in_prefix_gets_a_backup():
    cluster = Scenario(2, slot_count=2)
    job = cluster.submit_stages(StageShape(30, 0, record_limit=5))
    cluster.wait_for_event("task.started", task="map-0-0")
    cluster.run_for(0.5)

    cluster["h1"].slowdown_factor = 100

    assert cluster.wait_for_job(job).steps[0].maps.backups == 2


def test_resume_reuses_completed_tasks():
    cluster = Scenario(1, slot_count=4)
    job = cluster.submit_stages(StageShape(9, 0, record_limit=4, size_factors={1: 20}))
    cluster.wait_for_event("task.succeeded", 4, task="map")
    job.cancel_job()
    cluster.wait_for_job(job, "cancelled")

    job.submit_job()

    maps = cluster.wait_for_job(job).steps[0].maps
    assert (maps.total, maps.reused, maps.attempts) == (4, 3, 1)
