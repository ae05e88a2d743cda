"""Benchmarks of the engine's overhead when tasks do almost no work: job latency, per-task cost and stragglers."""

import os
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median

import zmr
from benchmarks import engines, usage
from benchmarks.results import ResultTable

_ONE_LINE_JOBS = {
    "per-record": "zmr.Job(map=lambda line: [(word, 1) for word in line.split()], combine=sum)",
    "batch": "zmr.Job(map_batch=lambda batch: {'key': batch['line'], 'value': batch['line']})",
}
_LINE_BYTES = 10
_SLOWDOWN_FACTOR = 10


def measure_job_latency(arguments: Namespace) -> None:
    """Time a one-line job from a cold start and on an idle cluster."""
    table = ResultTable(arguments.results, "small")
    for interpreter in [sys.executable, *arguments.python]:
        has_pandas = any(Path(interpreter).parent.parent.glob("lib/*/site-packages/pandas"))
        with tempfile.TemporaryDirectory() as directory, engines.start_cluster(worker_count=0) as (cluster, client):
            cluster.add_worker(slots=engines.CORE_COUNT, prefix=[interpreter])
            job_path, input_path = Path(directory, "job.py"), Path(directory, "input.txt")
            input_path.write_text("to be or not to be\n")
            options = {"input": input_path, "output": f"{directory}/output", "overwrite": True}
            submit_job = partial(engines.run_zmr_submit, job_path, interpreter=interpreter, **options)
            runners = {
                "cold zmr submit": submit_job,
                "zmr submit, idle cluster": partial(submit_job, **cluster.connection_options),
                "Cluster.run, idle cluster": partial(client.run, job_path, **options),
            }
            for job_name, expression in _ONE_LINE_JOBS.items():
                job_path.write_text(f"import zmr\njob = {expression}\n")
                durations = {
                    name: [engines.time_call(runner) for _ in range(arguments.repeats)]
                    for name, runner in runners.items()
                }
                cells = {"job": job_name, "pandas": "installed" if has_pandas else "absent"}
                table.add_row(cells | {name: median(seconds) for name, seconds in durations.items()}, runs=durations)


def _prepare_single_line_splits(directory: str, map_count: int) -> dict[str, object]:
    """Write `map_count` lines, and return job options that give each line one map task."""
    input_path = Path(directory, "input.txt")
    input_path.write_text("".join(f"{index:0{_LINE_BYTES - 1}}\n" for index in range(map_count)))
    return {"input": input_path, "split_size": _LINE_BYTES, "output": f"{directory}/output", "overwrite": True}


def _emit_pairs(pair_count: int, line: str):
    first_key = int(line)
    for key in range(first_key, first_key + pair_count):
        yield key, 1


def measure_task_overhead(arguments: Namespace) -> None:
    """Measure maps per fetch and CPU time per map over all processes, for 5,000 maps, 500 reducers and tiny regions."""
    table = ResultTable(arguments.results, "tiny")
    with tempfile.TemporaryDirectory() as directory, engines.start_cluster(2, slot_count=1) as (cluster, client):
        options = _prepare_single_line_splits(directory, arguments.maps)
        for pair_count in arguments.pairs:
            map_function = partial(_emit_pairs, pair_count)
            job = zmr.Job(map=map_function, reduce=lambda key, values: [(key, len(values))], reducers=500)
            initial_cpu_seconds = usage.read_cpu_seconds(cluster)
            report = client.run(job, **options)
            cluster.wait_until_clean()
            cpu_ms_per_map = {
                role: 1000 * (seconds - initial_cpu_seconds[role]) / report.maps
                for role, seconds in usage.read_cpu_seconds(cluster).items()
            }
            (stage,) = report.steps
            cells = {
                "pairs per map": pair_count,
                "M": report.maps,
                "R": report.reducers,
                "seconds": report.seconds,
                "maps per fetch": stage.fetched_maps / stage.fetches,
                "CPU ms per map": sum(cpu_ms_per_map.values()),
            }
            table.add_row(cells | cpu_ms_per_map)


def _emit_after_delay(delay_seconds: float, slow_worker: str, line: str):
    if os.environ["WORKER"] == slow_worker:
        delay_seconds *= _SLOWDOWN_FACTOR
    time.sleep(delay_seconds)
    yield line, 1


def measure_stragglers(arguments: Namespace) -> None:
    """Time five waves of sleeping map tasks on eight single-slot workers, one of which is ten times slower."""
    table = ResultTable(arguments.results, "stragglers")
    with tempfile.TemporaryDirectory() as directory, engines.start_cluster(7, slot_count=1) as (cluster, client):
        options = _prepare_single_line_splits(directory, 5 * 8)

        def measure_case(case_name: str, slow_worker: str = "", *, backups: bool = True) -> None:
            job = zmr.Job(map=partial(_emit_after_delay, arguments.seconds, slow_worker))
            report = client.run(job, **options, backups=backups)
            (stage,) = report.steps
            task_count = stage.maps.total + stage.reducers.total
            attempt_count = stage.maps.attempts + stage.reducers.attempts
            baseline_seconds = table.rows[0]["seconds"] if table.rows else report.seconds
            cells = {"workers": case_name, "seconds": report.seconds}
            cells["÷ seven healthy"] = report.seconds / baseline_seconds
            table.add_row(cells | {"tasks": task_count, "extra attempts": attempt_count - task_count})

        # A warm-up job keeps the workers' start-up time out of the first case.
        client.run(zmr.Job(map=partial(_emit_after_delay, 0.1, "")), **options)
        measure_case("seven healthy")
        cluster.add_worker(slots=1)
        measure_case("eight healthy")
        measure_case("one of eight slow", "7")
        measure_case("one of eight slow, no backups", "7", backups=False)
