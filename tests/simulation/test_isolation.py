"""An exception in the master's handling of one job fails only that job."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import zmr
from simulator.injection import InjectedError
from tests.support.cluster import write_file
from tests.support.gated_job import GATED_JOB
from tests.support.scenario import Scenario
from zmr.master.job_run import JobRun
from zmr.master.outbox import InternalError
from zmr.master.stage_run import StageRun


@pytest.mark.parametrize(
    "method_name", ["handle_attempt_result", "advance_state", "has_work", "offer_slot", "_build_report"]
)
def test_internal_error_fails_only_the_affected_job(method_name, gated_job, monkeypatch, tmp_path):
    original_method = getattr(JobRun, method_name)
    faulty_runs = []

    def raise_in_faulty_run(job, *arguments, **keywords):
        if job.spec.output.endswith("faulty") and not faulty_runs:
            faulty_runs.append(job)
        if job in faulty_runs:
            raise ZeroDivisionError(method_name)
        return original_method(job, *arguments, **keywords)

    monkeypatch.setattr(JobRun, method_name, raise_in_faulty_run)
    options = {"input": write_file(tmp_path / "lines.txt", "a b\n"), "output": tmp_path / "faulty"}
    healthy_options = {
        "input": tmp_path / "in.txt",
        "output": gated_job.output,
        "param": {"gates": gated_job.gate_directory},
    }
    gated_job.close_gates("map7")
    with ThreadPoolExecutor(1) as executor, zmr.Cluster(slots=2) as cluster:
        healthy_job = executor.submit(cluster.run, GATED_JOB, split_size="4B", **healthy_options)
        gated_job.wait_at_gate("map7")

        with pytest.raises(zmr.JobFailed, match=f"ZeroDivisionError: {method_name}") as failure:
            cluster.run("zmr.examples.word_count", **options)

        gated_job.open_gates()
        assert healthy_job.result().counters["lines"] == 8
        assert "raise_in_faulty_run" in failure.value.report.failure.detail
        assert cluster.run("zmr.examples.word_count", resume=True, **options).state == "done"


def test_aborted_job_releases_slots_and_retains_map_output(monkeypatch):
    def raise_error():
        raise InjectedError(faulty.spec.id, "handle_tick")

    cluster = Scenario(2)
    faulty, healthy = cluster.submit_job(8, 2, name="faulty"), cluster.submit_job(8, 2, name="healthy")
    cluster.wait_for_event("task.succeeded", 3, job="faulty", task="map")
    monkeypatch.setattr(cluster.master.jobs[faulty.spec.id].stage_runs[0], "handle_tick", raise_error)

    completed_count = cluster.wait_for_job(faulty, "failed").steps[0].maps.completed

    cluster.wait_for_job(healthy)
    cluster.run_for(10)
    workers = cluster.master.registry.workers.values()
    assert [(worker.busy_slots, worker.assigned_partition_count) for worker in workers] == [([0, 0], 0)] * 2
    assert not cluster.list_held_resources()
    faulty.submit_job()
    assert cluster.wait_for_job(faulty).steps[0].maps.reused >= completed_count >= 3


def test_simulator_propagates_exception_that_it_did_not_inject(monkeypatch):
    monkeypatch.setattr(StageRun, "handle_tick", lambda _: 1 / 0)
    cluster = Scenario(1)

    with pytest.raises(ZeroDivisionError):
        cluster.run_job(2, 1)


def test_recovery_from_internal_error_calls_no_method_of_another_faulty_job(monkeypatch):
    def raise_error(_):
        raise InjectedError(second_job.spec.id, "get_fetch_groups")

    cluster = Scenario(2)
    first_job, second_job = cluster.submit_job(8, 2, name="first"), cluster.submit_job(8, 2, name="second")
    cluster.wait_for_event("task.succeeded", 2, job="second", task="map")
    monkeypatch.setattr(
        cluster.master.jobs[second_job.spec.id].stage_runs[0].placement, "get_fetch_groups", raise_error
    )

    cluster.master.handle_event(InternalError(first_job.spec.id, ZeroDivisionError()), cluster.clock.now)

    assert "ZeroDivisionError" in cluster.wait_for_job(first_job, "failed").failure.message
    assert "get_fetch_groups" in cluster.wait_for_job(second_job, "failed").failure.message
