"""Invariants of the master's tables, checked after every event, and of a job's output, checked after its commit."""

from simulator.tasks import OUT_OF_MEMORY_RECORD, OutputDirectory, get_variant_counter
from simulator.workload import Workload, format_task_name
from zmr.master.job_run import JobRun
from zmr.master.limited_stage_run import LimitedStageRun
from zmr.master.stage_run import StageRun
from zmr.master.state_machine import Master
from zmr.master.task_set import TaskSet
from zmr.master.task_state import TaskStatus
from zmr.model.tasks import Assignment, CheckpointTaskSpec, CleanupTaskSpec, CommitTaskSpec, PlanTaskSpec

# Module globals, because the lookup of an enum member is slow, and the checks visit every task after every event.
_IDLE, _RUNNING, _COMPLETED = TaskStatus.IDLE, TaskStatus.RUNNING, TaskStatus.COMPLETED


def check_tables(master: Master) -> None:
    """Check that the worker table and the state of every job are consistent."""
    attempt_count = partition_count = 0
    for worker in master.registry.workers.values():
        busy_slots = [0, 0]
        for attempt in worker.attempts.values():
            busy_slots[attempt.slot_type] += 1
            assert attempt in master.jobs[attempt.task.id.job_id].attempts.running, f"the job lacks {attempt.id}"
        assert busy_slots == worker.busy_slots, f"{worker.id} has {worker.busy_slots=}, expected {busy_slots}"
        assert max(busy_slots) <= worker.registration.slot_count, f"{worker.id} is oversubscribed: {busy_slots}"
        attempt_count += len(worker.attempts)
        partition_count += worker.assigned_partition_count
    for job in master.jobs.values():
        _check_attempts(job)
        attempt_count -= len(job.attempts.running)
        for stage_run in job.stage_runs.values():
            _check_maps(stage_run)
            partition_count -= _check_reduces(stage_run)
        region_counts = [run.stage.region_count for run in job.stage_runs.values() if run.stage.region_count]
        is_within_limit = sum(region_counts) <= master.context.settings.region_table_bytes
        assert is_within_limit or len(region_counts) == 1, f"{job.spec.id} has region tables of {region_counts} bytes"
    assert attempt_count == 0, "a job has an attempt on no live worker"
    assert partition_count == 0, "assigned_partition_count does not match the fetch groups"


def _check_attempts(job: JobRun) -> None:
    assert sum(job.attempts.busy_slots) == len(job.attempts.running), f"wrong busy_slots for {job.spec.id}"
    for attempt in job.attempts.running:
        assert attempt.status is None and attempt.task.state is _RUNNING, f"{attempt.id} runs, but its task does not"
        assert job.spec.backups or not attempt.is_backup, f"{attempt.id} is a backup, but its job has backups=False"
        if len(attempt.task.attempts) > 1:
            worker_ids = [other.worker.id for other in attempt.task.running_attempts]
            assert len(set(worker_ids)) == len(worker_ids) <= 2, f"{attempt.task.id} runs on {worker_ids}"


def _check_task_set(task_set: TaskSet) -> None:
    assert task_set.idle_count == [task.state for task in task_set.tasks].count(_IDLE), "wrong idle_count"
    assert all(task.running_attempts for task in task_set.running_tasks), "a running task has no attempt"


def _check_maps(stage_run: StageRun) -> None:
    pending_flags = stage_run.locality_queue.pending_flags
    for index, task in enumerate(stage_run.maps.tasks):
        source, is_queued = stage_run.region_table.get_source_worker(index), pending_flags[index]
        if task.state is _COMPLETED:
            needs_source = stage_run.stage.reducer_count and task.id.index not in stage_run.lost_maps
            assert not needs_source or (source and source.is_alive), f"no live worker has {task.id}"
            assert not is_queued, f"{task.id} is completed, but queued"
        else:
            assert source is None, f"{task.id} is not completed, but the region table has a source for it"
            if isinstance(stage_run, LimitedStageRun) and (
                index >= stage_run.released_count or index in stage_run.deferred_errors
            ):
                assert task.state is _IDLE and not is_queued, f"{task.id} is unreleased or has failed, but is scheduled"
            else:
                assert is_queued or task.state is not _IDLE, f"{task.id} is idle, but not queued"
    _check_task_set(stage_run.maps)


def _check_reduces(stage_run: StageRun) -> int:
    """Return the total number of unfinished partitions in the fetch groups."""
    placement, digest = stage_run.placement, stage_run.region_table.digest
    assigned = [partition for group in placement.fetch_groups.values() for partition in group.unfinished_partitions]
    for index, task in enumerate(stage_run.reduces.tasks):
        is_queued = index in placement.pending_partitions
        if task.state is _COMPLETED:
            assert index not in assigned and not is_queued, f"{task.id} is completed, but assigned or queued"
            assert digest in (None, stage_run.reduces.outputs[index].digest), f"{task.id} read obsolete map outputs"
        assert is_queued or task.state is not _IDLE, f"{task.id} is idle, but not queued"
    _check_task_set(stage_run.reduces)
    return len(assigned)


