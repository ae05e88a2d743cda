"""The CPU time of many shapes of keys, values, files and operators, relative to that of integer keys.

Each case runs in this process. The time of the same case on a few records is subtracted as start-up cost.
Runs of integer keys alternate with those of each case, since the speed of a shared host varies.
"""

import importlib
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.results import ResultTable

_STARTUP_RECORDS = 100
_BASELINE_NAME = "integer keys"


def _measure_record_nanoseconds(case: Callable[[Any], object], inputs: Any, startup_inputs: Any) -> float:
    durations = []
    for case_inputs in (startup_inputs, inputs):
        start_ns = time.process_time_ns()
        case(case_inputs)
        durations.append(time.process_time_ns() - start_ns)
    return float((durations[1] - durations[0]) / inputs.record_count)


def measure_shapes(arguments: Namespace) -> None:
    """Measure the CPU time of many shapes of keys, values, files and operators, relative to integer keys."""
    # As a top-level module, because each job would otherwise package `benchmarks` and the tests that it imports.
    sys.path.append(str(Path(__file__).parent))
    cases = importlib.import_module("shape_cases")
    table = ResultTable(arguments.results, "shapes")
    with tempfile.TemporaryDirectory() as directory:
        record_counts = [_STARTUP_RECORDS, arguments.records, *[arguments.records * 10] * arguments.scaling]
        startup_inputs, *all_inputs = (cases.Inputs(Path(directory, str(count)), count) for count in record_counts)
        for name, case in cases.CASES.items():
            if arguments.names and not any(part in name for part in arguments.names):
                continue
            runs = [(cases.CASES[_BASELINE_NAME], all_inputs[0]), *((case, inputs) for inputs in all_inputs)]
            for warmed_case, _ in runs[:2]:
                warmed_case(startup_inputs)
            rounds = [
                [_measure_record_nanoseconds(*run, startup_inputs) for run in runs] for _ in range(arguments.repeats)
            ]
            baseline_ns, record_ns, *scaled_ns = map(median, zip(*rounds, strict=True))
            cells = {"shape": name, "ns per record": round(record_ns), "ratio": record_ns / baseline_ns}
            table.add_row(cells | ({"ns per record at 10x": round(scaled_ns[0])} if scaled_ns else {}))
