"""Assigns reduce partitions to workers. A worker fetches its partitions while maps run, and later reduces them.

A partition is replicated to a second worker if the first is slow or busy. The first to have the input and a free slot
runs the reduce task.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil

import numpy as np
from numpy.typing import NDArray

from zmr.master.context import MasterContext
from zmr.master.region_table import RegionTable
from zmr.master.task_failures import FailureTracker
from zmr.master.task_state import SlotType, Task, Worker
from zmr.model.stages import StagePlan
from zmr.protocol.worker_messages import CloseFetchGroup, FetchGroupStatus, FetchMetrics, OpenFetchGroup
from zmr.units import MB

SLOW_FETCH_SECONDS = 10.0
_SMALL_FETCH_BYTES = 50 * MB
"""A slow fetch of less than this indicates a connectivity problem."""


@dataclass(slots=True, eq=False)
class FetchGroup:
    """Partitions that one worker fetches together."""

    worker: Worker
    spec: OpenFetchGroup
    partitions: NDArray[np.intp]
    unfinished_partitions: dict[int, None]
    """Ordered by descending size, once the sizes are known."""
    created_at: float
    published_sequence: int | None = None
    """The sequence number of the last change that was published to the group. None until it has subscribed."""
    published_at: float = 0.0
    seen_sequence: int = 0
    expected_sequence: int = 0
    """At the last heartbeat: the sequence number that the group reported, and that of the region table."""
    digest: int | None = None
    metrics: FetchMetrics = field(default_factory=FetchMetrics)

    def is_ready(self, expected_digest: int | None) -> bool:
        """Return whether the worker has fetched all map outputs, and their digest is `expected_digest`."""
        return self.digest is not None and self.digest == expected_digest


class ReducePlacement:
    """The fetch groups of one stage, and the queue of its reduce `tasks`."""

    def __init__(
        self, context: MasterContext, tracker: FailureTracker, table: RegionTable, tasks: list[Task], plan: StagePlan
    ) -> None:
        self._context = context
        self._failure_tracker = tracker
        self._region_table = table
        self._tasks = tasks
        self._stage = plan.stage
        input_indexes = range(max(1, len(plan.input_names)))
        self._input_starts = [sum(split.input_index < index for split in plan.splits) for index in input_indexes]
        """The index of the first map task of each input."""
        self._groups_by_partition: list[list[FetchGroup]] = [[] for _ in tasks]
        self._groups_by_worker: dict[Worker, list[FetchGroup]] = {}
        self._unassigned_partitions = set(range(len(tasks)))
        self._rebalanced_at = context.now
        self.fetch_groups: dict[int, FetchGroup] = {}
        self.pending_partitions = set(range(len(tasks)))
        """Partitions that need an attempt: the first, a retry or a backup."""
        self.fetch_metrics: list[FetchMetrics] = []
        """One for each fetch group, including closed groups."""
        self.warnings: list[str] = []

    def requeue_partition(self, partition: int) -> None:
        """Queue `partition` for an attempt. For a retry, unassign it from the workers that may not run it."""
        self.pending_partitions.add(partition)
        task, tracker = self._tasks[partition], self._failure_tracker
        for group in list(self._groups_by_partition[partition]):
            is_eligible = tracker.is_schedulable(group.worker) and tracker.can_run_task(task, group.worker)
            if not is_eligible and not task.running_attempts:
                self._remove_partition(group, partition)
        if not self._groups_by_partition[partition]:
            self._unassigned_partitions.add(partition)

    def finish_partition(self, partition: int) -> None:
        """Remove `partition` from the queue and from its fetch groups."""
        self.pending_partitions.discard(partition)
        for group in list(self._groups_by_partition[partition]):
            self._remove_partition(group, partition)
        self._unassigned_partitions.discard(partition)

    def evict_worker(self, worker: Worker) -> None:
        """Unassign the partitions of `worker`, except those that it is reducing."""
        for group in list(self.get_fetch_groups(worker)):
            for partition in list(group.unfinished_partitions):
                if not self._tasks[partition].is_running_on(worker):
                    self._remove_partition(group, partition)

    def get_fetch_groups(self, worker: Worker) -> list[FetchGroup]:
        """Return the open fetch groups of `worker`."""
        return self._groups_by_worker.get(worker, [])

    def is_fetch_complete(self) -> bool:
        """Return whether each unfinished partition is on a live worker that has its input, and needs no backup."""
        ready_partitions: set[int] = set()
        unfinished_partitions = set(self._unassigned_partitions)
        for group in self.fetch_groups.values():
            unfinished_partitions.update(group.unfinished_partitions)
            if group.worker.is_alive and group.is_ready(self._region_table.digest):
                ready_partitions.update(group.unfinished_partitions)
        needs_backup = any(self._tasks[partition].running_attempts for partition in self.pending_partitions)
        return unfinished_partitions == ready_partitions and not needs_backup

    def pop_ready_partition(self, worker: Worker) -> int | None:
        """Dequeue a partition that `worker` has fetched completely, or return None."""
        for group in self.get_fetch_groups(worker):
            if group.is_ready(self._region_table.digest):
                for partition in group.unfinished_partitions:
                    if partition in self.pending_partitions and not self._tasks[partition].is_running_on(worker):
                        self.pending_partitions.remove(partition)
                        return partition
        return None

    def record_status(self, group: FetchGroup, status: FetchGroupStatus) -> None:
        """Update the digest and the metrics of `group` from `status`."""
        if status.digest is not None and status.digest != group.digest:
            partitions = sorted(group.unfinished_partitions, key=lambda partition: -self._tasks[partition].input_bytes)
            group.unfinished_partitions = dict.fromkeys(partitions)
        group.digest = status.digest
        for name in FetchMetrics.__struct_fields__:
            setattr(group.metrics, name, max(getattr(group.metrics, name), getattr(status.metrics, name)))

    def invalidate_fetch_groups(self, worker: Worker) -> None:
        """Mark the groups of `worker` as not ready until their next status, after a reduce had invalid input."""
        for group in self.get_fetch_groups(worker):
            group.digest = None

    def assign_partitions(self) -> None:
        """Assign unassigned partitions to workers in contiguous ranges, so that each fetch is one sequential read."""
        tracker = self._failure_tracker
        if not self._unassigned_partitions or not (workers := tracker.list_schedulable_workers()):
            return
        unconstrained_partitions = []
        for partition in sorted(self._unassigned_partitions):
            task, eligible_workers = self._tasks[partition], workers
            if tracker.has_failed(task):
                eligible_workers = [worker for worker in workers if tracker.can_run_task(task, worker)]
            if 0 < len(eligible_workers) < len(workers):
                self._open_fetch_group(min(eligible_workers, key=_compute_load), [partition])
            else:
                unconstrained_partitions.append(partition)
        self._unassigned_partitions.clear()
        start = 0
        for worker, count in zip(workers, _distribute_partitions(workers, len(unconstrained_partitions)), strict=True):
            self._open_fetch_group(worker, unconstrained_partitions[start : start + count])
            start += count

    def rebalance_partitions(self) -> None:
        """After a worker has registered, unassign partitions that would have to wait for a slot."""
        if self._context.registry.last_registration_time < self._rebalanced_at:
            return
        self._rebalanced_at = self._context.now
        workers = self._failure_tracker.list_schedulable_workers()
        free_slot_count = sum(
            max(0, worker.registration.slot_count - worker.assigned_partition_count) for worker in workers
        )
        for group in reversed(list(self.fetch_groups.values())):
            movable = [partition for partition in self._list_unreplicated(group) if not self._tasks[partition].attempts]
            excess_count = group.worker.assigned_partition_count - group.worker.registration.slot_count
            for partition in movable[: max(0, min(free_slot_count, excess_count))]:
                self._remove_partition(group, partition)
                free_slot_count -= 1

    def replicate_partitions(self, maps_completed_at: float) -> None:
        """Assign blocked partitions to idle workers as well, in equal shares."""
        if not (blocked_partitions := list(self._iter_blocked_partitions(maps_completed_at))):
            return
        idle_workers = list(filter(self._is_idle, self._failure_tracker.list_schedulable_workers()))
        idle_workers.sort(key=lambda worker: -worker.count_free_slots(SlotType.REDUCE))
        for index, worker in enumerate(idle_workers):
            candidates = blocked_partitions[: ceil(len(blocked_partitions) / (len(idle_workers) - index))]
            if partitions := sorted(partition for partition in candidates if self._can_replicate(partition, worker)):
                self._open_fetch_group(worker, partitions)
                blocked_partitions = sorted(set(blocked_partitions).difference(partitions))

    def _can_replicate(self, partition: int, worker: Worker) -> bool:
        is_assigned = any(group.worker is worker for group in self._groups_by_partition[partition])
        return not is_assigned and self._failure_tracker.can_run_task(self._tasks[partition], worker)

    def _is_idle(self, worker: Worker) -> bool:
        partitions = (partition for group in self.get_fetch_groups(worker) for partition in group.unfinished_partitions)
        return worker.count_free_slots(SlotType.REDUCE) > 0 and self.pending_partitions.isdisjoint(partitions)

    def _list_unreplicated(self, group: FetchGroup) -> list[int]:
        """Return the unfinished partitions of `group` that are in no other fetch group."""
        return [index for index in group.unfinished_partitions if len(self._groups_by_partition[index]) == 1]

    def _iter_blocked_partitions(self, maps_completed_at: float) -> Iterator[int]:
        """Yield the partitions whose backup has no worker, and the second half of each busy or slow group's queue."""
        for group in self.fetch_groups.values():
            pending = [index for index in self._list_unreplicated(group) if index in self.pending_partitions]
            yield from (partition for partition in pending if self._tasks[partition].running_attempts)
            is_ready = group.is_ready(self._region_table.digest)
            is_slow = not is_ready and self._context.now - max(maps_completed_at, group.created_at) > SLOW_FETCH_SECONDS
            if is_slow and self._region_table.partition_bytes[group.partitions].sum() < _SMALL_FETCH_BYTES:
                self.warnings = [
                    f"the worker on {group.worker.registration.host} was slow to fetch a small amount of map output: "
                    "check that it can reach the other workers (their --advertise and --listen, and any firewall)"
                ]
            if is_slow or (is_ready and not group.worker.count_free_slots(SlotType.REDUCE)):
                queued = [partition for partition in pending if not self._tasks[partition].running_attempts]
                yield from queued[len(queued) // 2 :]

    def _open_fetch_group(self, worker: Worker, partitions: list[int]) -> None:
        if not partitions:
            return
        group_id = next(self._context.fetch_group_ids)
        spec = OpenFetchGroup(group_id, self._tasks[0].id.job_id, self._stage, partitions, self._input_starts)
        group = FetchGroup(worker, spec, np.array(partitions), dict.fromkeys(partitions), self._context.now)
        self.fetch_groups[group_id] = group
        self.fetch_metrics.append(group.metrics)
        self._groups_by_worker.setdefault(worker, []).append(group)
        for partition in partitions:
            self._groups_by_partition[partition].append(group)
        worker.assigned_partition_count += len(partitions)
        self._context.outbox.send_message(worker.id, spec)

    def _remove_partition(self, group: FetchGroup, partition: int) -> None:
        del group.unfinished_partitions[partition]
        self._groups_by_partition[partition].remove(group)
        if not self._groups_by_partition[partition]:
            self._unassigned_partitions.add(partition)
        group.worker.assigned_partition_count -= 1
        if not group.unfinished_partitions:
            del self.fetch_groups[group.spec.fetch_group_id]
            self._groups_by_worker[group.worker].remove(group)
            if group.worker.is_alive:
                self._context.outbox.send_message(group.worker.id, CloseFetchGroup(group.spec.fetch_group_id))


def _compute_load(worker: Worker, added_count: int = 0) -> float:
    return (worker.assigned_partition_count + added_count + 1) / worker.registration.slot_count


def _distribute_partitions(workers: list[Worker], partition_count: int) -> list[int]:
    """Return a partition count for each of `workers`. Each partition is added to the worker with the lowest load."""
    counts = [0] * len(workers)
    load_heap = sorted((_compute_load(worker), index) for index, worker in enumerate(workers))
    for _ in range(partition_count):
        index = load_heap[0][1]
        counts[index] += 1
        heapq.heapreplace(load_heap, (_compute_load(workers[index], counts[index]), index))
    return counts