def check_assignment(workload: Workload, directory: OutputDirectory, assignment: Assignment) -> None:
    """Check that the files which a task may read exist, and that their stages are durably complete."""
    task_id, task_spec = assignment.attempt_id.task_id, assignment.task_spec
    if isinstance(task_spec, CommitTaskSpec):
        _check_commit(workload, directory, task_spec)
    elif not isinstance(task_spec, CheckpointTaskSpec | CleanupTaskSpec):
        for index in workload.stages[task_id.stage_index].upstream_stages:
            summary = directory.summaries.get(index)
            assert summary and directory.has_intact_files(summary.files), f"{task_id} lacks the output of stage {index}"
            if isinstance(task_spec, PlanTaskSpec):
                assert task_spec.upstream_summaries[index] == summary, f"{task_id} got another summary of stage {index}"


def _check_commit(workload: Workload, directory: OutputDirectory, task_spec: CommitTaskSpec) -> None:
    """Check that the outputs exist, and that an intermediate remains only if a consumer has had no checkpoint."""
    for index, summary in enumerate(task_spec.completed_stages):
        consumers = workload.list_consumers(index)
        if not consumers:
            assert directory.has_intact_files(summary.files), f"the output of stage {index} is lost"
        elif all(directory.summaries.get(other) is task_spec.completed_stages[other] for other in consumers):
            is_deleted = not any(staged.token in directory.existing_files for staged in summary.files)
            assert is_deleted, f"the obsolete intermediate of stage {index} was not deleted"


def check_map_output_deletion(workload: Workload, directory: OutputDirectory, fingerprint: str) -> None:
    """Check that a stage whose map output is being deleted is complete, or has no completed task."""
    if fingerprint in directory.fingerprints_with_completed_tasks:
        stage_index, _ = directory.plans[fingerprint]
        shape, committed_outputs = workload.stages[stage_index], directory.committed_outputs.get(fingerprint, {})
        is_complete = committed_outputs.keys() >= set(range(shape.reducer_count or shape.needed_map_count))
        assert is_complete, f"the master deletes the map output of incomplete stage {stage_index} of {workload.name}"


def check_output(workload: Workload, directory: OutputDirectory) -> None:
    """Check that each part file was built from exactly the map output variants that the counters report."""
    report, summaries = directory.final_report, directory.get_valid_summaries(workload.build_nodes())
    assert report, "a job is done, but has not committed"
    assert len(summaries) == len(workload.stages), f"only the stages {list(summaries)} read the final upstream output"
    assert [step.name for step in report.steps] == [node.name for node in workload.build_nodes()]
    for stage_index, shape in enumerate(workload.stages):
        summary, map_count = summaries[stage_index], shape.needed_map_count
        task_counts = summary.counters.get("maps", 0), summary.counters.get("reduces", 0)
        assert task_counts == (map_count, shape.reducer_count), f"stage {stage_index} has {task_counts=}"
        variants = [int(summary.counters[get_variant_counter(index)]) for index in range(map_count)]
        outputs = [workload.get_map_output(stage_index, index, variant) for index, variant in enumerate(variants)]
        assert len(summary.files) == (shape.reducer_count or map_count), "wrong number of part files"
        for part_index, file in enumerate(summary.files):
            task_id, inputs = directory.part_files[int(file.token)]
            assert (task_id.stage_index, task_id.index) == (stage_index, part_index), f"{task_id} is part {part_index}"
            expected_inputs = [
                (map_index, digest)
                for map_index, (digest, region_sizes) in enumerate(outputs)
                if (region_sizes[part_index] if shape.reducer_count else map_index == part_index)
            ]
            assert inputs == expected_inputs, f"{task_id} read {inputs}, expected {expected_inputs}"
    assert report.counters.get("maps", 0) == sum(shape.needed_map_count for shape in workload.stages)
    _check_skipped_records(workload, [record.where for record in report.skipped], directory.committed_skip_limit)


def _check_skipped_records(workload: Workload, skipped: list[str], skip_limit: int) -> None:
    bad_records = [(key, records) for key, records in workload.bad_records.items() if workload.is_task_needed(key)]
    expected = [f"{format_task_name(key)}:{index}" for key, records in bad_records for index in range(len(records))]
    optional = {
        f"{format_task_name(key)}:{OUT_OF_MEMORY_RECORD}"
        for key in filter(workload.is_task_needed, workload.out_of_memory_tasks)
    }
    required = [location for location in skipped if location not in optional]
    assert sorted(required) == sorted(expected), f"skipped {skipped}, but the bad records are {expected}"
    assert len(skipped) <= skip_limit, f"skipped {skipped}, but skip_bad_records is {skip_limit}"
