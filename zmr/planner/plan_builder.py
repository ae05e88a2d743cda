"""Lists a job's input, and chooses each stage's join strategies, splits and reducer count from its real input."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from msgspec.structs import replace

from zmr.errors import FatalError, UsageError
from zmr.formats.intermediate.items import ItemReader
from zmr.formats.intermediate.sources import get_source_reader
from zmr.graph import operators
from zmr.graph.operators import FileSource, ItemSource, Join, Probe, Source, StageSource
from zmr.graph.stage import KeyOrder, StageInput, StageSpec, choose_broadcast, resolve_stage
from zmr.model.jobs import Input, JobSpec
from zmr.model.stages import Split, StageInfo, StagePlan, StoredFile
from zmr.model.tasks import StageSummary
from zmr.planner import splits
from zmr.planner.input_listing import InputFile, InputListing, list_inputs
from zmr.planner.splits import SplitSizing
from zmr.planner.stored_inputs import StoredInput, list_stage_files
from zmr.storage import get_store
from zmr.storage.base import get_parent

if TYPE_CHECKING:
    from zmr.planner.cache_planner import CachePlanner

_MAX_SMALL_TASK_COUNT = 64
"""The cost of a user's function is unknown, so even a tiny input is divided between up to this many slots."""
_ITEM_SPLITS_PER_SLOT = 4


@dataclass(frozen=True)
class PlanBuilder:
    """Plans the `stages` of the job `spec`. It writes nothing."""

    spec: JobSpec
    stages: list[StageSpec]
    slot_count: int
    max_region_count: int
    report_progress: Callable[[], None]
    cache_planner: CachePlanner | None = None

    def list_inputs(self) -> InputListing:
        """Return the files of each `FileSource` of the job, with its id as their `input_index`."""
        spec, stages = self.spec, self.stages
        unset_stages = [stage for stage in stages if stage.reducer_count is None]
        if spec.reducers == 0 and unset_stages and all(stage.needs_shuffle for stage in unset_stages):
            if origin := unset_stages[0].origin:
                raise UsageError(f"--reducers 0 allows no shuffle, but {origin} may need one")
            raise UsageError("--reducers 0 makes a job map-only, and this one has a combine, reduce, sort or partition")
        sources = {
            item.source.id: item.source
            for stage in stages
            for item in stage.inputs
            if isinstance(item.source, FileSource)
        }
        if any(not source.paths for source in sources.values()):
            readers = list(map(get_source_reader, sources.values()))
            return list_inputs(spec.inputs, stages[0].input_names, spec.outputs, self.report_progress, readers)
        listing = InputListing([], [])
        for source in sources.values():
            inputs, readers = list(map(Input, source.paths)), [get_source_reader(source)]
            files, warnings = list_inputs(inputs, (), spec.outputs, self.report_progress, readers)
            listing.files.extend(file._replace(input_index=source.id) for file in files)
            listing.warnings.extend(warnings)
        return listing

    def get_max_part_count(self, stage_index: int, listing: InputListing) -> int:
        """Return the number of parts that a stage will write, or 0 if that is not known before it is planned."""
        if self.stages[stage_index].upstream_stages:
            return 0
        return _StagePlanBuilder(self, stage_index, listing, {}).compute_reducer_count()

    def build_plan(self, stage_index: int, listing: InputListing, upstream: Mapping[int, StageSummary]) -> StagePlan:
        """Return a plan without a fingerprint, from the job's `listing` and the summaries of the `upstream` stages."""
        plan = _StagePlanBuilder(self, stage_index, listing, upstream).build_plan()
        if not self.cache_planner:
            return plan
        return replace(
            plan, cache_key=self.cache_planner.compute_stage_key(stage_index, listing, upstream, self.slot_count)
        )


