"""Finds the records on which a batch function fails, by bisecting the batch, so that only those are skipped."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zmr.executor.record_copies import iter_copies
from zmr.executor.record_loop import RecordLoop, RecordRange
from zmr.task_context import current_task


def copy_batch(batch: Any) -> Any:
    """Return a copy of a list, since a call that fails may have modified its records. An Arrow batch is immutable."""
    return list(iter_copies(batch)) if isinstance(batch, list) else batch


def iter_outputs_without_bad_records(
    batch: Any, compute_outputs: Callable[[Any], Iterable[Any]], loop: RecordLoop, describe_batch: Callable[[], str]
) -> Iterator[Any]:
    """Yield the outputs for the list or Arrow `batch`. `loop` skips each record that fails in a batch of its own."""
    pending_ranges = [range(len(batch))]
    while pending_ranges:
        rows = pending_ranges.pop()
        saved_counters = dict.copy(current_task.counters)
        try:
            outputs = list(compute_outputs(copy_batch(batch[rows.start : rows.stop])))
        except Exception:
            current_task.counters.clear()
            current_task.counters.update(saved_counters)
            if len(rows) > 1:
                pending_ranges += rows[len(rows) // 2 :], rows[: len(rows) // 2]
                continue
            row = batch[rows.start : rows.stop]
            location = f"record {rows.start + 1} of the batch that starts at {describe_batch()}"
            records = row if isinstance(row, list) else row.to_pylist()
            record_range = RecordRange(0, rows.start, lambda: (records,), lambda _: location)
            outputs = list(loop.iter_outputs([record_range], lambda _: compute_outputs(copy_batch(row))))
        yield from outputs
