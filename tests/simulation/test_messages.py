"""Dropped, duplicate and stale messages."""

import msgspec
import pytest

from simulator.network import MASTER
from tests.support.scenario import Scenario, has_body_type
from zmr.model.ids import AttemptId
from zmr.model.tasks import AttemptResult, AttemptStatus, MapResult
from zmr.protocol import worker_messages as messages

MESSAGE_TYPES = [
    messages.AssignTask,
    messages.AttemptFinished,
    messages.ReleaseAttempt,
    messages.GetJobCode,
    messages.JobCodeChunk,
    messages.OpenFetchGroup,
    messages.RegionUpdate,
    messages.FetchGroupStatus,
    messages.CloseFetchGroup,
]


@pytest.mark.parametrize("message_type", [*MESSAGE_TYPES, messages.CloseStage, messages.CloseJob])
def test_dropped_message_is_resent_without_duplicate_attempts(message_type):
    cluster = Scenario(worker_count=1)
    dropped_messages = cluster.drop_next_message(message_type)

    stage = cluster.run_job(map_count=2, reducer_count=1).steps[0]
    cluster.run_for(6)

    assert dropped_messages
    assert (stage.maps.attempts, stage.reducers.attempts) == (2, 1)
    assert not cluster.list_held_resources()


def test_duplicate_assignment_is_ignored():
    cluster = Scenario(worker_count=1)
    assignments = cluster.capture_messages(messages.AssignTask)
    cluster.submit_job(map_count=3, reducer_count=1)
    cluster.wait_for_event("task.succeeded", task="map")
    cluster.run_for(0.1)

    cluster["h0"].worker.state_machine.handle_message(assignments[1])

    assert [str(attempt.task_id) for attempt in cluster["h0"].worker.running_attempts] == ["map-0-1"]


@pytest.mark.parametrize("stale_id", [None, "master", "worker", "attempt"])
def test_result_with_stale_master_worker_or_attempt_id_is_ignored(stale_id):
    cluster = Scenario(worker_count=1)
    cluster.submit_job(map_count=1, reducer_count=1)
    cluster.wait_for_event("task.started", task="map")
    previous_worker_id = cluster["h0"].worker.state_machine.worker_id
    cluster["h0"].kill_worker()
    cluster["h0"].restart_worker()
    cluster.wait_for_event("task.started", 2, task="map")
    (worker,) = cluster.master.registry.workers.values()
    (attempt_id,) = worker.attempts

    message = messages.AttemptFinished(
        AttemptId(attempt_id.task_id, 1 if stale_id == "attempt" else 2),
        AttemptResult(AttemptStatus.SUCCEEDED, MapResult(region_sizes=b"1")),
    )
    master_id = "another" if stale_id == "master" else cluster.master.context.outbox.incarnation
    cluster.master_process.handle_event(
        messages.ToMaster(master_id, previous_worker_id if stale_id == "worker" else worker.id, message)
    )

    assert bool(cluster.list_events("task.succeeded", task="map")) == (stale_id is None)


@pytest.mark.parametrize("stale_id", ["master_id", "worker_id"])
def test_worker_ignores_message_with_stale_master_or_worker_id(stale_id):
    cluster = Scenario(worker_count=1)
    dropped_messages = cluster.drop_next_message(messages.AssignTask)
    cluster.submit_job(map_count=1, reducer_count=1)
    cluster.run_for(0.1)

    cluster["h0"].worker.state_machine.handle_message(
        msgspec.structs.replace(dropped_messages[0], **{stale_id: "another"})
    )

    assert not cluster["h0"].worker.state_machine.has_unfinished_work


def test_map_that_completes_after_its_stage_leaks_no_file():
    cluster = Scenario(worker_count=2)
    cluster["h1"].slowdown_factor = 8
    job = cluster.submit_job(map_count=2, reducer_count=1)
    cluster.wait_for_event("task.backed_up")
    cluster.network.drop_filter = lambda message: has_body_type(message, messages.ReleaseAttempt | messages.CloseJob)

    cluster.wait_for_job(job)
    assert cluster["h1"].worker.running_attempts
    cluster.run_until(lambda: not cluster["h1"].worker.running_attempts)
    cluster.network.drop_filter = lambda _: False
    cluster.run_for(6)

    assert not cluster.list_held_resources()


def test_release_is_merged_into_next_assignment():
    cluster = Scenario(worker_count=1)
    releases, assignments = (
        cluster.capture_messages(messages.ReleaseAttempt),
        cluster.capture_messages(messages.AssignTask),
    )
    cluster.submit_job(map_count=9, reducer_count=1)
    cluster.wait_for_event("task.started", 5, task="map")
    cluster.run_for(0.1)

    released_tasks = [str(message.body.released_attempt_id.task_id) for message in assignments[2:]]
    assert released_tasks == [f"map-0-{index}" for index in range(4)]
    assert not any(message.body.attempt_id.task_id.task_type == "map" for message in releases)
    assert len(cluster["h0"].worker.state_machine._attempts) == 1


def test_worker_that_receives_only_region_updates_disconnects():
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(map_count=6, reducer_count=2, backups=False)
    cluster.wait_for_event("task.started", 2, task="map")
    cluster.run_for(0.5)

    cluster.cut_links((MASTER, "h0"))

    cluster.wait_for_job(job)
    assert cluster.list_events("worker.disconnected", worker="h0", reason="the master does not answer")


def test_failed_attempt_with_task_result_does_not_complete_its_task():
    cluster = Scenario(worker_count=1)
    job = cluster.submit_job(map_count=1, reducer_count=1)
    cluster.wait_for_event("task.started", task="map")
    (worker,) = cluster.master.registry.workers.values()
    (attempt_id,) = worker.attempts
    message = messages.AttemptFinished(attempt_id, AttemptResult(AttemptStatus.RAISED, MapResult(region_sizes=b"123")))

    master_id = cluster.master.context.outbox.incarnation
    cluster.master_process.handle_event(messages.ToMaster(master_id, worker.id, message))

    assert cluster.wait_for_job(job).steps[0].maps.attempts == 2
