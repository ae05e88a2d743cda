"""Runs a job's plan, write and commit operations without a cluster, and pauses processes at chosen storage calls."""

import copy
import functools
import itertools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import msgspec

from tests.support.store_fixtures import read_files
from zmr.commit.checkpoints import CheckpointStore
from zmr.commit.committer import abort_job, commit_job
from zmr.commit.lease import LeaseManager
from zmr.errors import ZmrError
from zmr.fingerprint.recorder import DependencyRecorder
from zmr.graph.compiler import compile_job
from zmr.graph.job import Job
from zmr.model.ids import TaskId, TaskType
from zmr.model.jobs import CodePackage, Input, JobSpec
from zmr.model.stages import FileContents
from zmr.model.tasks import CleanupTaskSpec, CommitTaskSpec, PlanTaskSpec, StageSummary, WriteResult
from zmr.planner.input_listing import list_inputs
from zmr.planner.stage_planner import StagePlanner
from zmr.report import Locality, Progress, Report, StageReport
from zmr.storage import read_report
from zmr.storage.base import decode_token

paused_process_ids = set()
_job_indexes = itertools.count()
_STORAGE_EVENTS = {"os.rename", "os.link", "os.mkdir", "os.rmdir", "os.remove", "os.listdir", "http.client.send"}


class JobDriver:
    """Runs the tasks of one job in this process. Each part that it writes contains the job's id."""

    def __init__(self, input_path, output_directory, job=None, code_digest="code", **options):
        self.job_id = f"job{next(_job_indexes)}"
        options |= {"inputs": (Input(str(input_path)),), "output": str(output_directory), "code_digest": code_digest}
        self.spec = JobSpec(id=self.job_id, name="test", **options)
        self.stages = compile_job(job or Job())
        self.recorder = DependencyRecorder(self.spec, CodePackage(), os.devnull, "host", lambda: None)
        self.completed_stages = []
        self.open_stores()

    def __getstate__(self):
        return vars(self) | {"leases": None, "checkpoints": None}

    def open_stores(self):
        """Create the lease manager and the checkpoint store, as a new task process does."""
        self.leases = LeaseManager(self.spec)
        self.checkpoints = CheckpointStore(self.leases)

    def restart_job(self):
        """Return the driver of this job under the next master."""
        driver = copy.copy(self)
        driver.spec = msgspec.structs.replace(self.spec, run_number=self.spec.run_number + 1, submitted_at=time.time())
        driver.completed_stages = []
        driver.open_stores()
        return driver

    def plan_stage(self, slot_count=2):
        """Run the tasks of a linear job up to the plan of its next stage, and return the last result."""
        stage_index = len(self.completed_stages)
        if stage_index:
            self.checkpoints.save_summary(stage_index - 1, self.completed_stages[-1])
            self.checkpoints.delete_intermediates(self.stages[stage_index - 1].upstream_stages)
        result = self.run_plan_task(stage_index, slot_count)
        if (graph := getattr(result, "graph", None)) and graph.completed_stages:
            self.completed_stages = [summary for _, summary in sorted(graph.completed_stages.items())]
            if len(self.completed_stages) < len(self.stages):
                result = self.run_plan_task(len(self.completed_stages), slot_count)
        self.plan_result = result
        return result

    def run_plan_task(self, stage_index, slot_count=2):
        """Run one plan task, and return its result."""
        upstream = {index: self.completed_stages[index] for index in self.stages[stage_index].upstream_stages}
        task_spec = PlanTaskSpec(upstream, slot_count, 10**9)
        return StagePlanner(self.checkpoints, self.stages).plan_stage(stage_index, task_spec, self.recorder)

    def write_part(self, task_index, directory="", file_metadata=b""):
        """Stage one part of the planned stage in the relative `directory`, and save its commit record."""
        stage, stage_index = self.plan_result.plan.stage, len(self.completed_stages)
        task_id = TaskId(self.job_id, stage_index, TaskType.REDUCE, task_index)
        output_index = self.stages[stage_index].output_index
        part = self.checkpoints.open_part(task_id, stage, readable=False, output_index=output_index)
        part.create_file(".jsonl", directory).write(self.job_id.encode())
        file_metadata = msgspec.msgpack.encode(FileContents(1)) if output_index is None else file_metadata
        result = WriteResult(digest=task_index, files=part.finish_files(file_metadata))
        self.checkpoints.save_commit_record(task_id, stage, result)
        return result

    def complete_stage(self, directory="", skipped_records=(), files=None):
        """Complete the planned stage with `files`, or else write one part for each reducer."""
        if files is None:
            task_indexes = range(self.plan_result.plan.stage.reducer_count)
            files = [file for index in task_indexes for file in self.write_part(index, directory).files]
        stage_report = StageReport(Progress(), Progress())
        fingerprint = self.plan_result.plan.stage.fingerprint
        summary = StageSummary(stage_report, files, {}, list(skipped_records), Locality(), [], fingerprint)
        self.completed_stages.append(summary)

    def run_stage(self, **options):
        """Plan and complete the next stage."""
        self.plan_stage()
        self.complete_stage(**options)
        return self

    def commit_job(self):
        """Run the commit task, and return its report."""
        steps = [summary.report for summary in self.completed_stages]
        report = Report(id=self.job_id, name="test", state="running", output=self.spec.output, steps=steps)
        task_spec = CommitTaskSpec(self.completed_stages, report)
        return commit_job(self.checkpoints, self.stages, task_spec, self.recorder.digester).report

    def run_job(self, **options):
        """Run one stage and commit it."""
        self.run_stage(**options).commit_job()
        return self.close()

    def abort_job(self, keep_checkpoints):
        """Run the cleanup task."""
        abort_job(self.leases, CleanupTaskSpec(keep_checkpoints))
        return self.close()

    def close(self):
        """Simulate the exit of all of the job's task processes."""
        self.leases.close()
        return self

    def get_first_staged_path(self):
        """Return the local path of the first file that the first stage wrote."""
        return decode_token(self.completed_stages[0].files[0].token)[0]

    def get_expected_parts(self, part_count):
        """Return the names and contents of the job's first `part_count` parts."""
        return {f"part-{index:05}.jsonl": self.job_id.encode() for index in range(part_count)}


