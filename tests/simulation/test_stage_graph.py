"""The order of a job's stages, the deletion of intermediates, and `--resume` across the graph."""

from collections import Counter

import pytest

from simulator.workload import StageShape
from tests.support.scenario import Scenario
from zmr.master.stage_graph import MAX_ACTIVE_STAGES
from zmr.model.ids import TaskType
from zmr.model.tasks import AttemptStatus
from zmr.protocol.worker_messages import AssignTask

DIAMOND = [(), (0,), (0,), (1, 2)]


def make_shapes(upstream_lists, map_count=2, reducer_count=1):
    return [StageShape(map_count, reducer_count, upstream_stages=upstream) for upstream in upstream_lists]


def list_started_stages(cluster, job_id="job"):
    return [event.fields["step"] for event in cluster.list_events("step.started", job=job_id)]


def list_stages_with_files(job):
    return sorted(set(job.directory.existing_files.values()))


def cancel_job(cluster, job):
    job.cancel_job()
    cluster.wait_for_job(job, "cancelled")


def test_branches_of_diamond_run_concurrently_and_join_waits_for_both():
    cluster = Scenario(4)
    job = cluster.submit_stages(*make_shapes(DIAMOND))

    cluster.wait_for_event("task.succeeded", task="map-1")
    report = cluster.master.jobs["job.0"].get_report()

    assert [stage.state for stage in report.steps] == ["done", "running", "running"]
    assert cluster.list_attempt_hosts("map-2-1")
    assert cluster.wait_for_job(job).counters["maps"] == 8
    join_start = cluster.list_events("task.started", task="plan-3")[0].time
    assert [event.time <= join_start for event in cluster.list_events("task.succeeded", task="checkpoint")] == [
        True
    ] * 3


def test_intermediate_is_deleted_when_its_last_consumer_is_complete():
    cluster = Scenario(4)
    shapes = make_shapes(DIAMOND)
    shapes[2] = StageShape(1, 1, size_factors={0: 10}, upstream_stages=(0,))
    job = cluster.submit_stages(*shapes)

    cluster.wait_for_event("task.succeeded", task="checkpoint-1")
    assert list_stages_with_files(job) == [0, 1]
    cluster.wait_for_event("task.succeeded", task="checkpoint-2")
    assert list_stages_with_files(job) == [1, 2]


def test_report_has_placeholder_for_stage_that_has_not_started():
    cluster = Scenario(2)
    cluster.submit_stages(*make_shapes([(), (0,), ()]))

    cluster.wait_for_event("step.started", 2)

    steps = cluster.master.jobs["job.0"].get_report().steps
    expected_stages = [("stage 0", "running", 2), ("stage 1", "waiting", 0), ("stage 2", "running", 2)]
    assert [(stage.name, stage.state, stage.maps.total) for stage in steps] == expected_stages


def test_active_stages_are_bounded_and_consumers_start_before_further_sources():
    source_count = 2 * MAX_ACTIVE_STAGES
    cluster = Scenario(1, slot_count=source_count)
    job = cluster.submit_stages(*make_shapes([()] * source_count + [(index,) for index in range(source_count)], 1, 0))

    cluster.wait_for_event("task.succeeded", task="map")
    assert len(list_started_stages(cluster)) == MAX_ACTIVE_STAGES

    cluster.wait_for_job(job)
    started_stages = list_started_stages(cluster)
    assert started_stages.index(source_count) < started_stages.index(MAX_ACTIVE_STAGES)


@pytest.mark.parametrize(("region_table_bytes", "expected_count"), [(5, 1), (12, 2), (18, 3)])
def test_running_stages_share_region_memory(region_table_bytes, expected_count):
    cluster = Scenario(4, region_table_bytes=region_table_bytes)
    job = cluster.submit_stages(*make_shapes([(), (), ()], 3, 2))

    cluster.wait_for_event("task.succeeded", task="map")

    assert len(list_started_stages(cluster)) == expected_count
    cluster.wait_for_job(job)


def test_stages_without_maps_complete():
    cluster = Scenario(1)
    shapes = StageShape(0, 0), StageShape(0, 3, upstream_stages=(0,)), StageShape(0, 0, upstream_stages=(1,))

    report = cluster.wait_for_job(cluster.submit_stages(*shapes))

    assert report.counters == {"reduces": 3}


