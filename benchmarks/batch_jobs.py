"""The standard suite's workloads as batch functions, in pyarrow and NumPy."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import zmr


def split_words(batch):
    """Return a (word, 1) row for each word."""
    words = pc.split_pattern(batch["line"], " ").flatten()
    return {"key": words, "value": pa.repeat(1, len(words))}


def reverse_links(batch):
    """Return a (target, source) row for each link."""
    fields = pc.split_pattern(batch["line"], "\t", max_splits=1)
    targets = pc.split_pattern(pc.list_element(fields, 1), " ")
    return {"key": targets.flatten(), "value": pc.list_element(fields, 0).take(pc.list_parent_indices(targets))}


def _find_run_starts(column):
    """Return a mask of the rows that differ from the previous row."""
    return np.append(True, pc.not_equal(column[1:], column[:-1]).to_numpy(zero_copy_only=False))


def join_distinct_sources(table):
    """Return each target with its distinct sources, separated by spaces. `table` is sorted by both columns."""
    targets, sources = (column.chunk(0) for column in table.combine_chunks().columns)
    is_group_start = _find_run_starts(targets)
    is_distinct = is_group_start | _find_run_starts(sources)
    offsets = np.append(np.flatnonzero(is_group_start[is_distinct]), np.count_nonzero(is_distinct)).astype(np.int32)
    source_lists = pa.ListArray.from_arrays(offsets, sources.filter(is_distinct))
    return {"target": targets.filter(is_group_start), "sources": pc.binary_join(source_lists, " ")}


def split_sort_keys(batch):
    """Split each line into a 10-byte key and the payload after the tab."""
    lines = batch["line"].view(pa.binary())
    keys, values = pc.binary_slice(lines, 0, 10), pc.binary_replace_slice(lines, 0, 11, b"")
    return {"key": keys.cast(pa.string()), "value": values.cast(pa.string())}


def key_by_user(batch):
    """Return a (user, timestamp) row for each event."""
    return {"key": batch["user"], "value": batch["ts"]}


def count_visits(table):
    """Return each user's number of visits. A gap of over 30 minutes starts a new visit."""
    users, timestamps = (column.chunk(0) for column in table.combine_chunks().columns)
    is_group_start = _find_run_starts(users)
    is_visit_start = is_group_start | (np.diff(timestamps.to_numpy(), prepend=0) > 1800)
    visit_counts = np.add.reduceat(is_visit_start, np.flatnonzero(is_group_start), dtype=int)
    return {"user": users.filter(is_group_start), "visits": visit_counts}


_EVENTS = zmr.Jsonl(columns=["user", "ts"])
_TSV = zmr.Tsv(header=False)
BATCH_JOBS = {
    "words": zmr.Job(map_batch=split_words, combine=sum, write=_TSV),
    "links": zmr.Job(map_batch=reverse_links, sort_values=True, reduce_batch=join_distinct_sources, write=_TSV),
    "sort": zmr.Job(map_batch=split_sort_keys, partition="range", write=_TSV),
    "visits": zmr.Job(read=_EVENTS, map_batch=key_by_user, sort_values=True, reduce_batch=count_visits, write=_TSV),
}
