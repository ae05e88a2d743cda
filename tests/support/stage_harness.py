"""Runs the tasks of one stage in this process, on records in memory."""

import copy
import dataclasses
import tempfile
from collections import Counter

import pyarrow as pa

from zmr.executor.attempt_context import AttemptContext
from zmr.executor.map_task import map_to_regions, map_to_sink
from zmr.executor.reduce_task import reduce_to_sink
from zmr.executor.sample_task import sample_bounds
from zmr.formats.base import Block, Reader, Sink
from zmr.graph.compiler import compile_job
from zmr.mapoutput.segments import pack_standalone_location
from zmr.model.stages import FileRange, Split
from zmr.model.tasks import RegionLocation, TaskMetrics
from zmr.task_context import Position, current_task


class CorruptRecord(str):
    """A record that `ListBlock` reports as undecodable."""


class ListBlock(Block):
    """A block of records in a list."""

    def __init__(self, path, first_record_index, records):
        self._path, self._first_record_index, self._records = path, first_record_index, records
        self.decode_errors = {
            index: ValueError("undecodable") for index, record in enumerate(records) if type(record) is CorruptRecord
        }

    def __len__(self):
        return len(self._records)

    def to_records(self):
        return self._records

    def to_batch(self):
        return pa.record_batch({"record": [record for record in self._records if type(record) is not CorruptRecord]})

    def get_position(self, index):
        return Position(self._path, self._first_record_index + index)

    def describe_location(self, index):
        return f"{self._path}, record {self._first_record_index + index}"


class ListReader(Reader):
    """Reads `records_by_path`. Each record occupies one byte of its file."""

    def __init__(self, records_by_path, records_per_block=100):
        self._records_by_path, self._records_per_block = records_by_path, records_per_block

    def is_splittable(self, path):
        return True

    def read_blocks(self, file_range, *, arrow=False):
        records = self._records_by_path[file_range.path]
        for start in range(file_range.start, file_range.end, self._records_per_block):
            end = min(start + self._records_per_block, file_range.end)
            yield ListBlock(file_range.path, start, records[start:end])


class ListSink(Sink):
    """Collects the written records in `records`."""

    def __init__(self):
        self.records = []

    def write_records(self, records):
        for record in records:
            self.records.append(copy.copy(record) if type(record) in (dict, list) else record)

    def write_batch(self, batch):
        self.records += batch.to_pylist()

    def close(self):
        pass


@dataclasses.dataclass
class StageOutput:
    """The part files, task results and task metrics of one stage."""

    parts: list = dataclasses.field(default_factory=list)
    map_outputs: list = dataclasses.field(default_factory=list)
    reduce_outputs: list = dataclasses.field(default_factory=list)
    counters: Counter = dataclasses.field(default_factory=Counter)
    skipped: list = dataclasses.field(default_factory=list)

    @property
    def records(self):
        """The records of all parts, in part order."""
        return [record for part in self.parts for record in part]


def run_stage(
    job,
    records,
    *,
    map_count=1,
    reducer_count=1,
    memory_bytes=512_000_000,
    make_reader=ListReader,
    make_sink=ListSink,
    before_reduce=lambda map_output_paths: None,
    **context_options,
):
    """Run `job` on `records`: a list, or for a join a dict of lists. `context_options` go to `AttemptContext`."""
    records_by_path = records if isinstance(records, dict) else {"in": records}
    (stage,) = compile_job(dataclasses.replace(job, read=make_reader(records_by_path)))
    splits = _make_splits(records_by_path, map_count)
    output = StageOutput()

    def create_context():
        current_task.reset_attempt_state(memory_bytes)
        options = {"scratch_directory": directory} | context_options
        return AttemptContext(stage=stage, reducer_count=reducer_count, memory_bytes=memory_bytes, **options)

    def run_task(function, *arguments):
        context = create_context()
        result = function(context, *arguments)
        output.counters.update(context.attach_task_metrics(TaskMetrics()).counters)
        output.skipped += context.skipped_records
        return result

    def run_writing_task(function, *arguments):
        sink = make_sink()
        result = run_task(function, *arguments, sink)
        output.parts.append(sink.records)
        return result

    with tempfile.TemporaryDirectory() as directory:
        if stage.reducer_count == 0:
            output.map_outputs = [run_writing_task(map_to_sink, split) for split in splits]
            return output
        bounds = sample_bounds(create_context(), splits) if stage.partitioner == "range" else None
        paths = [f"{directory}/{map_index}" for map_index in range(len(splits))]
        for split, path in zip(splits, paths, strict=True):
            output.map_outputs.append(run_task(map_to_regions, split, path, bounds))
        before_reduce(paths)
        for partition in range(reducer_count):
            regions = [
                RegionLocation(split.input_index, paths[map_index], pack_standalone_location(map_index), partition)
                for map_index, split in enumerate(splits)
                if output.map_outputs[map_index].region_sizes[partition]
            ]
            output.reduce_outputs.append(run_writing_task(reduce_to_sink, partition, regions))
    return output


def _make_splits(records_by_path, splits_per_input):
    splits = []
    for input_index, (path, records) in enumerate(sorted(records_by_path.items())):
        for index in range(splits_per_input):
            start, end = (len(records) * boundary // splits_per_input for boundary in (index, index + 1))
            splits.append(Split((FileRange(path, start, end, len(records)),), input_index))
    return splits
