"""Benchmarks of time and memory on inputs far larger than a task's memory budget."""

import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks import engines, usage
from benchmarks.results import ResultTable
from zmr.units import MB

CASE_NAMES = ("once", "ten-times", "partition", "join")
_JOIN_BYTES = 20_000_000 * 12


def measure_large_inputs(arguments: Namespace) -> None:
    """Run links at 1x and 10x --size with --memory=256MB, a 250 MB partition, and a join on a 20-million-row key."""
    low_memory = {"memory": "256MB"}
    cases = {
        "once": ("streamed-links", arguments.size, low_memory),
        "ten-times": ("streamed-links", 10 * arguments.size, low_memory),
        "partition": ("one-partition", 250 * MB, {"reducers": 1}),
        "join": ("hot-join", _JOIN_BYTES, low_memory),
    }
    inputs_by_case = {name: engines.prepare_inputs(arguments.data, *cases[name][:2]) for name in arguments.cases}
    if arguments.prepare:
        return
    table = ResultTable(arguments.results, "scale")
    for case_name, input_directories in inputs_by_case.items():
        workload_name, _, options = cases[case_name]
        # Each case needs a new cluster, because the high-water mark of a process never decreases.
        with tempfile.TemporaryDirectory() as directory, engines.start_cluster() as (cluster, client):
            run = engines.WorkloadRun(workload_name, input_directories, Path(directory, "output"))
            with usage.track_peak_memory(cluster) as peak_bytes_by_role:
                report = client.run(engines.JOB_MODULE, **run.build_options(), **options)
        counters = report.counters
        cells = {
            "case": f"{case_name}: {workload_name}",
            "input MB": report.steps[0].input_bytes // MB,
            "records": counters["zmr.input_records"],
            "shuffle MB": counters["zmr.shuffle_bytes"] // MB,
            "R": report.reducers,
            "memory": options.get("memory", "default"),
            "seconds": report.seconds,
            "map spills": counters.get("zmr.map_spills", 0),
            "reduce spills": counters.get("zmr.reduce_spills", 0),
        }
        table.add_row(cells | {f"{role} MB": peak_bytes // MB for role, peak_bytes in peak_bytes_by_role.items()})