def read_committed_files(output_directory):
    """Return the names and contents of all files in a committed output, except `_SUCCESS`."""
    files = read_files(str(output_directory))
    assert {file.name for file in read_report(str(output_directory)).files} <= files.keys()
    del files["_SUCCESS"]
    return files


def list_input_names(root, *paths, output_directory="/nonexistent/out"):
    """Return the input files that `paths` select. All paths are relative to `root`."""
    listing = list_inputs([Input(f"{root}/{path}") for path in paths], (), [str(output_directory)])
    return [file.info.path.removeprefix(f"{root}/") for file in listing.files]


def start_paused_process(call_index, driver, operation, is_ignored=lambda event, arguments: False):
    """Run `operation(driver)` in a new process that pauses before its storage call `call_index`.

    Return the process id, or None if the operation made fewer calls and finished.
    """
    payload = cloudpickle.dumps((driver, operation, is_ignored))
    process_id = _get_fork_server().submit(_fork_and_wait, call_index, payload, dict(os.environ)).result()
    if process_id:
        paused_process_ids.add(process_id)
    return process_id


@functools.cache
def _get_fork_server():
    """Return an executor with one single-threaded process. The test process has threads, so it cannot fork safely."""
    variable = ("JE_ARROW_MALLOC_CONF", "background_thread:false")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.putenv, variable)


def _fork_and_wait(call_index, payload, environment):
    driver, operation, is_ignored = cloudpickle.loads(payload)
    if process_id := os.fork():
        _, status = os.waitpid(process_id, os.WUNTRACED)
        if status == 0:
            return None
        assert os.WIFSTOPPED(status)
        return process_id
    call_indexes = itertools.count()

    def pause_at_call(event, arguments):
        if event in _STORAGE_EVENTS and not is_ignored(event, arguments) and next(call_indexes) == call_index:
            os.kill(os.getpid(), signal.SIGSTOP)

    try:
        os.environ.clear()
        os.environ.update(environment)
        os.fsync = lambda descriptor: None  # As in the test process: only a power failure could show a difference.
        driver.open_stores()
        sys.addaudithook(pause_at_call)
        operation(driver)
        os._exit(0)
    except ZmrError, FileNotFoundError:
        os._exit(2)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _signal_and_wait(process_id, signal_number):
    os.kill(process_id, signal_number)
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


def kill_process(process_id):
    """Kill a paused process."""
    paused_process_ids.remove(process_id)
    _get_fork_server().submit(_signal_and_wait, process_id, signal.SIGKILL).result()


def resume_process(process_id):
    """Resume a paused process, and check that it succeeds or fails with an expected error."""
    exit_status = _get_fork_server().submit(_signal_and_wait, process_id, signal.SIGCONT).result()
    paused_process_ids.remove(process_id)
    assert exit_status in (0, 2)
