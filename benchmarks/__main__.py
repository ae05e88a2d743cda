"""Benchmark zmr. Each benchmark prints a Markdown table, and saves it as JSON after each row.

Other engines run in a network namespace, which requires Linux with `unshare` and `ip`. Spark requires Java 17.
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import PROJECT_ROOT, cache, chart, comparisons, formats, loop, overheads, pipelines, scale, shapes
from benchmarks.workloads import WORKLOADS
from zmr.units import parse_size


def parse_path(path: str) -> Path:
    """Return `path` as an absolute path, which stays valid after `main` changes the working directory."""
    return Path(path).absolute()


def build_parser() -> argparse.ArgumentParser:
    """Return the argument parser, with one subcommand for each benchmark."""
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    subparsers = parser.add_subparsers(dest="benchmark", required=True)

    def add_benchmark(
        name: str, function: Callable[..., None], *, default_size: str = "", default_repeats: int = 0
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=function.__doc__, description=function.__doc__)
        command.set_defaults(run_benchmark=function)
        for flag, contents in [("results", "JSON results"), ("data", "generated inputs")]:
            default = PROJECT_ROOT / ".bench" / flag
            command.add_argument(f"--{flag}", type=parse_path, default=default, help=f"directory for the {contents}")
        if default_size:
            command.add_argument("--size", type=parse_size, default=default_size, help="input size (%(default)s)")
            command.add_argument("--prepare", action="store_true", help="generate the inputs and exit")
        if default_repeats:
            command.add_argument("--repeats", type=int, default=default_repeats, help="runs per case (%(default)s)")
        return command

    for name, function, size in [
        ("suite", comparisons.run_standard_suite, "500MB"),
        ("interfaces", comparisons.compare_interfaces, "500MB"),
        ("datasets", comparisons.compare_datasets, "500MB"),
        ("wide", comparisons.run_extended_suite, "100MB"),
    ]:
        command = add_benchmark(name, function, default_size=size, default_repeats=3)
        command.add_argument("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="any of %(choices)s")
        command.add_argument("--engines", nargs="+", metavar="NAME", help="run only these engines")
        command.add_argument(
            "--peer-python", type=parse_path, default=sys.executable, help="interpreter that has the other engines"
        )

    add_benchmark("operators", pipelines.measure_operators, default_size="500MB", default_repeats=5)

    add_benchmark("cache", cache.measure_cache, default_size="900MB", default_repeats=1)

    command = add_benchmark("scale", scale.measure_large_inputs, default_size="500MB")
    command.add_argument("--cases", nargs="+", choices=scale.CASE_NAMES, default=scale.CASE_NAMES)

    command = add_benchmark("small", overheads.measure_job_latency, default_repeats=5)
    command.add_argument(
        "--python", type=os.path.abspath, nargs="+", default=[], help="more interpreters with zmr, e.g. with pandas"
    )

    command = add_benchmark("tiny", overheads.measure_task_overhead)
    command.add_argument("--maps", type=int, default=5000, help="number of map tasks")
    command.add_argument("--pairs", type=int, nargs="+", default=[10, 500], help="number of pairs per map task")

    command = add_benchmark("loop", loop.measure_action_loop)
    command.add_argument("--rounds", type=int, default=200, help="number of rounds (%(default)s)")
    command.add_argument("--cases", nargs="+", choices=loop.CASE_NAMES, default=loop.CASE_NAMES)

    command = add_benchmark("stragglers", overheads.measure_stragglers)
    command.add_argument("--seconds", type=float, default=2, help="duration of a map task on a healthy worker")

    command = add_benchmark("formats", formats.compare_formats, default_repeats=5)
    command.add_argument("names", nargs="*", help="run only these formats")
    command.add_argument("--records", type=int, default=200_000, help="number of records")

    command = add_benchmark("shapes", shapes.measure_shapes, default_repeats=3)
    command.add_argument("names", nargs="*", help="run only the shapes whose names contain one of these")
    command.add_argument("--records", type=int, default=400_000, help="number of records (%(default)s)")
    command.add_argument("--scaling", action="store_true", help="also run each shape on ten times as many records")

    command = add_benchmark("chart", chart.draw_chart)
    command.add_argument("json", type=parse_path)
    command.add_argument("svg", type=parse_path)
    return parser


def main() -> None:
    """Run the benchmark that the command line names."""
    arguments = build_parser().parse_args()
    os.chdir(PROJECT_ROOT)  # The job module is resolved against the working directory.
    # SystemExit unwinds the context managers that stop the daemons.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    arguments.run_benchmark(arguments)


if __name__ == "__main__":
    main()
