"""Runs assignments by task type, identically in a task process, a sequential run and a replay."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from zmr.code_package import extraction
from zmr.commit.checkpoints import CheckpointStore
from zmr.commit.committer import abort_job, commit_job
from zmr.commit.lease import LeaseManager
from zmr.errors import WorkerEnvironmentError
from zmr.executor import job_loader, map_task
from zmr.executor.attempt_context import AttemptContext
from zmr.executor.error_classification import JobLoadError, classify_error
from zmr.executor.input_verification import InputVerifier
from zmr.executor.random_streams import RandomStreams
from zmr.executor.reduce_task import reduce_to_sink
from zmr.executor.sample_task import sample_bounds
from zmr.executor.working_directory import WorkingDirectory
from zmr.fingerprint.recorder import DependencyRecorder
from zmr.formats import get_writer
from zmr.formats.base import BufferedRecordError, Sink, Writer
from zmr.formats.validated_sink import UnwritableRecordError, ValidatedSink
from zmr.graph.stage import StageSpec, resolve_stage
from zmr.mapoutput.region_file import format_map_output_name
from zmr.model import tasks
from zmr.model.stages import StageInfo, StoredFile
from zmr.planner.pipeline_file import report_output_paths, validate_job_file
from zmr.planner.stage_planner import StagePlanner
from zmr.progress import ProgressTracker
from zmr.protocol.process_messages import ProcessSetup, RunTask
from zmr.storage.retry import set_progress_callback
from zmr.task_context import current_task

if TYPE_CHECKING:
    from zmr.executor.task_cache import TaskCache


class TaskRunner:
    """Runs the tasks of one job in this process."""

    def __init__(
        self,
        setup: ProcessSetup,
        progress: ProgressTracker,
        stages: list[StageSpec] | None = None,
        *,
        is_local: bool = False,
    ) -> None:
        """Without `stages`, the job is loaded from its code package on first use.

        `is_local` means that this is the user's process. Modules are then imported from their source paths, so that a
        debugger finds them. A sample task calls no user code, and stores empty bounds if there are none yet.
        """
        self._spec, self._job_directory, self._host = setup.spec, setup.job_directory, setup.host
        self._progress, self._stages, self._is_local = progress, stages, is_local
        self._code = extraction.load_extracted_package(Path(setup.job_directory))
        self._working_directory: WorkingDirectory | None = None
        self._planner: StagePlanner | None = None
        self._bounds_cache: dict[StageInfo, bytes] = {}
        self._side_files_cache: dict[StageInfo, dict[int, list[StoredFile]]] = {}
        self._random_streams = RandomStreams()
        apply_environment_changes(self._spec.env_changes)
        report_progress = progress.report_progress
        self._recorder = DependencyRecorder(self._spec, self._code, setup.job_directory, setup.host, report_progress)
        self.leases = LeaseManager(self._spec)
        self._checkpoints = CheckpointStore(self.leases, report_progress)
        self._input_verifier = InputVerifier(report_progress, self._checkpoints.record_corrupt_input)
        self._cache: TaskCache | None = None
        if self._spec.cache_directory and not is_local:
            from zmr.executor import task_cache

            self._cache = task_cache.TaskCache(self._checkpoints, self._recorder, self._code, setup.job_directory)
        self.last_error: BaseException | None = None
        """The exception of the last attempt that failed."""

    def run_attempt(self, request: RunTask) -> tasks.AttemptResult:
        """Run one attempt. Every exception but `KeyboardInterrupt` is returned as a failed result."""
        set_progress_callback(self._progress.report_progress)
        try:
            with self._recorder.record_events():
                result = self._run_task(request)
                if self._cache and not self._spec.dry_run and not isinstance(result, tasks.CommitResult):
                    self._cache.save_warnings()
                return tasks.AttemptResult(tasks.AttemptStatus.SUCCEEDED, result)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.last_error = error
            module_directory = f"{self._job_directory}/modules"
            origins = {f"{module_directory}/{name}": path for name, path in self._code.module_origins.items()}
            return classify_error(error, self._host, origins)
        finally:
            set_progress_callback(None)
            self._progress.reset_callbacks()
            self._progress.clear_current_record()
            if self._working_directory:
                self._working_directory.warn_about_new_files()

    def create_context(self, stage_index: int, stage_info: StageInfo, task_index: int) -> AttemptContext:
        """Reset the task state that user code sees, and return the context for a new attempt."""
        stage = resolve_stage(self._load_stages(), stage_index, lambda join: join.id in stage_info.broadcast_joins)
        current_task.reset_attempt_state(self._spec.memory)
        self._progress.report_progress()
        return AttemptContext(
            stage=stage,
            reducer_count=stage_info.reducer_count,
            memory_bytes=self._spec.memory,
            scratch_directory=self._job_directory,
            task_index=task_index,
            map_count=stage_info.map_count,
            broadcast_joins=stage_info.broadcast_joins,
            load_side_files=partial(self._load_side_files, stage_index, stage_info),
            progress=self._progress,
            max_skipped_records=self._spec.skip_bad_records,
            max_skipped_files=self._spec.skip_bad_files,
        )

    def load_bounds(self, context: AttemptContext, stage_info: StageInfo) -> bytes | None:
        """Return the stage's range bounds, or None if its partitioner needs none."""
        if context.stage.should_sample(stage_info.reducer_count) and stage_info not in self._bounds_cache:
            self._bounds_cache = {stage_info: self._checkpoints.load_bounds(stage_info)}
        return self._bounds_cache.get(stage_info)

    def enter_working_directory(self) -> None:
        """Create the working directory for user code, and change into it."""
        self._working_directory = WorkingDirectory(self._job_directory)

    def _load_side_files(self, stage_index: int, stage_info: StageInfo) -> dict[int, list[StoredFile]]:
        if stage_info not in self._side_files_cache:
            self._side_files_cache = {stage_info: self._checkpoints.load_plan(stage_index).side_files}
        return self._side_files_cache[stage_info]

    def _load_stages(self) -> list[StageSpec]:
        if self._stages is None:
            roots = extraction.list_import_roots(self._code) if self._is_local else [f"{self._job_directory}/modules"]
            self.enter_working_directory()
            current_task.submitter_directory = self._spec.working_directory
            try:
                with self._cache.observe_loading() if self._cache else nullcontext():
                    self._stages = job_loader.load_stages(self._code, roots, self._spec.params)
            except (Exception, SystemExit) as error:
                raise JobLoadError(self._spec.name, sys.executable) from error
            self._recorder.add_job_packages(self._stages)
            package_names = {"__main__", "zmr_job", *job_loader.list_top_level_modules(self._code)}
            self._random_streams.find_generators(self._stages, package_names)
        return self._stages

    def _run_task(self, request: RunTask) -> tasks.TaskResult:
        task_id = request.assignment.attempt_id.task_id
        match task_spec := request.assignment.task_spec:
            case tasks.PlanTaskSpec():
                return self._run_plan_task(task_id.stage_index, task_spec)
            case tasks.SampleTaskSpec(stage_info):
                self._run_sample_task(self._start_attempt(request, stage_info), task_id.stage_index, stage_info)
            case tasks.MapTaskSpec(stage_info, split):
                context = self._start_attempt(request, stage_info)
                is_reusable = self.leases.lease.is_resumed or bool(split.cache_key)
                with self._input_verifier.verify_split(split.ranges, context, is_resumed=is_reusable):
                    if stage_info.reducer_count:
                        return self._write_map_output(context, request, task_spec)
                    return self._write_map_part(context, request, task_spec)
            case tasks.ReduceTaskSpec(stage_info, digest):
                context = self._start_attempt(request, stage_info)
                write_output = partial(reduce_to_sink, context, task_id.index, request.region_locations)
                return self._write_part(context, request, stage_info, write_output, digest)
            case tasks.CheckpointTaskSpec(summary, obsolete_stages):
                if self._cache:
                    self._cache.store_stage(task_id.stage_index, summary)
                self._checkpoints.save_summary(task_id.stage_index, summary)
                self._checkpoints.delete_intermediates(obsolete_stages)
            case tasks.CommitTaskSpec():
                if self._cache:
                    self._cache.store_remaining_stages(task_spec)
                return commit_job(self._checkpoints, self._load_stages(), task_spec, self._recorder.digester)
            case tasks.CleanupTaskSpec():
                abort_job(self.leases, task_spec)
        return tasks.EmptyResult()

    def _start_attempt(self, request: RunTask, stage_info: StageInfo) -> AttemptContext:
        """Prepare this process for a task that calls user functions, and return the attempt's context."""
        self.leases.verify_all_leases()
        assignment, task_id = request.assignment, request.assignment.attempt_id.task_id
        context = self.create_context(task_id.stage_index, stage_info, task_id.index)
        context.track_records, context.records_to_skip = assignment.track_records, assignment.records_to_skip
        self._random_streams.seed_generators(task_id)
        return context

    def _run_plan_task(self, stage_index: int, task_spec: tasks.PlanTaskSpec) -> tasks.TaskResult:
        stages = self._load_stages()
        if stage_index == 0 and (self._code.file or self._code.module):
            validate_job_file(self._spec, stages)
        if self._spec.is_pipeline_file and not self._spec.output:
            return tasks.CommitResult(report_output_paths(self._spec, stages))
        if not self._planner:
            states = self._random_streams.list_initial_states()
            cache_planner = self._cache.create_planner(stages, stage_index, states) if self._cache else None
            self._planner = StagePlanner(self._checkpoints, stages, cache_planner)
        result = self._planner.plan_stage(stage_index, task_spec, self._recorder)
        if stage_index == 0 and not self._spec.dry_run and isinstance(result, tasks.PlanResult):
            self._checkpoints.save_code(msgspec.msgpack.encode(self._code))
        return result

    def _run_sample_task(self, context: AttemptContext, stage_index: int, stage_info: StageInfo) -> None:
        if self._checkpoints.find_bounds(stage_info) is None:
            splits = [] if self._is_local else self._checkpoints.load_plan(stage_index).splits
            with self._input_verifier.verify_on_error(file_range for split in splits for file_range in split.ranges):
                bounds = sample_bounds(context, splits)
            self._save_dependencies(stage_index)
            self._checkpoints.save_bounds(stage_info, bounds)

    def _write_map_output(self, context: AttemptContext, request: RunTask, spec: tasks.MapTaskSpec) -> tasks.MapResult:
        task_id, directory = request.assignment.attempt_id.task_id, request.map_output_directory
        # The job directory is deleted with the job, so a killed attempt leaves no partial file among the map outputs.
        temporary_path = f"{self._job_directory}/map-{os.getpid()}"
        map_to_regions = map_task.map_to_regions
        if self._cache and spec.split.cache_key:
            map_to_regions = partial(self._cache.map_to_regions, task_id.stage_index)
        result = map_to_regions(context, spec.split, temporary_path, self.load_bounds(context, spec.stage))
        self._save_dependencies(task_id.stage_index)
        try:
            os.rename(temporary_path, f"{directory}/{format_map_output_name(task_id.index, result.digest)}")
        except OSError as error:
            raise WorkerEnvironmentError(f"map output cannot be stored in {directory}: {error.strerror}") from error
        return result

    def _write_map_part(self, context: AttemptContext, request: RunTask, spec: tasks.MapTaskSpec) -> tasks.WriteResult:
        task_id, key = request.assignment.attempt_id.task_id, spec.split.cache_key
        cache = self._cache if key else None
        if cache and (result := cache.restore_part(task_id, context, spec)):
            self._save_dependencies(task_id.stage_index)
            self._checkpoints.save_commit_record(task_id, spec.stage, result)
            return result
        result = self._write_part(context, request, spec.stage, partial(map_task.map_to_sink, context, spec.split))
        if cache:
            cache.store_task(key, task_id.stage_index, result, result.files)
        return result

    def _write_part(
        self,
        context: AttemptContext,
        request: RunTask,
        stage_info: StageInfo,
        write_output: Callable[[Sink], tasks.WriteResult],
        digest: int = 0,
    ) -> tasks.WriteResult:
        """Stage the part files that `write_output` produces, and save the task's commit record."""
        task_id, writer = request.assignment.attempt_id.task_id, get_writer(context.stage.sink)
        part = self._checkpoints.open_part(
            task_id, stage_info, readable=writer.may_rewrite_files, output_index=context.stage.output_index
        )
        if self._cache:
            part.start_copy = self._cache.start_copy
        try:
            sink = writer.open_sink(part)
            if context.max_skipped_records and (validate_record := writer.create_record_validator()):
                sink = ValidatedSink(sink, validate_record)
            result = write_output(sink)
            self._progress.clear_current_record()
            # Some writers and remote stores do the bulk of their work on close.
            self._progress.progress_callback = part.count_written_bytes
            sink.close()
            result.digest, result.files = digest, part.finish_files(sink.file_metadata)
            self._save_dependencies(task_id.stage_index)
            self._checkpoints.save_commit_record(task_id, stage_info, context.attach_task_metrics(result))
        except BaseException as error:
            part.abort_files()
            if isinstance(error, BufferedRecordError) and not context.max_skipped_records:
                _raise_for_unwritable_record(writer, write_output)
            raise
        return result

    def _save_dependencies(self, stage_index: int) -> None:
        """Save new dependencies. This must precede storing a result, since `--resume` may reuse any stored result."""
        self._recorder.save_new_dependencies(stage_index, self._checkpoints.save_dependencies)


def apply_environment_changes(changes: dict[bytes, bytes | None]) -> None:
    """Set each variable of `changes` in this process, or delete it if its value is None."""
    for name, value in changes.items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
    time.tzset()


def _raise_for_unwritable_record(writer: Writer, write_output: Callable[[Sink], object]) -> None:
    """Produce the output again, validating each record, which would slow down every task that succeeds."""
    if validate_record := writer.create_record_validator():
        try:
            write_output(ValidatedSink(None, validate_record))
        except Exception as error:  # Any other error is an effect of the second run.
            if isinstance(error.__cause__, UnwritableRecordError):
                raise
