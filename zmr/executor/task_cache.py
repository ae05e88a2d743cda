"""The part of each task that uses the cache. Only a job with a cache directory imports this module."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, cast

from isal.isal_zlib import crc32

from zmr.cache.directory import COPY_BYTES
from zmr.cache.job_cache import CacheHit, JobCache
from zmr.cache.load_effects import record_calls
from zmr.cache.snapshot import LoadedJob, capture_snapshot
from zmr.cache.value_digests import UserCode
from zmr.commit.checkpoints import CheckpointStore, format_part_stem
from zmr.errors import UsageError
from zmr.executor import map_task
from zmr.executor.attempt_context import AttemptContext
from zmr.executor.operator_chain import OperatorChain
from zmr.fingerprint.recorder import DependencyRecorder
from zmr.graph.stage import StageSpec
from zmr.mapoutput import region_file
from zmr.model.ids import TaskId
from zmr.model.jobs import CodePackage
from zmr.model.stages import Split
from zmr.model.tasks import CommitTaskSpec, MapResult, MapTaskSpec, StagedFile, TaskMetrics, WriteResult
from zmr.planner.cache_planner import CachePlanner
from zmr.report import OutputFile
from zmr.shuffle import block_codec
from zmr.shuffle.pair_batch import PairBatch
from zmr.storage.job_output import format_checksum

_PART_STEM = re.compile(r"(?<![^/])part-\d+(?=[^/]*$)")


class TaskCache(JobCache):
    """The cache, as the tasks of one process use it."""

    def __init__(
        self, checkpoints: CheckpointStore, recorder: DependencyRecorder, code: CodePackage, job_directory: str
    ) -> None:
        super().__init__(checkpoints, recorder)
        self._code, self._user_code = code, UserCode(job_directory, {code.module.partition(".")[0]})
        self._called_functions: set[tuple[str, str]] = set()

    @contextmanager
    def observe_loading(self) -> Iterator[None]:
        """Wrap the loading of the job."""
        with record_calls(self._called_functions):
            yield
        self.recorder.observe_definitions(self._user_code.has_module)

    def create_planner(self, stages: list[StageSpec], stage_index: int, random_states: list[object]) -> CachePlanner:
        """Return the planner for this process. The job's first plan task takes the snapshot of the code."""
        if stage_index == 0:
            if self.recorder.digester.is_output_path(self._spec.cache_directory):
                raise UsageError(f"--cache-directory {self._spec.cache_directory} must be outside the output directory")
            job = LoadedJob(self._spec, self._code, stages, self._user_code, self._called_functions, random_states)
            self.snapshot = capture_snapshot(job, self.recorder)
        return CachePlanner(self, self._checkpoints, stages)

    def store_remaining_stages(self, task_spec: CommitTaskSpec) -> None:
        """Store the stages that had no checkpoint task, and add the warnings of all tasks to the report."""
        checkpoints = self._checkpoints
        if checkpoints.leases.find_committed_report():
            return
        with suppress(FileNotFoundError):  # Another attempt of the commit has deleted the checkpoints.
            for index, summary in enumerate(task_spec.completed_stages):
                if checkpoints.find_summary(index) is None:
                    self.store_stage(index, summary)
            self.save_warnings()
            task_spec.report.hints += checkpoints.load_cache_warnings()

    def map_to_regions(
        self, stage_index: int, context: AttemptContext, split: Split, path: str, bounds: bytes | None
    ) -> MapResult:
        """As `map_task.map_to_regions`. The cache has the combined pairs before partitioning, since R may change."""
        chain = OperatorChain(context, split.first_record_index)
        with tempfile.TemporaryFile(dir=context.scratch_directory) as temporary_file:
            pair_file, hit = cast(BinaryIO, temporary_file), self.find_entry(split.cache_key)
            with chain.scratch.track_disk_errors():
                is_restored = isinstance(hit, CacheHit) and self.copy_data(hit.entry.files[0], pair_file)
            if isinstance(hit, CacheHit) and is_restored:
                assert hit.entry.metrics
                context.restore_task_metrics(hit.entry.metrics)
                self.record_use(hit, stage_index)
            else:
                pair_file.seek(0)
                pair_file.truncate()
                # Partitioning waits until the end, so that the stored counters include none of a partition function.
                for batch in map_task.iter_combined_batches(context, chain, split):
                    with chain.scratch.track_disk_errors():
                        pair_file.writelines(
                            region_file.frame_blocks(list(block_codec.encode_blocks(batch.columns)), [0])
                        )
                        pair_file.flush()
                    del batch
                if not (metrics := context.attach_task_metrics(TaskMetrics())).skipped:
                    self.store_task(split.cache_key, stage_index, metrics, [self._upload_pairs(context, pair_file)])
            return map_task.write_regions(context, chain, split, _read_pairs(context, pair_file), path, bounds)

    def restore_part(self, task_id: TaskId, context: AttemptContext, spec: MapTaskSpec) -> WriteResult | None:
        """Stage the cached output of a task of a map-only stage. Return None unless it is valid."""
        if not isinstance(hit := self.find_entry(spec.split.cache_key), CacheHit):
            return None
        stage_index, stem, files = task_id.stage_index, format_part_stem(task_id.index, spec.stage), []
        for staged in hit.entry.files:
            name = _PART_STEM.sub(stem, staged.file.name, 1)
            if not (restored := self.restore_file(stage_index, context.stage, staged, name)):
                return None
            files.append(restored)
        assert hit.entry.metrics
        context.restore_task_metrics(hit.entry.metrics)
        self.record_use(hit, stage_index)
        return context.attach_task_metrics(WriteResult(files=tuple(files)))

    def _upload_pairs(self, context: AttemptContext, pair_file: BinaryIO) -> StagedFile:
        upload, checksum = self.start_copy(), 0
        context.progress.progress_callback, previous_callback = (
            lambda: upload.sent_bytes,
            context.progress.progress_callback,
        )
        pair_file.seek(0)
        while data := pair_file.read(COPY_BYTES):
            upload.write(data)
            checksum = crc32(data, checksum)
            context.progress.report_progress()
        cache_path = upload.finish_copy()
        context.progress.progress_callback = previous_callback
        return StagedFile(OutputFile("pairs", pair_file.tell(), format_checksum(checksum)), "", cache_path=cache_path)


def _read_pairs(context: AttemptContext, pair_file: BinaryIO) -> Iterator[PairBatch]:
    pair_file.flush()
    for payload in region_file.read_blocks(pair_file.fileno(), 0, pair_file.tell(), 0):
        context.progress.report_progress()
        yield PairBatch.from_columns(block_codec.decode_block(payload))
