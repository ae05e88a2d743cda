"""The dependencies between the stages of a job: which stage starts next, and which intermediates become obsolete."""

import heapq
from collections import Counter
from collections.abc import Container
from graphlib import TopologicalSorter

from zmr.model.stages import StageNode


class StageOrder:
    """Orders the stages of `nodes` that are not in `completed_indexes`."""

    def __init__(self, nodes: list[StageNode], completed_indexes: Container[int]) -> None:
        self._nodes = nodes
        self._sorter = TopologicalSorter[int]()
        self._consumer_counts: Counter[int] = Counter()
        """By stage index, the number of incomplete stages that may read its output."""
        self._ready_heap: list[tuple[bool, int]] = []
        for index, node in enumerate(nodes):
            if index not in completed_indexes:
                self._sorter.add(index, *(other for other in node.upstream_stages if other not in completed_indexes))
                self._consumer_counts.update(set(node.upstream_stages))
        self._sorter.prepare()
        self._queue_ready_stages()

    @property
    def is_complete(self) -> bool:
        """Whether every stage is complete."""
        return not self._sorter.is_active()

    def get_priority(self, stage_index: int) -> tuple[bool, int]:
        """Return a sort key. Stages that consume intermediates come first, since their completion frees storage."""
        return not self._nodes[stage_index].upstream_stages, stage_index

    def pop_ready_stage(self) -> int | None:
        """Dequeue the index of the first stage whose upstream stages are complete, or return None."""
        return heapq.heappop(self._ready_heap)[1] if self._ready_heap else None

    def remove_ready_stage(self, stage_index: int) -> None:
        """Dequeue a stage regardless of its priority."""
        self._ready_heap.remove(self.get_priority(stage_index))
        heapq.heapify(self._ready_heap)

    def list_obsolete_stages(self, stage_index: int) -> list[int]:
        """Return the stages whose only incomplete consumer is `stage_index`."""
        return sorted(
            {index for index in self._nodes[stage_index].upstream_stages if self._consumer_counts[index] == 1}
        )

    def complete_stage(self, stage_index: int) -> None:
        """Mark a dequeued stage as complete."""
        self._consumer_counts.subtract(set(self._nodes[stage_index].upstream_stages))
        self._sorter.done(stage_index)
        self._queue_ready_stages()

    def _queue_ready_stages(self) -> None:
        for index in self._sorter.get_ready():
            heapq.heappush(self._ready_heap, self.get_priority(index))
