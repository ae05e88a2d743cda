"""Lease renewal and expiry: whether the job that holds the lease on an output directory is still alive.

    _temporary/run-ID/
        renewal-ID-RANDOM     replaced on each renewal of the lease with that id
        distributed-ID        its job has run tasks on a host other than the one that acquired the lease

No clocks are compared. A lease has expired when another job has seen no renewal for `LEASE_TIMEOUT_SECONDS` of its own
monotonic time. A holder that was only paused is then stopped by the fences of `zmr.commit.lease`.
"""

import time
from collections.abc import Callable

from zmr.commit.lease import Lease, LeaseStore, generate_id
from zmr.protocol.liveness import get_host_id, has_liveness_marker
from zmr.storage.base import FileInfo

LEASE_TIMEOUT_SECONDS = 30.0
_LEASE_POLL_SECONDS = 0.5
_EXIT_TIMEOUT_SECONDS = 1.0
"""How long the processes of a job that was just killed may take to exit."""
_EXIT_POLL_SECONDS = 0.05


class LeaseHeartbeat:
    """Renews `lease` for its holder, or waits for its expiry on behalf of another job."""

    def __init__(self, lease_store: LeaseStore, lease: Lease) -> None:
        self._lease_store, self._store, self._lease = lease_store, lease_store.store, lease
        self._run_directory = lease_store.get_run_directory(lease)
        self._renewal_prefix = f"{self._run_directory}/renewal-{lease.lease_id}-"
        self._known_renewals: set[str] | None = None

    def renew_lease(self) -> None:
        """Renew the lease, unless another worker has done so since the previous call."""
        renewals = self._list_paths(self._renewal_prefix)
        if self._known_renewals is None or renewals <= self._known_renewals:
            path = self._renewal_prefix + generate_id()
            self._store.create_exclusive(path, b"")
            for previous_path in renewals:
                self._store.delete_entry(FileInfo(previous_path))
            renewals = {path}
        self._known_renewals = renewals

    def wait_for_expiry(self, report_progress: Callable[[], None]) -> bool:
        """Return True once the lease has ended or expired, and False once its holder is known to be alive."""
        lease_store, lease = self._lease_store, self._lease
        if lease_store.has_ended(lease):
            return True
        if lease.host_id and lease.host_id == get_host_id():
            if not self._wait_for_local_exit():
                return False
            # A listing, because NFS may answer a lookup from its cache of missing names.
            if not self._list_paths(lease_store.get_distributed_marker_path(lease)):
                return True
        initial_renewals = self._list_paths(self._renewal_prefix)
        deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
        while True:
            is_last_poll = time.monotonic() >= deadline
            if self._list_paths(self._renewal_prefix) - initial_renewals:
                return False
            if is_last_poll or lease_store.has_ended(lease) or lease_store.find_current_lease() != lease:
                return True
            report_progress()
            time.sleep(_LEASE_POLL_SECONDS)

    def _wait_for_local_exit(self) -> bool:
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while has_liveness_marker(self._lease.spec):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_EXIT_POLL_SECONDS)
        return True

    def _list_paths(self, prefix: str) -> set[str]:
        entries = self._store.list_directory(self._run_directory)
        return {entry.path for entry in entries if entry.path.startswith(prefix)}
