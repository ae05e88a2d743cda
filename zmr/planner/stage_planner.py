"""The plan task of each stage. The first also lists the input, acquires the leases and returns the stage graph."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from zmr.commit.acquisition import acquire_leases
from zmr.commit.checkpoints import CheckpointStore, StoredPlan
from zmr.commit.part_files import is_part_name, list_output_stages
from zmr.commit.partition_overwrite import list_partitioned_writers
from zmr.fingerprint.job_fingerprint import compute_fingerprint, digest_value
from zmr.fingerprint.recorder import DependencyRecorder
from zmr.formats import get_writer
from zmr.graph.stage import StageSpec
from zmr.model.stages import StageNode, StagePlan
from zmr.model.tasks import CommitResult, JobGraph, PlanResult, PlanTaskSpec, StageSummary
from zmr.planner.input_listing import InputListing
from zmr.planner.path_overlap import reject_overlapping_outputs
from zmr.planner.plan_builder import PlanBuilder
from zmr.planner.resume import digest_upstream_output, list_obsolete_stages, select_completed_stages

if TYPE_CHECKING:
    from zmr.planner.cache_planner import CachePlanner

_COARSE_TIMESTAMP_NS = 2 * 10**9


class StagePlanner:
    """Runs, in one process, the plan tasks of the job that consists of `stages`."""

    def __init__(
        self, checkpoints: CheckpointStore, stages: list[StageSpec], cache_planner: CachePlanner | None = None
    ) -> None:
        self._checkpoints, self._stages, self._cache_planner = checkpoints, stages, cache_planner
        self._leases, self._spec = checkpoints.leases, checkpoints.leases.spec
        self._nodes = [StageNode(stage.upstream_stages, stage.name) for stage in stages]
        self._listing: InputListing | None = None

    def plan_stage(
        self, stage_index: int, task_spec: PlanTaskSpec, recorder: DependencyRecorder
    ) -> PlanResult | CommitResult:
        """Return the stage's plan. For stage 0, also return the graph, or only the report of a committed output."""
        limits = task_spec.slot_count, task_spec.max_region_count
        builder = PlanBuilder(self._spec, self._stages, *limits, self._checkpoints.report_progress, self._cache_planner)
        if stage_index == 0:
            return self._plan_job(builder, recorder)
        if self._listing is None:
            self._listing = self._checkpoints.load_listing(InputListing)
        build_plan = partial(builder.build_plan, stage_index, self._listing, task_spec.upstream_summaries)
        return self._find_or_save_plan(stage_index, task_spec.upstream_summaries, build_plan)

    def _plan_job(self, builder: PlanBuilder, recorder: DependencyRecorder) -> PlanResult | CommitResult:
        spec, stages, checkpoints = self._spec, self._stages, self._checkpoints
        for stage in stages:
            get_writer(stage.sink)  # An invalid writer must fail now, not after the map tasks.
        reject_overlapping_outputs(spec.outputs)
        partitioned_writers = list_partitioned_writers(spec, stages)
        # A file that was added while the master restarted must not change the job's input.
        listing = checkpoints.find_inherited_listing(InputListing) or builder.list_inputs()
        plan = builder.build_plan(0, listing, {})
        if spec.dry_run and self._cache_planner:
            return self._cache_planner.predict_reuse(self._nodes, builder, listing, plan)
        if spec.dry_run:
            return PlanResult(graph=JobGraph(self._nodes), plan=plan)

        _wait_for_next_timestamp(listing)
        if not self._cache_planner:  # Otherwise they were needed for the cache keys.
            recorder.add_declared_dependencies(stages)
        identities = [file.identity for file in listing.files]
        fingerprint = compute_fingerprint(spec, identities, recorder.digester.compute_digest)
        part_name_filters = [
            partial(is_part_name, get_writer(stages[index].sink), builder.get_max_part_count(index, listing))
            for index in list_output_stages(stages)
        ]
        if report := acquire_leases(checkpoints, fingerprint, part_name_filters, partitioned_writers):
            return CommitResult(report)
        checkpoints.save_fingerprint_key(fingerprint.key)
        recorder.save_new_dependencies(0, checkpoints.save_dependencies)
        if len(stages) > 1 or not spec.is_single_host:
            checkpoints.save_listing(listing)
        graph = self._recover_graph() if self._leases.lease.is_resumed else JobGraph(self._nodes)
        if self._cache_planner:
            graph = self._cache_planner.restore_graph(graph, listing, builder.slot_count)
        result = PlanResult() if 0 in graph.completed_stages else self._find_or_save_plan(0, {}, lambda: plan)
        result.graph = graph
        return result

    def _recover_graph(self) -> JobGraph:
        """Return the graph with the progress of earlier runs, and delete the intermediates that it does not need."""
        checkpoints, nodes = self._checkpoints, self._nodes
        if manifest := checkpoints.find_started_commit():
            return JobGraph(nodes, True, dict(enumerate(manifest.completed_stages)))
        summaries: dict[int, StageSummary] = {}
        fingerprints: dict[int, str] = {}
        for index, node in enumerate(nodes):
            checkpoints.report_progress()
            if not all(other in summaries for other in node.upstream_stages):
                continue
            if plan := self._find_valid_plan(index, summaries):
                fingerprints[index], summary = plan.stage.fingerprint, checkpoints.find_summary(index)
                if summary and summary.stage_fingerprint == plan.stage.fingerprint:
                    summaries[index] = summary
            elif (restored := checkpoints.find_restored_stage(index)) and (
                restored.upstream_digest == digest_upstream_output(node, summaries)
            ):
                summaries[index] = restored.summary

        def has_intact_files(index: int) -> bool:
            is_file_intact = partial(checkpoints.is_file_intact, output_index=self._stages[index].output_index)
            return all(checkpoints.store.map_concurrently(is_file_intact, summaries[index].files))

        completed = select_completed_stages(nodes, summaries, has_intact_files)
        checkpoints.delete_intermediates(list_obsolete_stages(nodes, completed))
        resumable = {index: fingerprint for index, fingerprint in fingerprints.items() if index not in completed}
        return JobGraph(nodes, True, completed, resumable)

    def _find_valid_plan(self, stage_index: int, summaries: dict[int, StageSummary]) -> StagePlan | None:
        """Return the stored plan of a stage, unless it reads other upstream output than that of `summaries`."""
        stored_plan = self._checkpoints.find_plan(stage_index)
        if stored_plan and stored_plan.upstream_digest == digest_upstream_output(self._nodes[stage_index], summaries):
            return stored_plan.plan
        return None

    def _find_or_save_plan(
        self, stage_index: int, upstream: dict[int, StageSummary], build_plan: Callable[[], StagePlan]
    ) -> PlanResult:
        checkpoints, stage, lease = self._checkpoints, self._stages[stage_index], self._leases.lease
        checkpoints.store.make_staging_directory(checkpoints.get_staging_directory(stage_index))
        if lease.is_resumed and (plan := self._find_valid_plan(stage_index, upstream)):
            recovered_outputs = checkpoints.recover_outputs(stage_index, plan.stage, stage.output_index)
            return PlanResult(plan=plan, is_resumed=True, recovered_outputs=recovered_outputs)
        plan, upstream_digest = build_plan(), digest_upstream_output(self._nodes[stage_index], upstream)
        if self._cache_planner:
            self._cache_planner.cache.mark_in_use(split.cache_key for split in plan.splits)
        # The prefix lets workers find the map output of earlier runs into this directory: see `DiscardSuperseded`.
        fingerprint = digest_value(self._leases.output_directory)
        fingerprint += digest_value((lease.run_id, stage_index, upstream_digest, plan))
        record_limit = None if plan.stage.reducer_count else stage.record_limit
        plan = replace(plan, stage=replace(plan.stage, fingerprint=fingerprint), record_limit=record_limit)
        return PlanResult(plan=checkpoints.save_plan(stage_index, StoredPlan(plan, upstream_digest)).plan)


def _wait_for_next_timestamp(listing: InputListing) -> None:
    """Where timestamps have a resolution of seconds, a new file can be rewritten undetected until the next one."""
    coarse_times = [file.info.change_time for file in listing.files if not file.info.change_time % 10**9]
    remaining_ns = max(coarse_times, default=0) + _COARSE_TIMESTAMP_NS - time.time_ns()
    if remaining_ns > 0:
        time.sleep(min(remaining_ns, _COARSE_TIMESTAMP_NS) / 1e9)
