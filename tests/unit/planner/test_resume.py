"""Which stages of an earlier run a resumed job reuses."""

import os

import pytest

from tests.support.commit_driver import JobDriver
from zmr.graph.job import Job
from zmr.model.stages import StageNode
from zmr.planner.resume import list_obsolete_stages, select_completed_stages

# Stage 0 has two consumers, and stages 2 and 4 write outputs.
NODES = [StageNode(upstream) for upstream in [(), (0,), (1,), (), (0, 3)]]
THREE_STAGE_JOB = Job(reducers=2).then(reducers=2).then(reducers=2)


@pytest.mark.parametrize(
    ("stored", "lost", "expected_completed", "expected_checked", "expected_obsolete"),
    [
        ([0, 1, 2, 3, 4], [0, 1, 3], [0, 1, 2, 3, 4], [2, 4], [0, 1, 3]),
        ([0, 1, 2, 3], [1], [0, 1, 2, 3], [0, 2, 3], [1]),
        ([0, 1, 2, 3], [1, 3], [0, 1, 2], [0, 2, 3], [1]),
        ([0, 1, 2, 3], [1, 2], [0, 3], [0, 1, 2, 3], []),
        ([0, 1, 2, 3], [0], [3], [0, 3], []),
    ],
)
def test_stage_with_lost_files_reruns_with_its_missing_input_and_all_its_consumers(
    stored, lost, expected_completed, expected_checked, expected_obsolete
):
    checked = []

    def has_intact_files(index):
        checked.append(index)
        return index not in lost

    completed = select_completed_stages(NODES, dict.fromkeys(stored, "summary"), has_intact_files)

    assert (sorted(completed), sorted(checked)) == (expected_completed, expected_checked)
    assert list_obsolete_stages(NODES, completed) == expected_obsolete


def test_plan_and_summary_do_not_survive_a_rerun_of_their_upstream_stage(paths):
    first_job = JobDriver(*paths, THREE_STAGE_JOB).run_stage().run_stage()
    stale_plan = first_job.plan_stage().plan
    first_job.write_part(0)
    store = first_job.checkpoints.store
    store.delete_entry(store.stat_file(first_job.completed_stages[1].files[0].token))
    first_job.close()

    second_job = JobDriver(*paths, THREE_STAGE_JOB, resume=True)
    assert second_job.plan_stage().graph.completed_stages == {}
    second_job.complete_stage()
    assert not second_job.plan_stage().is_resumed
    second_job.close()

    third_job = JobDriver(*paths, THREE_STAGE_JOB, resume=True)
    assert list(third_job.run_plan_task(0).graph.completed_stages) == [0]
    result = third_job.run_stage().plan_stage()
    assert result.plan.stage.fingerprint != stale_plan.stage.fingerprint
    assert not result.recovered_outputs
    assert third_job.checkpoints.load_plan(2) == result.plan


def test_superseded_job_deletes_no_intermediate_and_its_successor_deletes_the_obsolete_one(local_paths):
    first_job = JobDriver(*local_paths, THREE_STAGE_JOB).run_stage().run_stage()
    path = first_job.completed_stages[0].files[0].token
    first_job.leases.end_lease(first_job.leases.lease)
    second_job = JobDriver(*local_paths, THREE_STAGE_JOB, resume=True)
    second_job.plan_stage()

    first_job.plan_stage()
    assert os.path.exists(path)

    second_job.close()
    JobDriver(*local_paths, THREE_STAGE_JOB, resume=True).plan_stage()
    assert not os.path.exists(path)
