"""Compute PageRank with a loop over datasets. Each input line is a page and its link targets.

python -m zmr.examples.pagerank graph.txt ranks/ 20

The persisted links and each round's sums are both in hash order, so a round shuffles only the rank that links carry.
"""

import operator
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import zmr

DAMPING_FACTOR = 0.85


def parse_links(line: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the page with its link targets, unless it has none."""
    if len(names := line.split()) > 1:
        yield names[0], names[1:]


def compute_rank(base_rank: float, joined: tuple[Any, float | None]) -> float:
    """Return the rank of a page that was joined with its inbound rank."""
    return base_rank + DAMPING_FACTOR * (joined[1] or 0.0)


def distribute_rank(base_rank: float, joined: tuple[Sequence[str], float | None]) -> Iterator[tuple[str, float]]:
    """Pair each link target of a page with an equal fraction of the page's rank."""
    targets = joined[0]
    return zip(targets, repeat(compute_rank(base_rank, joined) / len(targets)))


def compute_ranks(lines: zmr.Dataset[str], round_count: int) -> zmr.Dataset[tuple[str, float]]:
    """Return each page with its rank after `round_count` rounds. The ranks sum to 1."""
    links = lines.flat_map(parse_links).group_by_key().map_values(lambda lists: list(chain(*lists))).persist()
    pages = lines.flat_map(str.split).count_by_value().persist()
    page_count = max(pages.count(), 1)

    inbound_ranks: zmr.Dataset[tuple[str, float]] = zmr.from_items([])
    base_rank = 1 / page_count
    for _ in range(round_count):
        contributions = links.join(inbound_ranks, how="left").values().flat_map(partial(distribute_rank, base_rank))
        inbound_ranks = contributions.reduce_by_key(operator.add).persist()
        # All pages share the rank that no link carries: the damped fraction, and the rank of dangling pages.
        base_rank = (1 - DAMPING_FACTOR * inbound_ranks.values().sum()) / page_count
    return pages.join(inbound_ranks, how="left").map_values(partial(compute_rank, base_rank))


def pagerank(graph: str | Path, output: Path, rounds: int) -> Path:
    """Write the ranks to a subdirectory of `output`, and return it."""
    with zmr.Cluster(work_directory=output):
        return Path(compute_ranks(zmr.read_text(graph), rounds).write_records(output / "ranks", "tsv").output)


if __name__ == "__main__":
    print(pagerank(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])))
