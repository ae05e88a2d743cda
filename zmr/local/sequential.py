"""The sequential run: the real master and worker state machines, with a message queue and all tasks in this process."""

import contextlib
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType

import msgspec

from zmr.code_package import extraction
from zmr.config import MasterSettings, WorkerSettings
from zmr.executor.job_loader import list_top_level_modules
from zmr.executor.lease_renewal import LeaseRenewer
from zmr.executor.task_runner import TaskRunner, apply_environment_changes
from zmr.graph.stage import StageSpec
from zmr.local.sampling import sample_in_subprocess
from zmr.managed_functions import close_runners
from zmr.master.outbox import PublishUpdate, SendMessage
from zmr.master.state_machine import Master, MasterEvent, Subscribed, Tick
from zmr.model.ids import AttemptId
from zmr.model.jobs import CodePackage, JobSpec
from zmr.model.stages import StageInfo
from zmr.model.tasks import Assignment, MapTaskSpec, RegionLocation, SampleTaskSpec
from zmr.progress import ProgressTracker
from zmr.protocol import worker_messages as messages
from zmr.protocol.client_messages import CancelJob, SubmitJob
from zmr.protocol.process_messages import ProcessSetup, RunTask
from zmr.report import Report, describe_cancellation
from zmr.task_context import enter_task_scope
from zmr.worker.fetch_scheduler import FetchPolicy
from zmr.worker.scratch import ScratchDirectory, remove_path
from zmr.worker.state_machine import WorkerStateMachine

# A breakpoint may suspend a task for days, and the first failure should end the job.
_MASTER_SETTINGS = MasterSettings(worker_timeout_seconds=1000 * 86400, resume_wait_seconds=0, max_task_failures=1)
_WORKER_SETTINGS = WorkerSettings(master="")
_REPORTED_STAGES_PER_ATTEMPT = 25
"""A report takes time for each stage, so one before every attempt would be quadratic in the stage count."""


@contextlib.contextmanager
def isolate_process_state(env: Mapping[str, str], package_names: Collection[str]) -> Iterator[None]:
    """Apply `env` and force `package_names` to be reimported. On exit, restore the process state that tasks change."""
    job_packages = set(package_names) - sys.stdlib_module_names

    def pop_job_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in job_packages}

    saved_modules, saved_import_settings = pop_job_modules(), (list(sys.path), sys.dont_write_bytecode)
    saved_env = {name: os.environb.get(name) for name in map(os.fsencode, env)}
    os.environ.update(env)
    time.tzset()
    sys.dont_write_bytecode = True  # Cached bytecode would hide an edit that was made within the same second.
    try:
        with contextlib.chdir(os.getcwd()), enter_task_scope():
            yield
    finally:
        pop_job_modules()
        sys.modules.update(saved_modules)
        sys.path[:], sys.dont_write_bytecode = saved_import_settings
        apply_environment_changes(saved_env)


