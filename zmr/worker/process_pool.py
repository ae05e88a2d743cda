"""Runs one job's attempts in task processes, which are reused within the job and never across jobs.

A process is reused only while the results of all its attempts count. User code may keep state in it, such as a set of
the keys that it has emitted, and state from a sample or a discarded attempt would change the results of the next.
"""

import asyncio
import copy
import re
import secrets
import time
from collections.abc import Iterable

from zmr.code_package import extraction
from zmr.errors import UsageError, WorkerEnvironmentError
from zmr.model.ids import TaskType
from zmr.model.jobs import JobSpec
from zmr.model.tasks import AttemptResult, AttemptStatus
from zmr.protocol import addresses, liveness, worker_messages
from zmr.protocol.process_messages import ProcessSetup, RunTask
from zmr.worker import scratch, task_logs, watchdog
from zmr.worker.lease_holder import LeaseHolder
from zmr.worker.process_handles import ForkServerSupervisor, ProcessExitedError, TaskProcess

_ENGINE_FILE = r".*/zmr/(executor|planner|commit|fingerprint|shuffle|formats)/[\w/]+\.py"
_ENGINE_FRAME = re.compile(rf'^  File "({_ENGINE_FILE}|<frozen runpy>)".*\n', re.MULTILINE)
"""Matches a frame of the engine in the stack trace that a crashing process prints."""


