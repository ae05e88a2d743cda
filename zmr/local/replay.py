"""Reruns one record of a failed job in this process, as a task that is restricted to that record."""

import os
import re
import socket
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from zmr.code_package import extraction
from zmr.commit.checkpoints import CheckpointStore
from zmr.commit.lease import LeaseManager, load_spec
from zmr.errors import UsageError
from zmr.executor.map_task import map_to_regions, map_to_sink
from zmr.executor.reduce_task import reduce_to_sink
from zmr.executor.task_runner import TaskRunner
from zmr.formats.base import Sink
from zmr.local.sequential import isolate_process_state
from zmr.mapoutput.region_file import pack_index, read_exactly
from zmr.mapoutput.segments import SegmentReader, pack_standalone_location
from zmr.model.stages import StagePlan
from zmr.model.tasks import RegionLocation
from zmr.progress import ProgressTracker
from zmr.protocol.process_messages import ProcessSetup
from zmr.serialization.pickles import make_serializer
from zmr.shuffle.pair_encoder import encode_pairs
from zmr.worker.scratch import ScratchDirectory


class _CallbackSink(Sink):
    """Passes each record to `callback`. With `validate_pairs`, it then applies the shuffle's checks to the record."""

    def __init__(self, callback: Callable[[Any], None], *, validate_pairs: bool = False) -> None:
        self._callback, self._validate_pairs = callback, validate_pairs

    def write_records(self, records: Iterable[Any]) -> None:
        for record in records:
            self._callback(record)
            if self._validate_pairs:
                encode_pairs(iter([record]), 1, make_serializer())

    def close(self) -> None:
        """Do nothing, since nothing is buffered."""


def replay_record(
    output: str, task: str, record: str, scratch_root: str, env_names: Collection[str], emit: Callable[[Any], None]
) -> None:
    """Rerun `record` of `task` of the job in `output`, and call `emit` with each of its outputs.

    The job's source files are used in their current state, so that a fix can be tested. A pickled function is
    unchanged. `env_names` are the environment variables that the user has set.
    """
    task_match, record_match = re.fullmatch(r"(map|reduce)-(\d+)-(\d+)", task), re.fullmatch(r"(\d+):(\d+)", record)
    if not (task_match and record_match):
        raise UsageError(f"expected a task and a record as in `map-0-3 0:41`, but got {task!r} and {record!r}")
    is_map, stage_index, task_index = task_match[1] == "map", int(task_match[2]), int(task_match[3])
    spec = load_spec(output)
    # The record may crash this process. A worker directory is then removed by the next user of the scratch root.
    with closing(ScratchDirectory(scratch_root)) as scratch, isolate_process_state({}, ()):
        with closing(LeaseManager(spec)) as leases:
            checkpoints = CheckpointStore(leases)
            plan, encoded_code = checkpoints.load_plan(stage_index), checkpoints.load_code()
        if task_index >= (plan.stage.map_count if is_map else plan.stage.reducer_count):
            raise UsageError(f"the job in {output} has no task {task}")
        _extract_code(encoded_code, scratch.worker_directory, env_names)
        setup = ProcessSetup(spec, str(scratch.worker_directory), socket.gethostname())
        runner = TaskRunner(setup, ProgressTracker(), is_local=True)
        regions = [] if is_map else _rerun_maps(runner, plan, stage_index, task_index)
        context = runner.create_context(stage_index, plan.stage, task_index)
        context.replay_record_id, context.max_skipped_records = (int(record_match[1]), int(record_match[2])), 0
        if is_map:
            split = plan.splits[task_index]
            is_per_batch = context.stage.inputs[split.input_index].reads_arrow
            validate_pairs = plan.stage.reducer_count > 0 and not is_per_batch
            map_to_sink(context, split, _CallbackSink(emit, validate_pairs=validate_pairs))
        else:
            reduce_to_sink(context, task_index, regions, _CallbackSink(emit))
        if not context.has_read_replay_record:
            raise UsageError(f"{task} of the job in {output} has no record {record}")


def _extract_code(encoded_code: bytes, directory: Path, env_names: Collection[str]) -> None:
    """Extract the code package and link each `--file`. Raise if an `--env` variable is missing from `env_names`."""
    extraction.extract_package(encoded_code, directory)
    code = extraction.load_extracted_package(directory)
    if assignments := " ".join(f"{name}=..." for name in code.env_names if name not in env_names):
        raise UsageError(f"the job ran with --env, whose values are not stored: put {assignments} before this command")
    for origin in code.file_origins:
        Path(directory, "files", os.path.basename(origin)).symlink_to(origin)


def _rerun_maps(runner: TaskRunner, plan: StagePlan, stage_index: int, partition: int) -> list[RegionLocation]:
    """Rerun every map task, since the job's map output has been deleted, and retain only the regions of `partition`."""
    regions = []
    for map_index, split in enumerate(plan.splits):
        context = runner.create_context(stage_index, plan.stage, map_index)
        map_path, segment_path = f"{context.scratch_directory}/map", f"{context.scratch_directory}/segment-{map_index}"
        map_to_regions(context, split, map_path, runner.load_bounds(context, plan.stage))
        with open(map_path, "rb") as source, open(segment_path, "wb") as target:
            lengths, [(offset, length)] = SegmentReader([partition]).read_layout(source.fileno())
            target.write(pack_index(lengths) + read_exactly(source.fileno(), offset, length))
        regions.append(RegionLocation(split.input_index, segment_path, pack_standalone_location(map_index), 0))
    return regions
