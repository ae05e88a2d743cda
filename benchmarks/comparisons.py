"""Benchmarks that run several engines on the same workloads and verify that their outputs are equal."""

import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median

from cityhash import CityHash64

from benchmarks import engines
from benchmarks.engines import Engine, TimedRunner, WorkloadRun
from benchmarks.results import ResultTable
from benchmarks.workloads import EXTENDED_SUITE, STANDARD_SUITE, WORKLOADS
from zmr.units import MB

MEAN_ROW_NAME = "geometric mean"
_SORT_KEY_BYTES = 10


def run_standard_suite(arguments: Namespace) -> None:
    """Compare zmr on a running cluster with warm Spark, DuckDB and Polars, on the four standard workloads."""
    engines_by_name = {
        "zmr": engines.open_cluster_engine(),
        "zmr-dataset": engines.open_dataset_engine(idiomatic=True),
        "zmr-batch": engines.open_cluster_engine(batch=True),
    }
    for name in ("spark-rdd", "spark-sql", "duckdb", "polars"):
        engines_by_name[name] = engines.open_external_engine(name, arguments.peer_python)
    ratios = [("spark-rdd", "zmr"), ("spark-sql", "zmr-dataset"), ("duckdb", "zmr-batch"), ("polars", "zmr-batch")]
    _compare_engines(arguments, STANDARD_SUITE, engines_by_name, ratios)


def compare_datasets(arguments: Namespace) -> None:
    """Compare datasets with jobs that have the same functions. With `--workloads pagerank`, add PySpark RDDs."""
    engines_by_name = {"zmr": engines.open_cluster_engine(), "zmr-dataset": engines.open_dataset_engine()}
    if "pagerank" in (arguments.workloads or ()):
        engines_by_name["spark-rdd"] = engines.open_external_engine("spark-rdd", arguments.peer_python)
    _compare_engines(arguments, STANDARD_SUITE, engines_by_name, [("zmr-dataset", "zmr"), ("spark-rdd", "zmr-dataset")])


def run_extended_suite(arguments: Namespace) -> None:
    """Compare zmr with PySpark RDDs on other key types, value types, formats and job types."""
    engines_by_name = {
        "zmr": engines.open_cluster_engine(),
        "spark-rdd": engines.open_external_engine("spark-rdd", arguments.peer_python),
    }
    _compare_engines(arguments, EXTENDED_SUITE, engines_by_name, [("spark-rdd", "zmr")])


def compare_interfaces(arguments: Namespace) -> None:
    """Compare the interfaces that run a job, and one core with two."""
    engines_by_name = {
        "embedded": engines.open_cli_engine(core_count=2),
        "zmr.run": engines.open_api_engine(),
        "sequential": engines.open_cli_engine(sequential=True),
        "zmr.Cluster": engines.open_embedded_engine(),
        "two-workers": engines.open_cluster_engine(worker_count=2, slot_count=1),
        "one-core": engines.open_cli_engine(core_count=1),
    }
    # Each ratio compares two warm engines or two cold ones.
    ratios = [("two-workers", "zmr.Cluster"), ("one-core", "embedded")]
    _compare_engines(arguments, STANDARD_SUITE, engines_by_name, ratios)


def _compare_engines(
    arguments: Namespace,
    default_workloads: Iterable[str],
    engines_by_name: Mapping[str, Engine],
    ratios: Sequence[tuple[str, str]],
) -> None:
    if unknown_names := set(arguments.engines or ()) - set(engines_by_name):
        sys.exit(f"invalid --engines value {min(unknown_names)!r}: expected one of {', '.join(engines_by_name)}")
    inputs_by_workload = {
        name: engines.prepare_inputs(arguments.data, name, arguments.size)
        for name in arguments.workloads or default_workloads
    }
    if arguments.prepare:
        return
    table = ResultTable(arguments.results, f"{arguments.benchmark}-{arguments.size / MB:g}MB", size=arguments.size)
    with ExitStack() as stack:
        runners = {name: stack.enter_context(engines_by_name[name]) for name in arguments.engines or engines_by_name}
        output_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()), "output")
        for name, input_directories in inputs_by_workload.items():
            run = WorkloadRun(name, input_directories, output_directory)
            durations = time_engines(run, runners, arguments.repeats)
            cells = {engine: median(seconds) for engine, seconds in durations.items()}
            for numerator, denominator in ratios:
                if numerator in cells and denominator in cells:
                    cells[f"{numerator} ÷ {denominator}"] = cells[numerator] / cells[denominator]
            table.add_row({"workload": name} | cells, runs=durations)
    means = {column: geometric_mean(row[column] for row in table.rows) for column in cells}
    table.add_row({"workload": MEAN_ROW_NAME} | means)


def time_engines(run: WorkloadRun, runners: Mapping[str, TimedRunner], repeat_count: int) -> dict[str, list[float]]:
    """Time `run` on each engine, round-robin. Return the durations by engine, or exit if the outputs differ."""
    durations: dict[str, list[float]] = {engine: [] for engine in runners}
    digests = {}
    must_be_sorted = WORKLOADS[run.workload_name].job_type == "sort"
    for _ in range(repeat_count):
        for engine, runner in runners.items():
            _warm_page_cache(run.input_directories)
            durations[engine].append(runner(run))
            print(f"{run.workload_name} on {engine}: {durations[engine][-1]:.2f} s", file=sys.stderr)
            if engine not in digests:
                digests[engine] = _compute_digest(run.output_directory, must_be_sorted=must_be_sorted)
            shutil.rmtree(run.output_directory)
        if len(set(digests.values())) > 1:
            sys.exit(f"the outputs of {run.workload_name} differ. (line count, checksum) by engine: {digests}")
    return durations


def _warm_page_cache(directories: Iterable[Path]) -> None:
    """Read the input files, so that the first engine is not the only one that waits for the disk."""
    for directory in directories:
        for path in directory.iterdir():
            with path.open("rb", buffering=0) as file:
                while file.read(MB):
                    pass


def _compute_digest(directory: Path, *, must_be_sorted: bool) -> tuple[int, int]:
    """Return the line count and an order-independent checksum of the part files in `directory`."""
    line_count = checksum = 0
    keys: list[bytes] = []
    for lines in _iter_line_batches(directory):
        line_count += len(lines)
        checksum += sum(map(CityHash64, lines))
        if must_be_sorted:
            keys = keys[-1:] + [line[:_SORT_KEY_BYTES] for line in lines]
            if keys != sorted(keys):
                sys.exit(f"the output in {directory} is not sorted")
    return line_count, checksum


def _iter_line_batches(directory: Path) -> Iterator[list[bytes]]:
    for path in sorted(directory.glob("part-*")):
        with path.open("rb", buffering=MB) as file:
            while lines := file.readlines(MB):
                yield lines
