"""A resumed run whose options differ from those of the run that completed its tasks."""

import pytest

from tests.support.scenario import Scenario
from zmr.model.ids import TaskType
from zmr.model.limits import DEFAULT_MEMORY_BYTES


@pytest.mark.parametrize("reducer_count", [0, 2])
@pytest.mark.parametrize(("skip_limit", "expected_reused_count"), [(0, 2), (1, 3)])
def test_map_is_reused_only_within_new_skip_limit(reducer_count, skip_limit, expected_reused_count):
    cluster = Scenario(1)
    out_of_memory_tasks = ((0, TaskType.MAP, 0),)
    job = cluster.submit_job(
        20, reducer_count, memory=1000, skip_bad_records=1, out_of_memory_tasks=out_of_memory_tasks
    )
    cluster.wait_for_event("task.succeeded", task="map-0-0")
    cluster.wait_for_event("task.succeeded", 3, task="map")
    job.cancel_job()
    assert cluster.wait_for_job(job, "cancelled").steps[0].maps.completed == 3

    job.draw_resume_options = lambda: {"skip_bad_records": skip_limit, "memory": DEFAULT_MEMORY_BYTES}
    job.submit_job()

    report = cluster.wait_for_job(job)
    assert (report.steps[0].maps.reused, len(report.skipped)) == (expected_reused_count, skip_limit)
