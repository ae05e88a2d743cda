"""Benchmark engines. An engine is a context manager that yields a function that times a `WorkloadRun` in seconds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmr
from benchmarks import PROJECT_ROOT, dataset_jobs
from benchmarks.inputs import prepare_input
from benchmarks.workloads import WORKLOADS
from tests.support.cluster import Cluster, build_flags
from zmr.units import MB

CORE_IDS = sorted(os.sched_getaffinity(0))
CORE_COUNT = len(CORE_IDS)
JOB_MODULE = "benchmarks.jobs"
_NAMESPACE_PREFIX = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@dataclass(frozen=True)
class WorkloadRun:
    """A workload with its input and output directories."""

    workload_name: str
    input_directories: Sequence[Path]
    output_directory: Path

    def build_options(self, *, batch: bool = False) -> dict[str, Any]:
        """Return the keyword arguments of `zmr.run`. With `batch`, the job uses batch functions."""
        workload = WORKLOADS[self.workload_name]
        prefixes = ["users=", "orders="] if workload.job_type == "join" else [""]
        return workload.zmr_options | {
            "input": [f"{prefix}{path}" for prefix, path in zip(prefixes, self.input_directories, strict=True)],
            "output": self.output_directory,
            "param": [f"name={self.workload_name}", f"batch={batch}"],
        }


type TimedRunner = Callable[[WorkloadRun], float]
type Engine = AbstractContextManager[TimedRunner]


def prepare_inputs(data_directory: Path, workload_name: str, size_bytes: float) -> list[Path]:
    """Return the workload's input directories, generating those that do not exist."""
    workload = WORKLOADS[workload_name]
    directories = [prepare_input(data_directory, workload.input_name, size_bytes * workload.size_factor)]
    if workload.job_type == "join":
        directories.insert(0, prepare_input(data_directory, "users", min(size_bytes / 20, 15 * MB)))
    return directories


def time_call(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """Call `function` and return the elapsed wall-clock seconds."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def run_zmr_submit(
    job: str | Path, *, interpreter: str = sys.executable, prefix: Sequence[str] = (), **options: Any
) -> None:
    """Run `zmr submit` with `options` as flags, and exit if it fails."""
    command = [*prefix, interpreter, "-m", "zmr", "submit", str(job), *build_flags(**options)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


@contextmanager
def start_cluster(worker_count: int = 1, slot_count: int = CORE_COUNT) -> Iterator[tuple[Cluster, zmr.Cluster]]:
    """Start master and worker daemons on loopback TCP. Yield the cluster and a connected client."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(directory, worker_count, slots=slot_count, log_level="info") as cluster,
        zmr.Cluster(**cluster.connection_options) as client,
    ):
        yield cluster, client


@contextmanager
def open_cluster_engine(
    worker_count: int = 1, slot_count: int = CORE_COUNT, *, batch: bool = False
) -> Iterator[TimedRunner]:
    """Run workloads on one cluster of daemons."""
    with start_cluster(worker_count, slot_count) as (_, client):
        yield lambda run: time_call(client.run, JOB_MODULE, **run.build_options(batch=batch))


@contextmanager
def open_dataset_engine(*, idiomatic: bool = False) -> Iterator[TimedRunner]:
    """Run workloads as datasets, on one cluster of daemons."""
    with start_cluster() as (_, client):

        def time_run(run: WorkloadRun) -> float:
            paths = {"path": str(run.input_directories[0]), "output": str(run.output_directory)}
            return time_call(
                client.run, dataset_jobs.job, param={"name": run.workload_name, "idiomatic": idiomatic, **paths}
            )

        yield time_run


@contextmanager
def open_api_engine() -> Iterator[TimedRunner]:
    """Run each workload with `zmr.run`, which starts a new embedded cluster."""
    yield lambda run: time_call(zmr.run, JOB_MODULE, **run.build_options())


@contextmanager
def open_embedded_engine() -> Iterator[TimedRunner]:
    """Run workloads on one embedded cluster."""
    with zmr.Cluster() as cluster:
        yield lambda run: time_call(cluster.run, JOB_MODULE, **run.build_options())


@contextmanager
def open_cli_engine(core_count: int = CORE_COUNT, **options: Any) -> Iterator[TimedRunner]:
    """Run each workload with `zmr submit`, pinned to `core_count` cores."""
    prefix = ["taskset", "--cpu-list", ",".join(map(str, CORE_IDS[:core_count]))]
    yield lambda run: time_call(run_zmr_submit, JOB_MODULE, prefix=prefix, **run.build_options(), **options)


@contextmanager
def open_external_engine(name: str, interpreter: str) -> Iterator[TimedRunner]:
    """Run workloads in one warm Spark, DuckDB or Polars process, in a network namespace that has only loopback."""
    read_fd, write_fd = os.pipe()
    with (
        tempfile.TemporaryDirectory() as directory,
        open(f"{directory}/log", "w+") as log_file,
        open(read_fd) as responses,
        subprocess.Popen(
            [*_NAMESPACE_PREFIX, interpreter, "-m", "benchmarks.other_engines", name, str(write_fd)],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            text=True,
            cwd=directory,
            pass_fds=[write_fd],
            env=os.environ | {"PYTHONPATH": str(PROJECT_ROOT), "SPARK_LOCAL_DIRS": directory},
        ) as process,
    ):
        os.close(write_fd)

        def read_response() -> str:
            response = responses.readline()
            if not response:
                sys.exit(f"{name} failed:\n{Path(log_file.name).read_text()[-4000:]}")
            return response

        def time_run(run: WorkloadRun) -> float:
            request = [run.workload_name, run.input_directories, run.output_directory]
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return float(read_response())

        read_response()  # The first line signals the end of the warm-up.
        yield time_run