class _StagePlanBuilder:
    def __init__(
        self, job: PlanBuilder, stage_index: int, listing: InputListing, upstream: Mapping[int, StageSummary]
    ) -> None:
        self._job, self._spec, self._upstream = job, job.spec, upstream
        self._warnings = listing.warnings if stage_index == 0 else []
        self._broadcast_joins: set[int] = set()
        self._declared_stage = job.stages[stage_index]
        self._stage = resolve_stage(job.stages, stage_index, self._is_broadcast)
        self._files: dict[int, list[InputFile]] = {}
        self._stored_inputs: dict[int, StoredInput] = {}
        for index, stage_input in enumerate(self._stage.inputs):
            if isinstance(source := stage_input.source, FileSource):
                self._files[index] = [
                    file._replace(input_index=index) for file in listing.files if file.input_index == source.id
                ]
            else:
                self._stored_inputs[index] = StoredInput(self._list_stored_files(source), stage_input.max_records)

    def build_plan(self) -> StagePlan:
        stage, reducer_count = self._stage, self.compute_reducer_count()
        side_sources: list[Source] = [item.source for item in stage.inputs if item.is_partitioned]
        for operator in stage.iter_operators():
            if isinstance(operator, Probe):
                side_sources.append(
                    operator.join.right if self._is_broadcast(operator.join) else operator.ordered_right
                )
        stage_sources = [source for source in side_sources if isinstance(source, StageSource)]
        map_splits, warnings = self._compute_splits(reducer_count)
        return StagePlan(
            StageInfo("", len(map_splits), reducer_count, tuple(sorted(self._broadcast_joins))),
            map_splits,
            input_names=tuple(item.name for item in stage.inputs) if len(stage.inputs) > 1 else stage.input_names,
            needs_sampling=stage.should_sample(reducer_count),
            warnings=self._warnings + warnings,
            side_files={source.stage_index: self._list_stored_files(source) for source in stage_sources},
        )

    def compute_reducer_count(self) -> int:
        stage, spec = self._stage, self._spec
        if stage.reducer_count is not None:
            return stage.reducer_count
        if spec.reducers is not None and not (spec.reducers == 0 and stage.needs_shuffle):
            return spec.reducers
        # The part files of an output must not depend on splits or slots, and neither must the order of a `Job`.
        is_output = stage.output_index is not None and stage.output_index not in spec.work_outputs
        is_visible = is_output or (stage.key_order is KeyOrder.ASCENDING and stage.partitioner != "range")
        size_bytes = sum(map(splits.estimate_decompressed_size, self._files.values()))
        for index, stored in self._stored_inputs.items():
            reader = get_source_reader(stage.inputs[index].source)
            size_bytes += stored.estimate_size(reader) if is_visible else stored.size_bytes
        reducer_count = splits.compute_default_reducer_count(size_bytes)
        if stage.key_order is KeyOrder.POSITION:  # Each split of the left side becomes one partition.
            source = self._declared_stage.inputs[0].source
            assert isinstance(source, StageSource)
            return min(max(1, self._upstream[source.stage_index].report.maps.total), splits.MAX_DEFAULT_REDUCER_COUNT)
        if not is_visible and stage.key_order is KeyOrder.HASHED and _has_unknown_cost(stage.operators):
            return max(reducer_count, min(self._job.slot_count, _MAX_SMALL_TASK_COUNT))
        return reducer_count

    def _is_broadcast(self, join: Join) -> bool:
        right = StoredInput(self._list_stored_files(join.right))
        if is_broadcast := choose_broadcast(join, right.size_bytes, right.record_count, self._spec.memory):
            self._broadcast_joins.add(join.id)
        return is_broadcast

    def _list_stored_files(self, source: Source) -> list[StoredFile]:
        if isinstance(source, StageSource):
            return list_stage_files(self._upstream[source.stage_index])
        assert not isinstance(source, FileSource)
        return [ItemReader(source).file] if isinstance(source, ItemSource) else list(source.files)

    def _compute_splits(self, reducer_count: int) -> tuple[list[Split], list[str]]:
        """Return the splits of all inputs in order, and warnings about them."""
        job, map_splits, sources = self._job, [], []
        for index, stage_input in enumerate(self._stage.inputs):
            if stage_input.is_partitioned:
                continue
            if (input_splits := self._split_by_records(index, stage_input)) is not None:
                map_splits += input_splits
                continue
            input_sources = self._list_split_sources(index, stage_input)
            if job.cache_planner and index in self._files:
                max_split_count = splits.get_max_map_count(reducer_count, job.max_region_count) // len(
                    self._stage.inputs
                )
                task_count = self._count_small_tasks(stage_input)
                sizing = SplitSizing(
                    self._spec.split_size, job.slot_count, task_count, max_split_count, not reducer_count
                )
                if keyed := job.cache_planner.compute_splits(
                    self._stage, stage_input, input_sources, self._upstream, sizing
                ):
                    map_splits += keyed
                    continue
            if split_size := self._choose_small_split_size(index, stage_input):
                map_splits += splits.compute_splits(
                    input_sources, split_size, job.slot_count, reducer_count, job.max_region_count
                )
            else:
                sources += input_sources
        max_region_count = job.max_region_count - len(map_splits) * reducer_count
        sized_splits = splits.compute_splits(
            sources, self._spec.split_size, job.slot_count, reducer_count, max_region_count
        )
        for index, group in groupby(sized_splits, lambda split: split.input_index):
            stored = self._stored_inputs.get(index)
            input_splits = list(group)
            map_splits += stored.set_first_indexes(input_splits) if stored else input_splits
        map_splits.sort(key=lambda split: split.input_index)
        return map_splits, splits.list_straggler_warnings(sources, job.slot_count)

    def _split_by_records(self, index: int, stage_input: StageInput) -> list[Split] | None:
        """Return None if the input must be split by size and locality."""
        if not (stored := self._stored_inputs.get(index)):
            return None
        if stage_input.split_count == "files":
            return stored.split_by_file(index)
        if stage_input.split_count:
            return stored.split_equally(stage_input.split_count, index)
        is_items = isinstance(stage_input.source, ItemSource)
        small_task_count = self._count_small_tasks(stage_input) * (_ITEM_SPLITS_PER_SLOT if is_items else 1)
        is_small = stored.size_bytes < splits.MIN_DEFAULT_SPLIT_BYTES * max(1, small_task_count)
        if not (is_items or is_small or stage_input.max_records is not None):
            return None
        split_size = self._spec.split_size or splits.compute_balanced_size(stored.size_bytes, self._job.slot_count)
        split_count = max(1, math.ceil(stored.size_bytes / split_size), small_task_count)
        return stored.split_equally(min(split_count, stored.record_count), index)

    def _choose_small_split_size(self, index: int, stage_input: StageInput) -> int | None:
        """Return a split size for input files that would otherwise leave slots idle, or None."""
        size_bytes = sum(file.info.size for file in self._files.get(index, ()))
        task_count = self._count_small_tasks(stage_input)
        is_small = size_bytes < splits.MIN_DEFAULT_SPLIT_BYTES * task_count
        return math.ceil(size_bytes / task_count) if is_small else None

    def _count_small_tasks(self, stage_input: StageInput) -> int:
        """Return the number of tasks for a tiny input of a dataset, or 0 if its size should decide."""
        if (
            self._spec.split_size
            or self._stage.record_limit is not None
            or not _has_unknown_cost(stage_input.operators)
        ):
            return 0
        return min(self._job.slot_count, _MAX_SMALL_TASK_COUNT)

    def _list_split_sources(self, index: int, stage_input: StageInput) -> list[splits.SplitSource]:
        reader, sources = get_source_reader(stage_input.source), []
        input_files = self._files[index] if index in self._files else _stat_files(self._stored_inputs[index], index)
        # Only a task that reads an entire file can skip all of it.
        may_split = not (self._spec.skip_bad_files and index in self._files)
        for store, group in groupby(input_files, key=lambda file: get_store(file.info.path)):
            files = list(group)
            block_lists = store.iter_block_locations([file.info for file in files])
            for file, blocks in zip(files, block_lists, strict=True):
                is_splittable = may_split and reader.is_splittable(file.info.path) and store.is_splittable(file.info)
                sources.append(splits.SplitSource(file, is_splittable, blocks))
                self._job.report_progress()
        return sources


def _has_unknown_cost(chained: tuple[operators.Operator, ...]) -> bool:
    """Return whether one of the operators `chained` runs a dataset's function or command, or starts a join."""
    return any(
        isinstance(operator, operators.Pipe | operators.TagPositions)
        or (getattr(operator, "origin", None) and getattr(operator, "function", None))
        for operator in chained
    )


def _stat_files(stored: StoredInput, input_index: int) -> list[InputFile]:
    directory = get_parent(stored.files[0].path)
    entries = {entry.path: entry for entry in get_store(directory).list_directory(directory)}
    for file in stored.files:
        if file.path not in entries or entries[file.path].size != file.size_bytes:
            raise FatalError(f"{file.path}, which an earlier step wrote, is missing or has the wrong size")
    return [InputFile(entries[file.path], input_index=input_index) for file in stored.files]