class JobProcessPool:
    """The task processes, the extracted `code` and the lease renewal of one job on one worker."""

    def __init__(
        self,
        spec: JobSpec,
        code: bytes,
        worker: worker_messages.RegisterWorker,
        shared_servers: ForkServerSupervisor,
        shared_lease_holder: LeaseHolder,
    ) -> None:
        self._spec, self._code = spec, code
        directory = self._directory = shared_servers.directory / f"job-{secrets.token_hex(4)}"
        self._setup = ProcessSetup(spec, str(directory), worker.host, addresses.get_host(worker.address), worker.rack)
        self._job_servers = ForkServerSupervisor(directory, spec.python, spec.env)
        # Libraries read environment variables at import, so a job that sets any cannot use the shared fork server.
        self._fork_servers = self._job_servers if spec.python or spec.env else shared_servers
        self._extraction: asyncio.Future[None] | None = None
        # A remote store may need the job's credentials or packages.
        self._has_job_lease_holder = bool(spec.python or spec.env or spec.env_changes) and spec.has_remote_output
        self._lease_holder = shared_lease_holder
        if self._has_job_lease_holder:
            self._lease_holder = LeaseHolder(self._fork_servers, str(directory))
        self._liveness_marker = liveness.create_liveness_marker(spec)
        self._lease_task = asyncio.create_task(self._maintain_lease())
        self._generation = 0
        self._evictions: set[asyncio.Task[None]] = set()
        self.idle_processes: list[TaskProcess] = []
        self.busy_processes: set[TaskProcess] = set()

    async def run_attempt(self, request: RunTask, task_log: task_logs.TaskLog) -> AttemptResult:
        """Run `request` in an idle or a new process, and append what it prints to `task_log`."""
        try:
            self._generation = max(self._generation, request.assignment.process_generation)
            if self._extraction is None or (self._extraction.done() and self._extraction.exception()):
                self._extraction = asyncio.get_running_loop().run_in_executor(None, self._extract_code)
            await asyncio.shield(self._extraction)
            return await self._run_in_process(self._acquire_process(), request, task_log)
        except UsageError as error:
            return AttemptResult(AttemptStatus.USAGE_ERROR, message=str(error))
        except (WorkerEnvironmentError, OSError) as error:
            return AttemptResult(AttemptStatus.ENVIRONMENT_ERROR, message=f"on {self._setup.host}, {error}")

    def evict_process(self, process: TaskProcess) -> None:
        """Remove `process` from `idle_processes`, and stop it in the background."""
        self.idle_processes.remove(process)
        eviction = asyncio.create_task(self._stop_evicted_process(process))
        self._evictions.add(eviction)
        eviction.add_done_callback(self._evictions.discard)

    async def close(self, running_attempts: list[asyncio.Task[None]]) -> None:
        """Wait for `running_attempts`, then stop all processes, release the lease and delete the job's files."""
        if running_attempts:
            await asyncio.wait(running_attempts)
        processes, self.idle_processes = self.idle_processes, []
        await asyncio.gather(*(process.retire_process() for process in processes), *self._evictions)
        self._liveness_marker.close()
        self._lease_task.cancel()
        await self._lease_holder.stop_renewal(self._spec.id)
        await self._stop_job_server()
        if self._extraction:
            await asyncio.gather(self._extraction, return_exceptions=True)
        await asyncio.to_thread(scratch.remove_path, self._directory)

    def _extract_code(self) -> None:
        scratch.remove_path(self._directory)
        extraction.extract_package(self._code, self._directory)
        self._code = b""

    def _acquire_process(self) -> TaskProcess:
        for process in self.idle_processes[::-1]:
            if process.is_alive and process.generation == self._generation:
                return self.idle_processes.pop()
            self.evict_process(process)
        process = TaskProcess(self._fork_servers.get_server(), self._setup)
        process.generation = self._generation
        return process

    async def _maintain_lease(self) -> None:
        """Sleep before the first renewal, so that a short job never starts the lease holder."""
        while not self._spec.dry_run:
            await asyncio.sleep(liveness.LEASE_RENEWAL_SECONDS)
            await self._lease_holder.start_renewal(self._spec)

    async def _stop_evicted_process(self, process: TaskProcess) -> None:
        await process.retire_process()
        if not (self.busy_processes or self.idle_processes or self._has_job_lease_holder):
            await self._stop_job_server()

    async def _stop_job_server(self) -> None:
        # Detach the server before the thread starts, so that no new attempt can use it.
        server, self._job_servers.server = self._job_servers.server, None
        if server:
            await asyncio.to_thread(server.close)

    async def _run_in_process(self, process: TaskProcess, request: RunTask, log: task_logs.TaskLog) -> AttemptResult:
        process.on_output = log.append_output
        process.progress.clear_current_record()
        try:
            result = await self._watch_process(process, request)
        except (ProcessExitedError, watchdog.TaskTimeoutError) as error:
            await process.stop_process()
            status = AttemptStatus.CRASHED if isinstance(error, ProcessExitedError) else AttemptStatus.TIMED_OUT
            cause = f"the task process {error}"
            record = process.last_record and copy.replace(process.last_record, cause=cause)
            message = f"{record.location}: {cause}" if record else cause
            detail = _ENGINE_FRAME.sub("", log.tail).replace(f"{self._directory}/modules/", "")
            return AttemptResult(status, message=message, detail=detail, record=record)
        except BaseException:
            await process.stop_process()
            raise
        is_sample = request.assignment.attempt_id.task_id.task_type is TaskType.SAMPLE
        if result.status is AttemptStatus.SUCCEEDED and not is_sample:
            process.on_output, process.idle_since = None, time.monotonic()
            self.idle_processes.append(process)
        else:
            await process.stop_process()
        return result

    async def _watch_process(self, process: TaskProcess, request: RunTask) -> AttemptResult:
        has_records = request.assignment.attempt_id.task_id.task_type in (TaskType.MAP, TaskType.REDUCE)
        attempt, timeout_seconds = process.run_request(request), self._spec.task_timeout_seconds
        self.busy_processes.add(process)
        try:
            return await watchdog.watch_attempt(attempt, process.progress, timeout_seconds, has_records=has_records)
        finally:
            self.busy_processes.remove(process)


def evict_idle_processes(
    pools: Iterable[JobProcessPool], max_idle_count: int = 0, exempt_pool: JobProcessPool | None = None
) -> bool:
    """Evict the least recently used idle processes of `pools` beyond `max_idle_count`. Return whether there were any.

    The processes of `exempt_pool` are not evicted. One of them is about to run an attempt, so it is not counted.
    """
    pool_by_process = {process: pool for pool in pools for process in pool.idle_processes}
    reserved_count = 1 if exempt_pool and exempt_pool.idle_processes else 0
    excess_count = max(0, len(pool_by_process) - reserved_count - max_idle_count)
    candidates = [process for process, pool in pool_by_process.items() if pool is not exempt_pool]
    evicted_processes = sorted(candidates, key=lambda process: process.idle_since)[:excess_count]
    for process in evicted_processes:
        pool_by_process[process].evict_process(process)
    return bool(evicted_processes)
