"""Renews the leases of a worker's open jobs, whether or not they have a task process.

The daemon never accesses job storage, so it passes the leases to one process that all jobs share.
"""

import asyncio
import contextlib

from zmr.errors import WorkerEnvironmentError
from zmr.model.jobs import JobSpec
from zmr.protocol.process_messages import LeaseHolderSetup, StartLeaseRenewal, StopLeaseRenewal
from zmr.worker.process_handles import ForkServerSupervisor, ProcessExitedError, TaskProcess

REQUEST_TIMEOUT_SECONDS = 5.0
"""An unresponsive store delays the caller by at most this long. The request itself continues."""


class LeaseHolder:
    """The daemon's handle on the lease holder process, which exists only while it has a lease to hold."""

    def __init__(self, fork_servers: ForkServerSupervisor, directory: str) -> None:
        self._fork_servers, self._setup = fork_servers, LeaseHolderSetup(directory)
        self._process: TaskProcess | None = None
        self._job_ids: set[str] = set()
        self._lock = asyncio.Lock()
        self._requests: set[asyncio.Task[None]] = set()

    async def start_renewal(self, spec: JobSpec) -> None:
        """Renew the job's lease until `release_lease`. Another call restarts the process if it has exited."""
        self._job_ids.add(spec.id)
        await self._wait_for_request(StartLeaseRenewal(spec))

    async def stop_renewal(self, job_id: str) -> None:
        """Release the job's lease, and stop the process if that was the last one."""
        if job_id not in self._job_ids:
            return
        self._job_ids.remove(job_id)
        if self._process:  # Killing it during a renewal could leave a file in `_temporary`.
            await self._wait_for_request(StopLeaseRenewal(job_id))
        if not self._job_ids:
            for request in self._requests:
                request.cancel()
            await self._stop_process()

    async def _wait_for_request(self, request: StartLeaseRenewal | StopLeaseRenewal) -> None:
        task = asyncio.create_task(self._send_request(request))
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        await asyncio.wait([task], timeout=REQUEST_TIMEOUT_SECONDS)

    async def _send_request(self, request: StartLeaseRenewal | StopLeaseRenewal) -> None:
        async with self._lock:
            if self._process and not self._process.is_alive:
                await self._stop_process()
            # The job's next attempt gets the same error and reports it.
            with contextlib.suppress(ProcessExitedError, WorkerEnvironmentError, OSError):
                self._process = self._process or TaskProcess(self._fork_servers.get_server(), self._setup)
                await self._process.run_request(request)

    async def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            await process.stop_process()
