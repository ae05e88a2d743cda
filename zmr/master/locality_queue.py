"""Delay scheduling of map tasks: a task prefers a host with a replica of its split, then that rack, then any worker."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from enum import IntEnum
from itertools import chain, islice

from zmr.master.context import MasterContext
from zmr.master.packed_array import PackedStructArray
from zmr.master.task_failures import FailureTracker
from zmr.master.task_state import Worker
from zmr.model.stages import Split

_MAX_LOOKAHEAD = 32


class LocalityLevel(IntEnum):
    """The distance between a worker and the nearest replica of a split."""

    HOST = 0
    RACK = 1
    ANY = 2
    NO_PREFERENCE = 3


def get_locality_level(split: Split, worker: Worker) -> LocalityLevel:
    """Return the locality with which `worker` would read `split`."""
    if not split.hosts:
        return LocalityLevel.NO_PREFERENCE
    if any(host_name in split.hosts for host_name in worker.host_names):
        return LocalityLevel.HOST
    rack = worker.registration.rack
    return LocalityLevel.RACK if rack and rack in split.racks else LocalityLevel.ANY


class LocalityQueue:
    """The pending map tasks, queued by host and rack. Removal only clears a flag, and the queues are pruned lazily."""

    def __init__(self, context: MasterContext, tracker: FailureTracker, splits: PackedStructArray[Split]) -> None:
        self._context = context
        self._is_schedulable = tracker.is_schedulable
        self._splits = splits
        self.pending_flags = bytearray(len(splits))
        """Whether each map task is queued, by index."""
        self._host_queues: defaultdict[str, deque[int]] = defaultdict(deque)
        self._rack_queues: defaultdict[str, deque[int]] = defaultdict(deque)
        self._no_preference_queue: deque[int] = deque()
        self._any_level_queue: deque[int] = deque()
        self._first_declined_at: float | None = None
        self._requeue_times: dict[int, float] = {}
        self.pending_count = 0

    def enqueue_splits(self, splits: list[Split]) -> None:
        """Queue all map tasks. Each prefers its least loaded replica, so that all hosts finish at the same time."""
        self.pending_flags, self.pending_count = bytearray([True]) * len(splits), len(splits)
        workers_by_host = self._context.registry.workers_by_host
        map_counts: Counter[str] = Counter()
        fallback_indexes: defaultdict[str, list[int]] = defaultdict(list)
        for index, split in enumerate(splits):
            if hosts := [host for host in split.hosts if host in workers_by_host]:
                preferred_host = min(hosts, key=lambda host: map_counts[host] / len(workers_by_host[host]))
                map_counts[preferred_host] += 1
                self._host_queues[preferred_host].append(index)
            for queue in self._list_shared_queues(split):
                queue.append(index)
            for host in split.hosts:
                fallback_indexes[host].append(index)
        for host, indexes in fallback_indexes.items():
            self._host_queues[host].extend(reversed(indexes))  # The preferred hosts reach the highest indexes last.

    def requeue_map(self, index: int) -> None:
        """Queue a rerun or a backup of map task `index`, with the highest priority."""
        if not self.pending_flags[index]:
            self.pending_flags[index] = True
            self.pending_count += 1
            self._requeue_times[index] = self._context.now
            split = self._splits[index]
            for queue in (*(self._host_queues[host] for host in split.hosts), *self._list_shared_queues(split)):
                queue.appendleft(index)

    def discard_map(self, index: int) -> None:
        """Remove map task `index`, if it is queued."""
        if self.pending_flags[index]:
            self.pending_flags[index] = False
            self.pending_count -= 1
            self._requeue_times.pop(index, None)

    def pop_map(self, worker: Worker, is_eligible: Callable[[int], bool]) -> int | None:
        """Dequeue the most local map index for which `is_eligible` is true and the locality wait has expired."""
        for queue in (*(self._host_queues.get(name) for name in worker.host_names), self._no_preference_queue):
            while queue and not self.pending_flags[queue[0]]:
                queue.popleft()
            if queue and (index := self._find_map(queue, is_eligible)) is not None:
                self.discard_map(index)
                return index
        rack_queue = self._rack_queues.get(worker.registration.rack)
        for level, queue in ((LocalityLevel.RACK, rack_queue), (LocalityLevel.ANY, self._any_level_queue)):
            while queue and not self.pending_flags[queue[-1]]:
                queue.pop()
            index = self._find_map(reversed(queue), is_eligible) if queue else None
            if index is not None and self._has_wait_expired(index, level):
                self.discard_map(index)
                return index
        return None

    def _list_shared_queues(self, split: Split) -> list[deque[int]]:
        """Return the queues for `split`, other than those of its hosts."""
        if not split.hosts:
            return [self._no_preference_queue]
        return [*(self._rack_queues[rack] for rack in set(split.racks) if rack), self._any_level_queue]

    def _find_map(self, indexes: Iterable[int], is_eligible: Callable[[int], bool]) -> int | None:
        candidates = islice(indexes, _MAX_LOOKAHEAD)
        return next((index for index in candidates if self.pending_flags[index] and is_eligible(index)), None)

    def _has_wait_expired(self, index: int, level: LocalityLevel) -> bool:
        """The wait starts when a slot is first declined, and no launch resets it. Levels with no worker are skipped."""
        now, registry, split = self._context.now, self._context.registry, self._splits[index]
        if self._first_declined_at is None:
            self._first_declined_at = now
        closer_levels = [(registry.workers_by_host, split.hosts), (registry.workers_by_rack, split.racks)][:level]
        level_workers = (chain(*(table.get(name, ()) for name in names if name)) for table, names in closer_levels)
        level_count = sum(any(map(self._is_schedulable, workers)) for workers in level_workers)
        wait_start = max(self._first_declined_at, self._requeue_times.get(index, self._first_declined_at))
        return now - wait_start >= level_count * self._context.settings.locality_wait_seconds
