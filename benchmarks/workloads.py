"""The user functions that zmr and PySpark RDDs both run. A map function yields pairs; a reduce returns one value."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

PAGERANK_ITERATIONS = 10
INITIAL_RANK = 10**9
"""Ranks are fixed-point integers, so that all engines compute identical sums."""


def _split_words(line):
    for word in line.split():
        yield word, 1


def _reverse_links(line):
    source, _, targets = line.partition("\t")
    for target in targets.split():
        yield target, source


def _join_distinct(key, values):
    return " ".join(sorted(set(values)))


def _split_sort_key(line):
    yield line[:10], line[11:]


def _parse_event(line):
    event = json.loads(line)
    yield event["user"], (event["ts"], event["page"], event["bytes"])


def _count_visits(key, values):
    visit_count, previous_timestamp = 0, -(10**9)
    for timestamp, _, _ in sorted(values):
        if timestamp - previous_timestamp > 1800:
            visit_count += 1
        previous_timestamp = timestamp
    return visit_count


def _emit_int_key(line):
    user, timestamp, _ = line.split(",", 2)
    yield int(user), int(timestamp)


def _emit_float_key(line):
    _, timestamp, _, price, _ = line.split(",")
    yield float(price), int(timestamp)


def _emit_tuple_key(line):
    user, timestamp, page, _ = line.split(",", 3)
    yield (page, int(timestamp) // 86_400), int(user)


def _emit_long_key(line):
    user, timestamp, page, _ = line.split(",", 3)
    yield f"https://example.org/{page * 25}?user={user[-1]}", int(timestamp)


def _emit_non_ascii_key(line):
    _, timestamp, _, _, title = line.split(",")
    yield title, int(timestamp)


def _emit_hot_key(line):
    user, timestamp, _ = line.split(",", 2)
    yield user if user.endswith("0") else "anonymous", int(timestamp)


def _emit_dict_value(line):
    user, timestamp, page, price, _ = line.split(",")
    yield user, {"ts": int(timestamp), "page": page, "price": float(price)}


def _emit_tuple_value(line):
    user, timestamp, page, price, _ = line.split(",")
    yield user, (int(timestamp), page, float(price))


def _key_by_page(row):
    yield row["page"], int(row["ts"])


def _split_at_tab(line):
    key, _, value = line.partition("\t")
    yield key, value


def _split_at_comma(line):
    key, _, value = line.partition(",")
    yield int(key), value


def _compute_range(key, values):
    return max(values) - min(values)


def _count_distinct(key, values):
    return len(set(values))


def _find_latest_page(key, values):
    return max(values)[1]


def _find_max_price(key, values):
    return max(value["price"] for value in values)


def _sum_lengths(key, values):
    return sum(map(len, values))


def _sum_orders(key, users, orders):
    return f"{min(users, default='')} {sum(map(int, orders))}"


def _parse_adjacency_list(line):
    page, *targets = line.split()
    yield page, targets


def compute_contributions(page, rank, targets):
    """Yield each target's fraction of `rank`, and a zero so that `page` has a group even if nothing links to it."""
    yield page, 0
    for target in targets:
        yield target, rank // len(targets)


def apply_damping(contribution_sum):
    """Return a page's new rank, with a damping factor of 0.85."""
    return (15 * INITIAL_RANK + 85 * contribution_sum) // 100


@dataclass(frozen=True)
class Workload:
    """An input and the functions that process it."""

    input_name: str
    map: Callable
    reduce: Callable | None = None
    job_type: Literal["group", "sum", "sort", "join", "pagerank"] = "group"
    input_format: str = "lines"
    reducer_count: int | None = None
    zmr_options: dict = field(default_factory=dict)
    size_factor: float = 1
    """The input size as a fraction of `--size`."""


STANDARD_SUITE = {
    "words": Workload("text", _split_words, job_type="sum"),
    "links": Workload("links", _reverse_links, _join_distinct),
    "sort": Workload("records", _split_sort_key, job_type="sort"),
    "visits": Workload("events", _parse_event, _count_visits),
}
EXTENDED_SUITE = {
    "int-keys": Workload("table", _emit_int_key, _compute_range),
    "float-keys": Workload("table", _emit_float_key, _compute_range),
    "tuple-keys": Workload("table", _emit_tuple_key, _count_distinct),
    "long-keys": Workload("table", _emit_long_key, _compute_range),
    "non-ascii-keys": Workload("table", _emit_non_ascii_key, _compute_range),
    "dict-values": Workload("table", _emit_dict_value, _find_max_price),
    "tuple-values": Workload("table", _emit_tuple_value, _find_latest_page),
    "1mb-values": Workload("blobs", _split_at_tab, _sum_lengths),
    "distinct-keys": Workload("records", _split_at_tab, _sum_lengths),
    "hot-key": Workload("table", _emit_hot_key, _compute_range),
    "gzip": Workload("gzip", _split_words, job_type="sum"),
    "csv": Workload("csv", _key_by_page, _compute_range, input_format="csv"),
    "parquet": Workload("parquet", _key_by_page, _compute_range, input_format="parquet"),
    "join": Workload("orders", _split_at_comma, _sum_orders, job_type="join", size_factor=0.4),
    "pagerank": Workload("graph", _parse_adjacency_list, job_type="pagerank", size_factor=0.1),
    "small-files": Workload("small-files", _split_words, job_type="sum"),
    "tight-memory": Workload("links", _reverse_links, _join_distinct, zmr_options={"memory": "16MB"}),
    "1-reducer": Workload("links", _reverse_links, _join_distinct, reducer_count=1),
    "1000-reducers": Workload("links", _reverse_links, _join_distinct, reducer_count=1000),
}
_SCALE_SUITE = {
    "streamed-links": Workload("links", _reverse_links, _sum_lengths),
    "one-partition": Workload("exact-records", _split_at_tab, _sum_lengths),
    "hot-join": Workload("hot-orders", _split_at_comma, _sum_orders, job_type="join"),
}
WORKLOADS = STANDARD_SUITE | EXTENDED_SUITE | _SCALE_SUITE