def test_long_chain_waits_for_no_tick_and_sends_only_upstream_summaries():
    stage_count = 300
    cluster = Scenario(1)
    assignments = cluster.capture_messages(AssignTask)
    job = cluster.submit_stages(*make_shapes([(), *((index,) for index in range(stage_count - 1))]), task_seconds=0)

    report = cluster.wait_for_job(job)

    assert report.seconds < stage_count * cluster.master.tick_interval_seconds
    task_specs = [message.body.assignment.task_spec for message in assignments]
    assert max(len(getattr(task_spec, "upstream_summaries", ())) for task_spec in task_specs) == 1


def test_worker_loss_reruns_the_maps_of_every_running_stage():
    cluster = Scenario(2, slot_count=4)
    shapes = [StageShape(4, 2, size_factors={3: 60}) for _ in range(2)]
    job = cluster.submit_stages(*shapes, backups=False)
    cluster.wait_for_event("task.succeeded", 6, task="map")

    cluster["h0"].kill_worker()

    cluster.wait_for_job(job)
    assert {event.fields["task"].split("-")[1] for event in cluster.list_events("map.lost")} == {"0", "1"}


def test_resume_reuses_completed_stages_and_the_map_output_of_every_open_stage():
    cluster = Scenario(2, slot_count=4)
    shapes = [StageShape(2, 1), *[StageShape(3, 1, size_factors={2: 20}, upstream_stages=(0,))] * 2]
    job = cluster.submit_stages(*shapes, backups=False)
    cluster.wait_for_event("task.succeeded", 6, task="map")
    cancel_job(cluster, job)

    job.submit_job()

    assert [stage.maps.reused for stage in cluster.wait_for_job(job).steps[1:]] == [2, 2]
    assert sorted(list_started_stages(cluster, "job.1")) == [1, 2]


@pytest.mark.parametrize(
    ("lost_stage", "expected_stages"),
    [(None, [4]), (3, [3, 4]), (2, [0, 1, 2, 4])],
    ids=["nothing", "a source", "a stage whose input was deleted"],
)
def test_resume_reruns_stage_that_lost_its_files(lost_stage, expected_stages):
    cluster = Scenario(2)
    job = cluster.submit_stages(*make_shapes([(), (0,), (1,), (), (2, 3)]))
    cluster.wait_for_event("task.succeeded", task="map-4")
    cancel_job(cluster, job)
    job.directory.delete_files([lost_stage])

    job.submit_job()

    assert cluster.wait_for_job(job).steps[4].maps.reused == (0 if lost_stage else 1)
    assert sorted(list_started_stages(cluster, "job.1")) == expected_stages


def test_skip_limit_covers_concurrent_stages():
    cluster = Scenario(2)
    bad_records = {(index, TaskType.MAP, 0): [AttemptStatus.RAISED] for index in range(2)}
    job = cluster.submit_stages(*make_shapes([(), ()]), bad_records=bad_records, skip_bad_records=1)

    assert "exceeds --skip-bad-records 1" in cluster.wait_for_job(job, "failed").failure.message


def test_failed_checkpoint_task_is_retried():
    cluster = Scenario(2)
    crashes = Counter({(1, TaskType.CHECKPOINT, 0): 2})

    cluster.wait_for_job(cluster.submit_stages(*make_shapes(DIAMOND), transient_crashes=crashes))

    assert len(cluster.list_attempt_hosts("checkpoint-1-0")) == 3


@pytest.mark.parametrize(
    ("reducer_count", "task_type"), [(0, TaskType.MAP), (2, TaskType.MAP), (2, TaskType.REDUCE)], ids=str
)
@pytest.mark.parametrize(("right_type", "expected_state"), [("str", "done"), ("number", "failed")])
def test_join_fails_if_its_sides_share_no_key_type(reducer_count, task_type, right_type, expected_state):
    join_key_types = {
        (task_type, 0): (("join at a.py:7", "left", "str"), ("join at a.py:9", "left", "number")),
        (task_type, 1): (("join at a.py:7", "right", right_type),),
    }
    cluster = Scenario(1)

    report = cluster.wait_for_job(
        cluster.submit_stages(StageShape(2, reducer_count, join_key_types=join_key_types)), expected_state
    )

    if report.failure:
        assert "in join at a.py:7: left has str keys, but right has number keys" in report.failure.message
        assert bool(cluster.list_attempt_hosts("reduce-0-0")) == (task_type is TaskType.REDUCE)
