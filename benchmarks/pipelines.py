"""Benchmarks of datasets: the cost of chained operators, and the latency of actions."""

import math
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Mapping
from statistics import median

import zmr
from benchmarks import engines
from benchmarks.results import ResultTable
from zmr.units import GB

_TAKE_INPUT_BYTES = 5 * GB


def _apply_all_steps(line):
    text = line.strip()
    text = text.lower()
    text = text[:80]
    text = text.replace("a", "b")
    return text + "!"


def _chain_steps(lines: zmr.Dataset) -> zmr.Dataset:
    lines = lines.map(lambda line: line.strip()).map(lambda text: text.lower()).map(lambda text: text[:80])
    return lines.map(lambda text: text.replace("a", "b")).map(lambda text: text + "!")


def _time_in_turn(runners: Mapping[str, Callable[[], object]], repeat_count: int) -> dict[str, list[float]]:
    durations: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(repeat_count):
        for name, runner in runners.items():
            durations[name].append(engines.time_call(runner))
    return durations


def measure_operators(arguments: Namespace) -> None:
    """Time five chained maps against one function, `take` on 5 GB, and `count` of a small dataset."""
    (input_directory,) = engines.prepare_inputs(arguments.data, "sort", arguments.size)
    if arguments.prepare:
        return
    table = ResultTable(arguments.results, "operators", size=arguments.size)
    with tempfile.TemporaryDirectory(dir=arguments.data) as directory, zmr.Cluster():
        lines, large_directory, output = zmr.read_text(input_directory), f"{directory}/large", f"{directory}/output"
        os.mkdir(large_directory)
        for index in range(math.ceil(_TAKE_INPUT_BYTES / arguments.size)):
            for path in input_directory.iterdir():
                os.link(path, f"{large_directory}/{index}-{path.name}")
        runners = {
            "one map": lambda: lines.map(_apply_all_steps).write_text(output, overwrite=True),
            "five maps": lambda: _chain_steps(lines).write_text(output, overwrite=True),
            "take(5) on 5 GB": lambda: zmr.read_text(large_directory).map(str.lower).take(5),
            # A function of this package makes the action send the package, and the modules that it imports.
            "the same, sending a project": lambda: zmr.read_text(large_directory).map(_apply_all_steps).take(5),
            "count() of 1,000 items": lambda: zmr.from_items(range(1000)).map(str).count(),
        }
        durations = _time_in_turn(runners, arguments.repeats)
        cells = {name: median(seconds) for name, seconds in durations.items()}
        table.add_row(cells | {"five ÷ one": cells["five maps"] / cells["one map"]}, runs=durations)
