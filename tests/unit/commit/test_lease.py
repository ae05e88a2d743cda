"""One job at a time holds the lease on an output directory, on every store and across hosts."""

import fcntl
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import wait_until
from tests.support.commit_driver import JobDriver, read_committed_files
from tests.support.store_fixtures import write_files
from zmr.commit import lease_heartbeat
from zmr.commit.lease import LeaseManager
from zmr.errors import FatalError, UsageError
from zmr.storage import get_store

FLAGS = [{}, {"resume": True}, {"overwrite": True}]


@pytest.mark.parametrize("flags", FLAGS)
def test_second_job_is_rejected_while_first_is_alive(paths, flags, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)  # As if each host had its own locks.
    monkeypatch.setattr(lease_heartbeat, "_EXIT_TIMEOUT_SECONDS", 0)
    first_job = JobDriver(*paths).run_stage()

    with pytest.raises(UsageError, match=f"job {first_job.job_id} is writing"):
        JobDriver(*paths, **flags).plan_stage()
    first_job.commit_job()

    assert read_committed_files(paths.output_directory) == first_job.get_expected_parts(1)


def test_job_killed_on_this_host_is_resumed_without_waiting(paths, monkeypatch):
    monkeypatch.setattr(lease_heartbeat, "LEASE_TIMEOUT_SECONDS", 3600)
    JobDriver(*paths).run_stage().close()

    assert JobDriver(*paths, resume=True).plan_stage().recovered_outputs.keys() == {0}


@pytest.fixture
def switch_host(monkeypatch):
    """Return a function that moves this process to a host on which no job has a liveness marker."""
    monkeypatch.setattr(lease_heartbeat, "has_liveness_marker", lambda spec: False)
    monkeypatch.setattr(lease_heartbeat, "_LEASE_POLL_SECONDS", 0.01)

    def set_host(host_id):
        monkeypatch.setattr("socket.gethostname", lambda: host_id)

    set_host("first")
    return set_host


@pytest.mark.parametrize("second_host", ["first", "third"])
def test_lease_renewed_from_another_host_is_not_taken_over(paths, switch_host, second_host):
    first_job = JobDriver(*paths).run_stage().close()
    switch_host("second")
    leases = LeaseManager(first_job.spec)
    heartbeat = lease_heartbeat.LeaseHeartbeat(leases, leases.lease)
    leases.close()
    switch_host(second_host)

    with ThreadPoolExecutor(1) as executor:
        plan_future = executor.submit(JobDriver(*paths, resume=True).plan_stage)
        wait_until(lambda: heartbeat.renew_lease() or plan_future.done(), "the second job's plan")

    with pytest.raises(UsageError, match=f"job {first_job.job_id} is writing"):
        plan_future.result()


def test_resume_waits_for_lease_expiry_and_fences_first_job(paths, switch_host, monkeypatch):
    monkeypatch.setattr(lease_heartbeat, "LEASE_TIMEOUT_SECONDS", 0.1)
    first_job = JobDriver(*paths).run_stage()
    lease_heartbeat.LeaseHeartbeat(first_job.leases, first_job.leases.lease).renew_lease()
    switch_host("second")

    assert JobDriver(*paths, resume=True).plan_stage().recovered_outputs.keys() == {0}
    with pytest.raises(FatalError, match="taken over"):
        first_job.commit_job()


@pytest.mark.parametrize(
    "lease_files",
    [
        {"owner": {"key": "a1", "run": "cd"}, "owner-after-a1": {"key": "ab", "run": "cd"}},
        {"lease": {"format_version": 99, "lease_id": "ab", "run_id": "cd"}},
    ],
    ids=["zmr 0.1", "later version"],
)
def test_lease_of_another_format_version_is_replaced_only_by_overwrite(paths, lease_files):
    files = {name: json.dumps(fields).encode() for name, fields in lease_files.items()}
    temporary_directory = f"{paths.output_directory}/_temporary"
    get_store(temporary_directory).make_staging_directory(temporary_directory, parents=True)
    write_files(temporary_directory, files | {"ended-ab": b"", "run-cd/plan-0": b"plan"})

    with pytest.raises(UsageError, match="--overwrite"):
        JobDriver(*paths).plan_stage()
    with pytest.raises(UsageError, match="another version"):
        JobDriver(*paths, resume=True).plan_stage()
    driver = JobDriver(*paths, overwrite=True).run_job()

    assert read_committed_files(paths.output_directory) == driver.get_expected_parts(1)
