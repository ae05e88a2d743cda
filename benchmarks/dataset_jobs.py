"""The standard suite's workloads and PageRank as datasets. `--param name=` selects the workload."""

import operator
from itertools import pairwise
from operator import itemgetter

import zmr
from benchmarks import workloads
from benchmarks.workloads import WORKLOADS


def translate_job(name: str, path: str) -> zmr.Dataset:
    """Return the pairs that the workload's `Job` writes, computed by the same functions."""
    workload = WORKLOADS[name]
    pairs = zmr.read_text(path).flat_map(workload.map)
    match workload.job_type:
        case "sum":
            return pairs.reduce_by_key(operator.add)
        case "sort":
            return pairs.sort_by(itemgetter(0))
        case "pagerank":
            return _compute_ranks(pairs)
    reduce_function = workload.reduce
    return pairs.group_by_key().map(lambda group: (group[0], reduce_function(*group)))


def _compute_ranks(adjacency_lists: zmr.Dataset) -> zmr.Dataset:
    graph = adjacency_lists.reduce_by_key(operator.add)
    ranks = graph.map_values(lambda _: workloads.INITIAL_RANK)
    for _ in range(workloads.PAGERANK_ITERATIONS):
        pages = graph.join(ranks)
        contributions = pages.flat_map(lambda row: workloads.compute_contributions(row[0], row[1][1], row[1][0]))
        ranks = contributions.reduce_by_key(operator.add).map_values(workloads.apply_damping)
    return ranks


def _count_visits(timestamps):
    return 1 + sum(later - earlier > 1800 for earlier, later in pairwise(timestamps))


def build_idiomatic_sink(name: str, path: str, output: str) -> zmr.Sink:
    """Return the workload as a user of datasets would write it."""
    lines = zmr.read_text(path)
    match name:
        case "words":
            pairs = lines.flat_map(str.split).count_by_value()
        case "links":
            pairs = lines.flat_map(WORKLOADS[name].map).group_by_key()
            pairs = pairs.map_values(lambda sources: " ".join(sorted(set(sources))))
        case "sort":
            return lines.sort_by(lambda line: line[:10]).write_text(output, lazy=True)
        case "visits":
            events = zmr.read_jsonl(path, columns=["user", "ts"]).map(itemgetter("user", "ts"))
            pairs = events.group_by_key(sort_values=True).map_values(_count_visits)
    return _write_pairs(pairs, output)


def _write_pairs(pairs: zmr.Dataset, output: str) -> zmr.Sink:
    return pairs.write_records(output, "tsv", lazy=True)


def job(name: str, path: str, output: str, idiomatic: bool = False) -> list[zmr.Sink]:
    """Return the sinks of workload `name`. Unless `idiomatic`, it has the functions of its `Job`."""
    return [build_idiomatic_sink(name, path, output) if idiomatic else _write_pairs(translate_job(name, path), output)]
