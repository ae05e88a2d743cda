"""Lost and corrupt map output, fetch failures, and missed region updates."""

import pytest

from simulator.clock import ENVIRONMENT
from simulator.network import PUB
from tests.support.scenario import Scenario


def delete_map_outputs(host):
    """Delete all map outputs on `host`."""
    for files in host.disk.map_outputs.values():
        files.clear()


def corrupt_map_outputs(host):
    """Corrupt all map outputs on `host`."""
    for files in host.disk.map_outputs.values():
        for file in files.values():
            file.is_corrupt = True


@pytest.mark.parametrize("inject_fault", [delete_map_outputs, corrupt_map_outputs])
def test_missing_or_corrupt_output_reruns_only_its_map_immediately(inject_fault):
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(map_count=8, reducer_count=1)
    success_event = cluster.wait_for_event("task.succeeded", task="map", worker="h1")

    inject_fault(cluster["h1"])

    assert cluster.wait_for_job(job).seconds < 10
    assert [event.fields["task"] for event in cluster.list_events("map.lost")] == [success_event.fields["task"]]


@pytest.mark.parametrize("inject_fault", [delete_map_outputs, corrupt_map_outputs])
def test_single_slot_worker_reruns_all_lost_maps_with_few_reduce_attempts(inject_fault):
    cluster = Scenario(worker_count=1)
    job = cluster.submit_job(map_count=40, reducer_count=1)
    cluster.wait_for_event("task.succeeded", 39, task="map")

    inject_fault(cluster["h0"])

    assert cluster.wait_for_job(job).steps[0].reducers.attempts <= 4


def test_corrupt_map_outputs_do_not_count_as_reduce_retries():
    cluster = Scenario(worker_count=21, max_infrastructure_retries=2)
    job = cluster.submit_job(map_count=22, reducer_count=1)
    cluster.wait_for_event("task.succeeded", 21, task="map")

    for host in cluster.hosts.values():
        corrupt_map_outputs(host)

    assert cluster.wait_for_job(job).steps[0].reducers.attempts > 10


def test_unreachable_source_is_excluded_with_single_reducer():
    cluster = Scenario(worker_count=2)
    cluster.cut_links(("h0", "h1"))

    cluster.run_job(map_count=4, reducer_count=1)

    assert len(cluster.list_events("fetch.failed")) >= 2
    assert [event.fields["worker"][:2] for event in cluster.list_events("worker.excluded")] == ["h1"]


def test_single_fetch_timeout_reruns_no_map():
    cluster = Scenario(worker_count=2)
    cluster.network.cut_links([("h0", "h1")], 14)

    cluster.run_job(map_count=2, reducer_count=1)

    assert len(cluster.list_events("fetch.failed")) == 1
    assert not cluster.list_events("map.lost")


def test_source_is_excluded_when_two_workers_report_timeouts():
    cluster = Scenario(worker_count=3)
    cluster.cut_links(("h0", "h2"), ("h1", "h2"))
    cluster.submit_job(map_count=3, reducer_count=2)

    assert cluster.wait_for_event("worker.excluded", worker="h2").time < 17


def test_reporter_is_excluded_when_fetches_from_several_sources_fail():
    cluster = Scenario(worker_count=4)
    cluster.cut_links(("h0", "h1"), ("h0", "h2"), ("h0", "h3"))

    cluster.run_job(map_count=4, reducer_count=4)

    assert [event.fields["worker"][:2] for event in cluster.list_events("worker.excluded")] == ["h0"]
    assert [cluster.list_attempt_hosts(event.fields["task"])[0] for event in cluster.list_events("map.lost")] == ["h0"]


def kill_worker_between_reduce_waves(nondeterministic_maps):
    """Run a job whose worker h1 dies after two reduce tasks have completed. Return the cluster and the report."""
    cluster = Scenario(worker_count=2)
    job = cluster.submit_job(
        map_count=2, reducer_count=6, task_seconds=20, nondeterministic_maps=frozenset(nondeterministic_maps)
    )
    cluster.wait_for_event("task.succeeded", 2, task="reduce")
    cluster["h1"].kill_worker()
    return cluster, cluster.wait_for_job(job)


def test_reduces_restart_when_rerun_map_output_differs():
    cluster, _ = kill_worker_between_reduce_waves(nondeterministic_maps=[0, 1])

    assert len(cluster.list_events("reduce.restarted")) >= 2
    assert cluster.list_events("task.killed", reason="the output of a rerun map task changed")


def test_identical_rerun_map_output_restarts_no_reduce_and_is_counted_once():
    cluster, report = kill_worker_between_reduce_waves(nondeterministic_maps=[])

    assert not cluster.list_events("reduce.restarted")
    assert (report.steps[0].maps.attempts, report.counters["maps"]) == (3, 2)


def test_fetch_group_without_pub_link_is_updated_at_heartbeats():
    cluster = Scenario(worker_count=1)
    cluster.cut_links((PUB, "h0"))

    cluster.run_job(map_count=3, reducer_count=1)


def test_delayed_region_updates_are_not_resent():
    cluster = Scenario(worker_count=1)
    send_message = cluster.network.send_message

    def delay_region_updates(link, *arguments):
        cluster.clock.call_later(7 if link[0] == PUB else 0, ENVIRONMENT, send_message, link, *arguments)

    cluster.network.send_message = delay_region_updates
    cluster.submit_job(map_count=60, reducer_count=1)
    cluster.run_for(20)
    resend_count = cluster.coverage["missed updates resent"]

    cluster.run_for(30)

    assert cluster.coverage["missed updates resent"] == resend_count


@pytest.mark.parametrize("is_fetch_blocked", [False, True])
def test_report_warns_about_worker_that_cannot_fetch(is_fetch_blocked):
    cluster = Scenario(worker_count=2)
    if is_fetch_blocked:
        cluster["h0"].worker.start_fetch = lambda group, fetch: None

    warnings = cluster.run_job(map_count=4, reducer_count=2).hints

    assert ["worker on h0" in warning for warning in warnings] == ([True] if is_fetch_blocked else [])


@pytest.mark.parametrize("is_reducer_lost", [False, True])
def test_maps_of_a_lost_worker_are_rerun_only_when_a_reducer_needs_them(is_reducer_lost):
    cluster = Scenario(worker_count=3, worker_timeout_seconds=3, heartbeat_seconds=0.5)
    job = cluster.submit_job(map_count=6, reducer_count=1, task_seconds=20, backups=False)
    reducer_host = cluster.wait_for_event("task.started", task="reduce").fields["worker"][:2]

    cluster[min(cluster.hosts.keys() - {reducer_host})].kill_worker()
    cluster.wait_for_event("worker.lost")
    cluster.run_for(2)

    assert not cluster.list_events("map.lost")
    if is_reducer_lost:
        cluster[reducer_host].kill_worker()
    cluster.wait_for_job(job)
    assert len(cluster.list_events("map.lost")) == (4 if is_reducer_lost else 0)
