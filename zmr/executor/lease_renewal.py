"""Renews jobs' leases on their output directories, in a worker's lease holder process or in a sequential run."""

import threading
import time
from contextlib import closing, suppress

from zmr.commit.lease import LeaseManager
from zmr.commit.lease_heartbeat import LeaseHeartbeat
from zmr.errors import ZmrError
from zmr.executor.task_runner import apply_environment_changes
from zmr.model.jobs import JobSpec
from zmr.model.tasks import AttemptResult, AttemptStatus
from zmr.protocol.liveness import LEASE_RENEWAL_SECONDS
from zmr.protocol.process_messages import StartLeaseRenewal, StopLeaseRenewal

_STOP_TIMEOUT_SECONDS = 2.0


class LeaseRenewer:
    """Renews each of one job's leases in a separate thread, so that an unresponsive store delays no other lease."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._stop_event = threading.Event()
        self._threads = [
            threading.Thread(target=self._renew_until_stopped, args=(output_index,), name="zmr-lease", daemon=True)
            for output_index in range(len(spec.outputs))
        ]
        for thread in self._threads:
            thread.start()

    def stop_renewal(self) -> None:
        """Stop renewing, and give the renewals in progress time to finish."""
        self._stop_event.set()
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def _renew_until_stopped(self, output_index: int) -> None:
        heartbeat = None
        while not self._stop_event.wait(LEASE_RENEWAL_SECONDS):
            # The job may not hold the lease yet. Its tasks report any error that persists.
            with suppress(ZmrError, OSError):
                if not heartbeat:
                    with closing(LeaseManager(self._spec, output_index)) as leases:
                        heartbeat = LeaseHeartbeat(leases, leases.lease)
                heartbeat.renew_lease()


class LeaseRenewerRegistry:
    """The leases that a lease holder process renews, by job id. It runs no user code, which could hold the GIL."""

    def __init__(self) -> None:
        self._renewers: dict[str, LeaseRenewer] = {}

    def handle_request(self, request: StartLeaseRenewal | StopLeaseRenewal) -> AttemptResult:
        """Start or stop renewing one lease."""
        if isinstance(request, StartLeaseRenewal):
            if request.spec.id not in self._renewers:
                if request.spec.has_remote_output:  # If there are any changes, this process serves only that job.
                    apply_environment_changes(request.spec.env_changes)
                self._renewers[request.spec.id] = LeaseRenewer(request.spec)
        elif renewer := self._renewers.pop(request.job_id, None):
            renewer.stop_renewal()
        return AttemptResult(AttemptStatus.SUCCEEDED)
