"""Computes the cache keys of stages and splits, and restores the stages that need not run.

The key of a stage covers its code and the identity of the output of each upstream stage. A stage that runs again gets
a new identity, since it may be nondeterministic, so everything downstream of it runs again too.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from zmr.cache.job_cache import CORRUPT_ENTRY, CacheHit, JobCache
from zmr.cache.snapshot import describe_structure, digest_data, list_user_objects
from zmr.commit.checkpoints import CheckpointStore, RestoredStage
from zmr.graph.operators import FileSource, Probe, Source, StageSource, TagPositions
from zmr.graph.stage import StageInput, StageSpec
from zmr.model.stages import Split, StageNode, StagePlan
from zmr.model.tasks import JobGraph, PlanResult, StageSummary
from zmr.planner import stable_splits
from zmr.planner.bulk_status import MAX_REQUESTED_URL_COUNT
from zmr.planner.input_listing import InputFile, InputListing
from zmr.planner.resume import digest_upstream_output, select_completed_stages
from zmr.planner.splits import SplitSizing, SplitSource
from zmr.report import REUSED_STAGE, Locality, Progress
from zmr.storage.base import TEMPORARY_DIRECTORY
from zmr.storage.paths import is_web_url
from zmr.storage.remote import map_in_threads

type Summaries = Mapping[int, StageSummary]


class _PlanBuilder(Protocol):
    @property
    def slot_count(self) -> int: ...

    def build_plan(self, stage_index: int, listing: InputListing, upstream: Summaries) -> StagePlan: ...


class CachePlanner:
    """Plans the use of `cache` by the job that consists of `stages`."""

    def __init__(self, cache: JobCache, checkpoints: CheckpointStore, stages: list[StageSpec]) -> None:
        self.cache, self._checkpoints, self._stages = cache, checkpoints, stages
        self._spec, snapshot = checkpoints.leases.spec, cache.snapshot
        self._object_digests = dict(zip(map(id, list_user_objects(stages)), snapshot.object_digests, strict=True))
        declared_names = sorted({(item.type.name, item.name) for item in snapshot.declared_dependencies})
        self._settings = snapshot.settings_digest, declared_names, self._spec.split_size
        self._hits: dict[int, CacheHit] = {}
        self._statuses: dict[int, str] = {}
        """By stage index, `REUSED_STAGE`, or why the stage must run."""

    def compute_stage_key(self, index: int, listing: InputListing, upstream: Summaries, slot_count: int) -> str:
        """Return the key of a stage's entry, or "" if the versions of its input files are unknown."""
        stage, spec = self._stages[index], self._spec
        code_digest, sources = self._digest_stage_code(index, slot_count)
        inputs: list[object] = []
        for source in (*sources, *map(StageSource, stage.upstream_stages)):
            if isinstance(source, FileSource):
                files = [file for file in listing.files if file.input_index == source.id]
                if not _has_versions(files):
                    return ""
                inputs.append(list(map(stable_splits.identify_file, files)))
            elif isinstance(source, StageSource):
                inputs.append(_identify_output(upstream[source.stage_index]))
        # The join strategy depends on the memory, and leaves the output of a needless stage empty.
        memory_bytes = spec.memory if stage.broadcast_plan or stage.small_left_plan else None
        return f"{code_digest}/{digest_data((code_digest, inputs, memory_bytes))}"

    def compute_splits(
        self,
        stage: StageSpec,
        stage_input: StageInput,
        sources: list[SplitSource],
        upstream: Summaries,
        sizing: SplitSizing,
    ) -> list[Split] | None:
        """Return splits with cache keys for the files of `stage_input`, or None if its map tasks cannot be cached."""
        has_positions = any(isinstance(operator, TagPositions) for operator in stage_input.operators)
        depends_on_splits = has_positions or self.cache.snapshot.is_seeded or stage.record_limit is not None
        if depends_on_splits or not _has_versions([source.file for source in sources]):
            return None
        consumer = ("sink", stage.sink) if sizing.is_map_only else ("shuffle", stage.combiner)
        code_digest, _ = self._digest_code((stage_input.source, stage_input.operators, consumer))
        # `Probe.ordered_right` has the same records, and may be the output of a stage that runs for any new left file.
        right_sources = [item.join.right for item in stage_input.operators if isinstance(item, Probe)]
        side_inputs = [
            _identify_output(upstream[item.stage_index]) for item in right_sources if isinstance(item, StageSource)
        ]
        entry_names = self.cache.list_entry_names(code_digest)

        def compute_key(files: Sequence[InputFile]) -> str:
            identities = list(map(stable_splits.identify_file, files))
            return f"{code_digest}/{digest_data((code_digest, side_inputs, identities))}"

        return stable_splits.compute_stable_splits(sources, compute_key, entry_names, sizing)

    def restore_graph(self, graph: JobGraph, listing: InputListing, slot_count: int) -> JobGraph:
        """Return `graph` with the stages that the cache supplies as complete. The job must hold its lease."""
        self._checkpoints.save_code_snapshot(self.cache.snapshot)
        self.cache.mark_in_use(self._digest_stage_code(index, slot_count)[0] for index in range(len(self._stages)))
        if graph.is_resumed:
            self._statuses = dict.fromkeys(range(len(self._stages)), "the job continues an interrupted run")
        else:
            completed_stages = self._restore_stages(graph.stages, self._find_stages(listing, slot_count))
            graph = replace(graph, completed_stages=completed_stages)
        return replace(graph, stages=self._attach_statuses(graph.stages))

    def predict_reuse(
        self, nodes: list[StageNode], builder: _PlanBuilder, listing: InputListing, first_plan: StagePlan
    ) -> PlanResult:
        """Return the result of a dry run, with what the cache would supply."""
        summaries = self._find_stages(listing, builder.slot_count)
        for index, node in enumerate(nodes):
            if index not in summaries and not node.upstream_stages:
                splits = (builder.build_plan(index, listing, {}) if index else first_plan).splits
                hits = map_in_threads(self._find_split_entry, splits)
                if hit_count := sum(isinstance(hit, CacheHit) for hit in hits):
                    self._statuses[index] += f"; {hit_count:,} of {len(splits):,} map tasks are reused"
        plan = replace(first_plan, warnings=[*first_plan.warnings, *self.cache.warnings.values()])
        return PlanResult(graph=JobGraph(self._attach_statuses(nodes)), plan=plan)

    def _attach_statuses(self, nodes: list[StageNode]) -> list[StageNode]:
        return [replace(node, cache_status=self._statuses[index]) for index, node in enumerate(nodes)]

    def _find_stages(self, listing: InputListing, slot_count: int) -> dict[int, StageSummary]:
        """Set `_statuses`, and return the summaries of the stages that have valid entries. No data file is read."""
        summaries: dict[int, StageSummary] = {}
        for index, stage in enumerate(self._stages):
            self._checkpoints.report_progress()
            if not summaries.keys() >= set(stage.upstream_stages):
                self._statuses[index] = self._describe_upstream_miss(index, summaries)
                continue
            key = self.compute_stage_key(index, listing, summaries, slot_count)
            hit = self.cache.find_entry(key) if key else "the versions of its input files are unknown"
            if isinstance(hit, CacheHit):
                self._hits[index], self._statuses[index] = hit, REUSED_STAGE
                summaries[index] = self._build_summary(index, hit, listing)
            else:
                self._statuses[index] = hit or self._describe_missing_entry(key)
        return summaries

    def _restore_stages(self, nodes: list[StageNode], summaries: dict[int, StageSummary]) -> dict[int, StageSummary]:
        """Stage the files that the job needs from the result of `_find_stages`. Return the stages that are complete."""
        checkpoints = self._checkpoints

        def restore_files(index: int) -> bool:
            target = checkpoints.get_output_checkpoints(self._stages[index].output_index or 0)
            target.store.make_staging_directory(target.get_staging_directory(index))
            restore_file = partial(self.cache.restore_file, index, self._stages[index])
            restored = map_in_threads(lambda staged: restore_file(staged, staged.file.name), summaries[index].files)
            files = [staged for staged in restored if staged]
            if len(files) < len(summaries[index].files):
                self._statuses[index] = CORRUPT_ENTRY
                return False
            summaries[index] = replace(summaries[index], files=files)
            return True

        completed = {index: summaries[index] for index in select_completed_stages(nodes, summaries, restore_files)}
        for index in summaries:
            if index in completed:
                self.cache.record_use(self._hits[index], index)
                upstream_digest = digest_upstream_output(nodes[index], completed)
                checkpoints.save_restored_stage(index, RestoredStage(completed[index], upstream_digest))
            elif self._statuses[index] == REUSED_STAGE:
                self._statuses[index] = self._describe_upstream_miss(index, completed)
        return completed

    def _find_split_entry(self, split: Split) -> CacheHit | str:
        self._checkpoints.report_progress()
        return self.cache.find_entry(split.cache_key) if split.cache_key else ""

    def _digest_code(self, structure: object) -> tuple[str, list[Source]]:
        """Return a digest of `structure`, and the sources that it reads."""
        sources: list[Source] = []
        description = describe_structure(structure, lambda value: self._object_digests[id(value)], sources)
        return digest_data((self._settings, description)), sources

    def _digest_stage_code(self, index: int, slot_count: int) -> tuple[str, list[Source]]:
        stage, spec = self._stages[index], self._spec
        output_type = stage.output_index is None, stage.output_index in spec.work_outputs
        # Each task seeds the generators from its stage and its index, so its split determines the numbers of a record.
        seed = (index, slot_count) if self.cache.snapshot.is_seeded else None
        return self._digest_code((stage, output_type, spec.reducers if stage.reducer_count is None else None, seed))

    def _build_summary(self, index: int, hit: CacheHit, listing: InputListing) -> StageSummary:
        """Until the files are restored, their tokens are like those of an intermediate that has been deleted."""
        summary, directory = hit.entry.summary, self._spec.output
        assert summary
        maps, reducers = (
            Progress(item.total, completed=item.total, reused=item.total) for _, item in summary.report.phases
        )
        return replace(
            summary,
            report=replace(summary.report, maps=maps, reducers=reducers, fetches=0, fetched_maps=0),
            files=[
                replace(staged, token=f"{directory}/{TEMPORARY_DIRECTORY}/unrestored") for staged in hit.entry.files
            ],
            locality=Locality(),
            warnings=listing.warnings if index == 0 else [],
        )

    def _describe_upstream_miss(self, index: int, summaries: Summaries) -> str:
        upstream_index = next(other for other in self._stages[index].upstream_stages if other not in summaries)
        return f"it reads stage {upstream_index}, which is not reused"

    def _describe_missing_entry(self, key: str) -> str:
        if self.cache.list_entry_names(key.partition("/")[0]):
            return "its input is new or changed"
        cause = self.cache.snapshot.opaque_cause
        detail = f" (an edit to any code or parameter may count, since {cause})" if cause else ""
        return f"the cache has no entry for its code and options{detail}"


def _identify_output(summary: StageSummary) -> object:
    """The fingerprint identifies the run. The checksums differ if a resumed run has repeated some of its tasks."""
    return summary.stage_fingerprint, [(staged.file.size, staged.file.checksum) for staged in summary.files]


def _has_versions(files: Sequence[InputFile]) -> bool:
    url_count = sum(is_web_url(file.info.path) for file in files)
    return url_count <= MAX_REQUESTED_URL_COUNT and all(file.info.version for file in files)
