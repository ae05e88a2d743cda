"""A loop of tiny actions on the default embedded cluster, whose resource usage must not grow."""

import operator
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import median

import psutil

import zmr
from benchmarks.results import ResultTable
from zmr.units import MB

_KEY_COUNT = 100
_WINDOW_COUNT = 4
CLEANUP_WAIT_SECONDS = 0.3
"""A finished job's processes and files are released in the background."""


def _iter_plain_rounds() -> Iterator[None]:
    while True:
        pairs = zmr.from_items(range(1000)).map(lambda number: (number % _KEY_COUNT, 1))
        assert pairs.reduce_by_key(operator.add).count() == _KEY_COUNT
        yield


def _iter_persisted_rounds() -> Iterator[None]:
    ranks = zmr.from_items([(key, 1) for key in range(_KEY_COUNT)]).persist()
    while True:
        previous_ranks = ranks
        ranks = ranks.map(lambda pair: ((pair[0] + 1) % _KEY_COUNT, pair[1])).reduce_by_key(operator.add).persist()
        assert ranks.values().sum() == _KEY_COUNT
        previous_ranks.unpersist()
        yield


def _iter_failed_rounds() -> Iterator[None]:
    while True:
        with suppress(zmr.JobFailed):
            zmr.from_items(range(1000)).count_by_value().map(lambda pair: 1 / 0).count()
            raise SystemExit("the action did not fail")
        yield


_CASES: dict[str, Callable[[], Iterator[None]]] = {
    "count": _iter_plain_rounds,
    "persist": _iter_persisted_rounds,
    "failure": _iter_failed_rounds,
}
CASE_NAMES = list(_CASES)


def read_cpu_seconds() -> float:
    """Include the task processes that have exited, whose time is the fork server's child time."""
    return sum(sum(process.cpu_times()[:4]) for process in (psutil.Process(), *psutil.Process().children()))


def _read_usage(scratch_directory: str) -> dict[str, float]:
    """Return the usage of this process, which contains the master and the worker, and of its descendants."""
    client, children = psutil.Process(), psutil.Process().children(recursive=True)
    paths = [f"{parent}/{name}" for parent, *groups in os.walk(scratch_directory) for name in groups[0] + groups[1]]
    return {
        "client MB": client.memory_info().rss / MB,
        "children MB": sum(child.memory_info().rss for child in children) / MB,
        "processes": 1 + len(children),
        "descriptors": sum(process.num_fds() for process in (client, *children)),
        "scratch entries": len(paths),
        "scratch bytes": sum(os.lstat(path).st_size for path in paths),
    }


def measure_action_loop(arguments: Namespace) -> None:
    """Measure time, memory, descriptors and disk during a loop of tiny actions, with and without persist."""
    table = ResultTable(arguments.results, "loop")
    window_size = max(1, arguments.rounds // _WINDOW_COUNT)
    for case_name in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch_directory, zmr.Cluster(scratch=scratch_directory):
            rounds = _CASES[case_name]()
            for window_index in range(_WINDOW_COUNT):
                durations, initial_cpu_seconds = [], read_cpu_seconds()
                for _ in range(window_size):
                    start_time = time.perf_counter()
                    next(rounds)
                    durations.append(time.perf_counter() - start_time)
                time.sleep(CLEANUP_WAIT_SECONDS)
                cpu_seconds = read_cpu_seconds() - initial_cpu_seconds
                cells = {"case": case_name, "rounds": (window_index + 1) * window_size}
                cells |= {"median ms": 1000 * median(durations), "CPU ms": 1000 * cpu_seconds / window_size}
                table.add_row(cells | _read_usage(scratch_directory))
