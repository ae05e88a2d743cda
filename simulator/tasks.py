"""Simulated tasks. They write to an in-memory output directory, and record their inputs for the invariant checks."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from simulator.disk import Disk
from simulator.workload import Workload
from zmr.mapoutput.segments import SEGMENT_LOCATION
from zmr.model import tasks
from zmr.model.ids import TaskId, TaskType
from zmr.model.jobs import JobSpec
from zmr.model.limits import DEFAULT_MEMORY_BYTES
from zmr.model.stages import StageInfo, StageNode
from zmr.model.tasks import Assignment, AttemptResult, AttemptStatus, ReduceTaskSpec
from zmr.planner.resume import digest_upstream_output, list_obsolete_stages, select_completed_stages
from zmr.report import Counters, OutputFile, Report, SkippedRecord

OUT_OF_MEMORY_RECORD = 99
"""The index of the record that crashes each of `Workload.out_of_memory_tasks`."""

Regions = list[tasks.RegionLocation]
MapInputs = list[tuple[int, int]]
"""The index and the digest of each map output that a task read, in order."""


@dataclass
class OutputDirectory:
    """A job's output directory, which outlives masters and workers. Only the run that holds its lease may change it."""

    job_ids: list[str] = field(default_factory=list)
    """One for each submission of the job."""
    lease_holder: str = ""
    lease_run_number: int = 0
    is_resumed: bool = False
    """Whether the lease holder took the directory over from an earlier run."""
    fingerprints_with_completed_tasks: set[str] = field(default_factory=set)
    """The stages of which a master has accepted a map or a reduce, in any run."""
    plans: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The stage index and the upstream digest of each plan that was ever made, by fingerprint."""
    fingerprints: dict[int, str] = field(default_factory=dict)
    """That of the stored plan, by stage index."""
    summaries: dict[int, tasks.StageSummary] = field(default_factory=dict)
    """By stage index."""
    committed_outputs: dict[str, dict[int, list[tasks.WriteResult]]] = field(default_factory=dict)
    """By stage fingerprint and task index."""
    part_files: list[tuple[TaskId, MapInputs]] = field(default_factory=list)
    """By token: the task that wrote the file, and its inputs."""
    existing_files: dict[str, int] = field(default_factory=dict)
    """The stage index of each part file that is not deleted or lost, by token."""
    final_report: Report | None = None
    committed_skip_limit: int = 0
    """The `skip_bad_records` of the run that wrote `final_report`."""

    def has_intact_files(self, files: Iterable[tasks.StagedFile]) -> bool:
        """Return whether all `files` exist."""
        return all(staged.token in self.existing_files for staged in files)

    def get_valid_summaries(self, nodes: list[StageNode]) -> dict[int, tasks.StageSummary]:
        """Return the stored summaries that derive from the stored summaries of their upstream stages."""
        valid: dict[int, tasks.StageSummary] = {}
        for index, summary in sorted(self.summaries.items()):
            if all(other in valid for other in nodes[index].upstream_stages):
                _, upstream_digest = self.plans[summary.stage_fingerprint]
                if upstream_digest == digest_upstream_output(nodes[index], valid):
                    valid[index] = summary
        return valid

    def delete_files(self, stage_indexes: Container[int]) -> None:
        """Delete the part files of stages."""
        self.existing_files = {key: index for key, index in self.existing_files.items() if index not in stage_indexes}


class TaskRunner:
    """Executes the assignments of `workload` against `directory`."""

    def __init__(self, workload: Workload, directory: OutputDirectory) -> None:
        self._workload = workload
        self._directory = directory
        self._unique_ids = count(1000)
        self._nodes = workload.build_nodes()

    def get_duration(self, task_id: TaskId) -> float:
        """Return the seconds that a task takes on a healthy host."""
        seconds = self._workload.task_seconds
        if task_id.task_type is TaskType.MAP:
            return seconds * self._workload.stages[task_id.stage_index].size_factors.get(task_id.index, 1)
        return seconds if task_id.task_type is TaskType.REDUCE else seconds / 4

    def run_task(self, job: JobSpec, assignment: Assignment, regions: Regions, disk: Disk) -> AttemptResult:
        """Run `assignment` on the host with `disk`. A reduce task reads `regions`."""
        directory, task_spec, task_id = self._directory, assignment.task_spec, assignment.attempt_id.task_id
        if task_id.is_first_plan:
            if directory.final_report:
                return AttemptResult(AttemptStatus.SUCCEEDED, tasks.CommitResult(directory.final_report))
            is_restart = directory.lease_holder == job.id and directory.lease_run_number < job.run_number
            if is_restart or job.id not in (*directory.job_ids[:-1], directory.lease_holder):
                directory.lease_holder, directory.is_resumed = job.id, bool(directory.lease_holder)
                directory.lease_run_number = job.run_number
        is_inherited = isinstance(task_spec, tasks.CleanupTaskSpec) and directory.lease_run_number < job.run_number
        if directory.lease_holder != job.id or not (directory.lease_run_number == job.run_number or is_inherited):
            return AttemptResult(AttemptStatus.FATAL, message="another job holds the lease on the output directory")
        if directory.final_report and not isinstance(task_spec, tasks.CommitTaskSpec | tasks.CleanupTaskSpec):
            return AttemptResult(AttemptStatus.FATAL, message="the job has already committed its output")
        if failure := self._get_injected_failure(job, assignment):
            return failure
        match task_spec:
            case tasks.PlanTaskSpec():
                return AttemptResult(AttemptStatus.SUCCEEDED, self._run_plan(task_id.stage_index, task_spec))
            case tasks.CheckpointTaskSpec(summary, obsolete_stages):
                directory.summaries[task_id.stage_index] = summary
                self._delete_intermediates(obsolete_stages)
            case tasks.MapTaskSpec():
                return self._run_map(job, assignment, task_spec, disk)
            case ReduceTaskSpec():
                return self._run_reduce(assignment, task_spec, regions, disk)
            case tasks.CommitTaskSpec(completed_stages, report):
                if not directory.final_report:
                    directory.summaries = dict(enumerate(completed_stages))
                    directory.committed_skip_limit = job.skip_bad_records
                    directory.final_report = replace(report, state="done")
                return AttemptResult(AttemptStatus.SUCCEEDED, tasks.CommitResult(directory.final_report))
            case tasks.CleanupTaskSpec(keep=False) if not (directory.final_report or directory.is_resumed):
                assert not directory.fingerprints_with_completed_tasks, f"{job.id} deleted completed work"
                directory.lease_holder, directory.summaries, directory.fingerprints = "", {}, {}
                directory.committed_outputs, directory.existing_files = {}, {}
        return AttemptResult(AttemptStatus.SUCCEEDED, tasks.EmptyResult())

    def _get_injected_failure(self, job: JobSpec, assignment: Assignment) -> AttemptResult | None:
        task_id, workload = assignment.attempt_id.task_id, self._workload
        key = task_id.stage_index, task_id.task_type, task_id.index
        bad_records = list(enumerate(workload.bad_records.get(key, ())))
        if key in workload.out_of_memory_tasks and job.memory < DEFAULT_MEMORY_BYTES:
            bad_records.append((OUT_OF_MEMORY_RECORD, AttemptStatus.CRASHED))
        if workload.transient_crashes[key]:
            workload.transient_crashes[key] -= 1
            bad_records = [(next(self._unique_ids), AttemptStatus.CRASHED)]
        for index, status in bad_records:
            record = tasks.BadRecord((0, index), f"{task_id}:{index}")
            if record in assignment.records_to_skip:
                continue
            if status is AttemptStatus.RAISED or assignment.track_records:
                return AttemptResult(status, message=f"{record.location} {status}", record=record)
            return AttemptResult(status, message=f"{task_id} {status}")
        return None

    def _run_plan(self, stage_index: int, task_spec: tasks.PlanTaskSpec) -> tasks.PlanResult:
        directory, node, upstream = self._directory, self._nodes[stage_index], task_spec.upstream_summaries
        graph = None if stage_index else self._recover_graph()
        if graph and 0 in graph.completed_stages:
            return tasks.PlanResult(graph=graph)
        assert upstream.keys() == set(node.upstream_stages), f"stage {stage_index} got the summaries {list(upstream)}"
        upstream_digest = digest_upstream_output(node, upstream)
        plan = self._workload.build_plan(stage_index, upstream_digest)
        fingerprint = plan.stage.fingerprint
        is_resumed = directory.is_resumed and directory.fingerprints.get(stage_index) == fingerprint
        directory.fingerprints[stage_index], directory.plans[fingerprint] = fingerprint, (stage_index, upstream_digest)
        recovered_outputs = {
            index: [output for output in outputs if directory.has_intact_files(output.files)]
            for index, outputs in directory.committed_outputs.get(fingerprint, {}).items()
            if is_resumed
        }
        return tasks.PlanResult(graph=graph, plan=plan, is_resumed=is_resumed, recovered_outputs=recovered_outputs)

    def _recover_graph(self) -> tasks.JobGraph:
        directory, nodes = self._directory, self._nodes
        if not directory.is_resumed:
            return tasks.JobGraph(nodes)
        summaries, fingerprints = directory.get_valid_summaries(nodes), dict(directory.fingerprints)
        completed = select_completed_stages(
            nodes, summaries, lambda index: directory.has_intact_files(summaries[index].files)
        )
        self._delete_intermediates(list_obsolete_stages(nodes, completed))
        resumable = {index: fingerprint for index, fingerprint in fingerprints.items() if index not in completed}
        return tasks.JobGraph(nodes, True, completed, resumable)

    def _delete_intermediates(self, stage_indexes: list[int]) -> None:
        summaries = self._directory.summaries
        for index in stage_indexes:
            consumers = self._workload.list_consumers(index)
            assert consumers and all(other in summaries for other in consumers), f"deleted needed stage {index}"
        self._directory.delete_files(stage_indexes)

    def _run_map(self, job: JobSpec, assignment: Assignment, spec: tasks.MapTaskSpec, disk: Disk) -> AttemptResult:
        task_id, skipped = assignment.attempt_id.task_id, _list_skipped_records(assignment)
        if disk.is_full:
            return AttemptResult(AttemptStatus.ENVIRONMENT_ERROR, message="the disk is full")
        assert spec.split.ranges[0].path == f"input-{task_id.index}", f"{task_id} was assigned the wrong split"
        variant = job.memory if task_id.index in self._workload.memory_sensitive_maps else 0
        if task_id.index in self._workload.nondeterministic_maps:
            variant = next(self._unique_ids)
        digest, region_sizes = self._workload.get_map_output(task_id.stage_index, task_id.index, variant)
        counters: Counters = {"maps": 1, get_variant_counter(task_id.index): variant}
        if not spec.stage.reducer_count:
            counters["zmr.output_records"] = self._workload.stages[task_id.stage_index].get_record_count(task_id.index)
            write_result = tasks.WriteResult(digest=digest, counters=counters, skipped=skipped)
            return self._commit_part_file(task_id, spec.stage, [(task_id.index, digest)], write_result)
        result = tasks.MapResult(digest=digest, region_sizes=region_sizes, counters=counters, skipped=skipped)
        result.join_key_types = self._get_join_key_types(task_id)
        disk.write_map_output(spec.stage.fingerprint, task_id.index, result)
        return AttemptResult(AttemptStatus.SUCCEEDED, result)

    def _run_reduce(self, assignment: Assignment, spec: ReduceTaskSpec, regions: Regions, disk: Disk) -> AttemptResult:
        task_id, inputs = assignment.attempt_id.task_id, []
        for region in regions:
            for map_index, base_offset, stride in SEGMENT_LOCATION.iter_unpack(region.segment_locations):
                segment = disk.read_segment(spec.stage.fingerprint, region.path, base_offset)
                if segment is None or segment.is_corrupt:
                    status, message = AttemptStatus.INVALID_SHUFFLE_INPUT, f"the output of map {map_index} is corrupt"
                    return AttemptResult(status, message=message, corrupt_map_index=map_index)
                assert not segment.missing_bytes, f"{task_id} read an incomplete segment"
                assert segment.stride == stride, f"{task_id} read with stride {stride}, expected {segment.stride}"
                assert segment.partitions[region.entry_index] == task_id.index, f"{task_id} read another partition"
                inputs.append((segment.map_index, segment.output.digest))
        skipped = _list_skipped_records(assignment)
        result = tasks.WriteResult(digest=spec.digest, counters={"reduces": 1}, skipped=skipped)
        return self._commit_part_file(task_id, spec.stage, inputs, result)

    def _get_join_key_types(self, task_id: TaskId) -> tuple[tuple[str, str, str], ...]:
        return self._workload.stages[task_id.stage_index].join_key_types.get((task_id.task_type, task_id.index), ())

    def _commit_part_file(
        self, task_id: TaskId, stage: StageInfo, inputs: MapInputs, result: tasks.WriteResult
    ) -> AttemptResult:
        directory = self._directory
        result.files = (tasks.StagedFile(OutputFile(f"part-{task_id.index}", 0, ""), str(len(directory.part_files))),)
        result.join_key_types = self._get_join_key_types(task_id)
        directory.part_files.append((task_id, inputs))
        directory.existing_files[result.files[0].token] = task_id.stage_index
        directory.committed_outputs.setdefault(stage.fingerprint, {}).setdefault(task_id.index, []).append(result)
        return AttemptResult(AttemptStatus.SUCCEEDED, result)


def get_variant_counter(map_index: int) -> str:
    """Return the name of the counter in which a map task reports the variant of its output."""
    return f"variant of {map_index}"


def _list_skipped_records(assignment: Assignment) -> tuple[SkippedRecord, ...]:
    return tuple(SkippedRecord(record.location, "", record.cause) for record in assignment.records_to_skip)