class SequentialRunner:
    """Runs one job in this process. It is also the `WorkerIO` of its only worker."""

    def __init__(
        self,
        submission: SubmitJob,
        scratch_root: str | os.PathLike[str],
        stages: list[StageSpec] | None = None,
        *,
        sample: bool = True,
    ) -> None:
        """With `stages`, no code is loaded. Without `sample`, range partitioning puts every key in the first part."""
        self._submission, self._scratch_root, self._should_sample = submission.mark_single_host(), scratch_root, sample
        self._stages = stages
        self._master = Master("sequential", _MASTER_SETTINGS)
        registration = messages.RegisterWorker(socket.gethostname(), "", "", 1)
        fetch_policy = FetchPolicy(min_regions_to_copy=sys.maxsize)
        self._worker = WorkerStateMachine(self, registration, lambda: "sequential", fetch_policy)
        self._events: deque[MasterEvent] = deque()
        self._pending_attempts: dict[AttemptId, RunTask] = {}
        self.task_runner: TaskRunner | None = None

    def run_job(
        self, on_progress: Callable[[Report], None] = lambda _: None, *, ignore_late_interrupt: bool = False
    ) -> Report:
        """Run the job to completion and return its report. `on_progress` receives reports between attempts.

        An interrupt cancels the job. It is reraised, unless the job is done and `ignore_late_interrupt` is set.
        """
        spec, settings = self._submission.spec, _WORKER_SETTINGS
        self._scratch = ScratchDirectory(self._scratch_root)
        self._scratch.remove_expired_directories(settings.map_retention_seconds, settings.map_retention_bytes)
        package_names: Collection[str] = ()
        if not self._stages:
            package_names = list_top_level_modules(msgspec.msgpack.decode(self._submission.code, type=CodePackage))
        with contextlib.closing(self._scratch), isolate_process_state(spec.env, package_names):
            self._worker.handle_connection_change(is_connected=True)
            self._events.append(self._submission)
            lease_renewer = LeaseRenewer(spec)
            try:
                return self._run_until_finished(on_progress)
            except KeyboardInterrupt as interrupt:
                self._events.append(CancelJob(spec.id))
                if (report := self._run_until_finished(on_progress)).state != "done":
                    interrupt.add_note(describe_cancellation(report))
                elif ignore_late_interrupt:
                    return report
                raise
            finally:
                lease_renewer.stop_renewal()

    def _run_until_finished(self, on_progress: Callable[[Report], None]) -> Report:
        attempts_until_report = 0
        while True:
            self._events.append(Tick())
            while self._events:
                for command in self._master.handle_event(self._events.popleft(), time.time()):
                    if isinstance(command, SendMessage | PublishUpdate):
                        self._worker.handle_message(command.message)
            job = self._master.get_job(self._submission.spec.id)
            assert job
            if job.is_finished:
                return job.get_report()
            if self._pending_attempts and self.task_runner:
                if not attempts_until_report:
                    on_progress(report := job.get_report())
                    attempts_until_report = 1 + len(report.steps) // _REPORTED_STAGES_PER_ATTEMPT
                attempts_until_report -= 1
                attempt_id, request = next(iter(self._pending_attempts.items()))
                if self._should_sample and isinstance(request.assignment.task_spec, SampleTaskSpec):
                    sample_in_subprocess(self._setup, request)
                result = self.task_runner.run_attempt(request)
                del self._pending_attempts[attempt_id]
                self._worker.handle_attempt_result(attempt_id, result)

    def send_to_master(self, message: messages.ToMaster) -> None:
        """Queue `message` for the master."""
        self._events.append(message)

    def open_job(self, spec: JobSpec, code: bytes) -> None:
        """Extract the job's code package, and create its task runner."""
        job_directory = self._scratch.worker_directory / "job"
        extraction.extract_package(code, job_directory)
        self._setup = ProcessSetup(spec, str(job_directory), socket.gethostname())
        self.task_runner = TaskRunner(self._setup, ProgressTracker(), self._stages, is_local=True)
        if self._stages and any((job_directory / "files").iterdir()):
            self.task_runner.enter_working_directory()

    def close_job(self, job_id: str) -> None:
        """Close the instances of the job's classes, and release the task runner's lock on the lease."""
        close_runners()
        assert self.task_runner
        self.task_runner.leases.close()

    def start_attempt(self, assignment: Assignment, regions: list[RegionLocation]) -> None:
        """Queue `assignment`. It runs once the master has no pending events."""
        spec = assignment.task_spec
        directory = self._scratch.open_stage(spec.stage.fingerprint) if isinstance(spec, MapTaskSpec) else ""
        self._pending_attempts[assignment.attempt_id] = RunTask(assignment, regions, directory)

    def kill_attempt(self, attempt_id: AttemptId) -> None:
        """Remove the attempt from the queue."""
        self._pending_attempts.pop(attempt_id, None)

    def open_fetch_group(self, fetch_group_id: int) -> None:
        """Confirm the subscription immediately."""
        self._events.append(Subscribed(fetch_group_id))

    def list_map_outputs(self, stage: StageInfo) -> None:
        """Send the master the map outputs of `stage` that an earlier run left in scratch."""
        self._scratch.open_stage(stage.fingerprint)
        response = messages.MapOutputList(stage.fingerprint, self._scratch.list_map_outputs(stage))
        self.send_to_master(messages.ToMaster(self._worker.master_id, self._worker.worker_id, response))

    def close_stage(self, stage_fingerprint: str, *, keep_map_output: bool) -> None:
        """Retain the stage's map output if `keep_map_output` is true, and delete it otherwise."""
        if keep_map_output:
            self._scratch.retain_stage(stage_fingerprint)
        else:
            self._scratch.release_stage(stage_fingerprint)
            remove_path(Path(self._scratch.get_stage_directory(stage_fingerprint)))

    def discard_retained_stages(self, is_superseded: Callable[[str], bool]) -> None:
        """Delete the map output of each stage that no worker has open and whose fingerprint matches."""
        for path in self._scratch.trash_retained_stages(is_superseded):
            remove_path(path)

    def get_map_output_path(self, stage_fingerprint: str, map_index: int, digest: int) -> str:
        """Return the path of a map task's region file."""
        return self._scratch.get_map_output_path(stage_fingerprint, map_index, digest)

    def get_fetched_data_path(self, fetch_group_id: int) -> str:
        """Return the path of a fetch group's data file."""
        return self._scratch.get_fetched_data_path(fetch_group_id)

    def start_fetch(self, fetch_group: messages.OpenFetchGroup, fetch: object) -> None:
        """Fail, since no map output is remote."""
        raise AssertionError("the only worker has every map output")

    def handle_rejection(self, reason: str) -> None:
        """Fail, since the master has no reason to reject its only worker."""
        raise AssertionError(reason)

    def log_event(self, event: object) -> None:
        """Discard `event`."""

    def handle_registration(self, response: messages.RegistrationAccepted) -> None:
        """Do nothing, since there are no heartbeats to schedule."""

    def close_fetch_group(self, fetch_group_id: int) -> None:
        """Do nothing, since there is no subscription or fetched data."""
