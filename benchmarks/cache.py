"""A daily pipeline with `cache_directory`: the cost of filling the cache, and of a run after each kind of change."""

import shutil
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import zmr
from benchmarks.loop import CLEANUP_WAIT_SECONDS, read_cpu_seconds
from benchmarks.results import ResultTable
from zmr.units import MB

_DAY_COUNT = 30
_EVENT_BYTES = 100
_EVENTS_PER_VISIT = 5
_PAGE_COUNT = 5000
_JOB_FILE = Path(__file__).with_name("daily_job.py")


class _Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    records: list[Any]


def _prepare_logs(data_directory: Path, size_bytes: int) -> list[Path]:
    """Return 31 files of page views, of which 30 total about `size_bytes`."""
    directory = data_directory / f"daily-{size_bytes / MB:g}MB"
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"day-{day:02}.jsonl" for day in range(_DAY_COUNT + 1)]
    visit_count = max(1, size_bytes // (_DAY_COUNT * _EVENT_BYTES * _EVENTS_PER_VISIT))
    for day, path in enumerate(paths):
        if not path.exists():
            rng, shape = np.random.default_rng(day), (visit_count, _EVENTS_PER_VISIT)
            users = rng.integers(0, 5 * visit_count, visit_count).repeat(_EVENTS_PER_VISIT)
            timestamps = (
                day * 86_400 + rng.integers(0, 80_000, (visit_count, 1)) + rng.integers(0, 900, shape)
            ).ravel()
            pages, sizes = (_PAGE_COUNT ** rng.random(len(users))).astype(int), rng.integers(1, 90_000, len(users))
            rows = np.column_stack([users, timestamps, pages, sizes])[timestamps.argsort()].tolist()
            template = '{"user":"u%07d","ts":%d,"page":"/p/%d","bytes":%d,"status":200,"agent":"Mozilla/5.0"}\n'
            path.with_suffix(".unfinished").write_text("".join(template % tuple(row) for row in rows))
            path.with_suffix(".unfinished").rename(path)
    return paths


def _measure_run(cluster: zmr.Cluster, pipeline: str, directory: Path, *, has_cache: bool) -> _Measurement:
    param = {"pipeline": pipeline, "logs": str(directory / "logs"), "output": str(directory / "output")}
    cache_directory = directory / "cache" if has_cache else ""
    initial_cpu_seconds, start_time = read_cpu_seconds(), time.perf_counter()
    cluster.run(directory / _JOB_FILE.name, param=param, overwrite=True, cache_directory=cache_directory)
    seconds = time.perf_counter() - start_time
    time.sleep(CLEANUP_WAIT_SECONDS)
    return _Measurement(seconds, read_cpu_seconds() - initial_cpu_seconds, list(zmr.read(param["output"])))


def _create_project(directory: Path, log_paths: list[Path]) -> None:
    (directory / "logs").mkdir(parents=True)
    shutil.copy(_JOB_FILE, directory)
    for path in log_paths:
        (directory / "logs" / path.name).symlink_to(path)


def _measure_cases(cluster: zmr.Cluster, pipeline: str, paths: list[Path], directory: Path) -> dict[str, _Measurement]:
    """Run each case once, and exit if a cached output differs from the uncached one."""
    _create_project(directory, paths[:_DAY_COUNT])
    measure_run = partial(_measure_run, cluster, pipeline, directory)
    results = {"no cache": measure_run(has_cache=False)}
    results |= {name: measure_run(has_cache=True) for name in ("first run", "no change")}
    pairs = [(results[name].records, results["no cache"].records) for name in ("first run", "no change")]
    if pipeline == "sessions":
        (directory / _JOB_FILE.name).write_text(_JOB_FILE.read_text().replace("// 60", "// 120"))
        results["last stage edited"] = measure_run(has_cache=True)
        expected_records = [row | {"time": row["time"] // 2} for row in results["no cache"].records]
        pairs.append((results["last stage edited"].records, expected_records))
    else:
        (directory / "logs" / paths[-1].name).symlink_to(paths[-1])
        results["31st file"] = measure_run(has_cache=True)
        pairs.append((results["31st file"].records, measure_run(has_cache=False).records))
    if any(records != expected_records for records, expected_records in pairs):
        raise SystemExit("the cached and the uncached output differ")
    return results


def measure_cache(arguments: Namespace) -> None:
    """Time runs with a cache on 30 daily files: the first, one with no change, an edit, and a 31st file."""
    paths = _prepare_logs(arguments.data, arguments.size)
    if arguments.prepare:
        return
    table = ResultTable(arguments.results, "cache", size=arguments.size)
    with tempfile.TemporaryDirectory(dir=arguments.data) as directory, zmr.Cluster() as cluster:
        _create_project(Path(directory, "warm-up"), paths[:1])
        _measure_run(cluster, "traffic", Path(directory, "warm-up"), has_cache=True)
        for name in ("sessions", "traffic"):
            directories = [Path(directory, f"{name}-{index}") for index in range(arguments.repeats)]
            rounds = [_measure_cases(cluster, name, paths, project) for project in directories]
            seconds = {case: min(results[case].seconds for results in rounds) for case in rounds[0]}
            cpu_seconds = {case: min(results[case].cpu_seconds for results in rounds) for case in rounds[0]}
            for case in seconds:
                base = "no cache" if case in ("no cache", "first run") else "first run"
                cells = {"pipeline": name, "run": case, "seconds": seconds[case], "CPU seconds": cpu_seconds[case]}
                percentages = {"time %": 100 * seconds[case] / seconds[base]}
                percentages["CPU %"] = 100 * cpu_seconds[case] / cpu_seconds[base]
                table.add_row(cells | percentages | {"relative to": base})
