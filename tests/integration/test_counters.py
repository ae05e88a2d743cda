"""`zmr.count` in threads, in child processes, outside a task, and with a reserved name."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest

import zmr
from tests.support.cluster import write_file


@pytest.fixture(params=["cluster", "sequential"])
def run_map(request, tmp_path, embedded_cluster):
    """Return a function that runs a map function on one record and returns the report."""
    run = embedded_cluster.run if request.param == "cluster" else partial(zmr.run, sequential=True)
    paths = {"input": write_file(tmp_path / "in", "a\n"), "output": tmp_path / "out"}
    return lambda function: run(zmr.Job(map=function, reducers=0), **paths)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_count_in_a_process_pool_is_rejected_only_inside_a_task(run_map, start_method):
    def count_in_child():
        with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as executor:
            return type(executor.submit(zmr.count, "calls").exception()).__name__

    assert count_in_child() == "NoneType"  # Also starts the fork server before the job does.
    report = run_map(lambda _: zmr.count(count_in_child()))

    assert report.counters.get("UsageError") == 1
    assert count_in_child() == "NoneType"


def test_count_in_a_subprocess_is_rejected(run_map):
    def count_in_subprocess(_):
        result = subprocess.run([sys.executable, "-c", "import zmr; zmr.count('calls')"], capture_output=True)
        zmr.count("rejections", int(b"UsageError" in result.stderr))

    assert run_map(count_in_subprocess).counters["rejections"] == 1


def test_counts_from_threads_are_exact(run_map):
    def count_in_threads(_):
        interval_seconds = sys.getswitchinterval()
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as executor:
            for _ in range(4):
                executor.submit(lambda: [zmr.count(str(index // 50)) for index in range(50_000)])
        sys.setswitchinterval(interval_seconds)

    counters = run_map(count_in_threads).counters

    assert [counters[str(index)] for index in range(1000)] == [200] * 1000


@pytest.mark.parametrize("name", ["zmr.output_records", "zmr.custom"])
def test_reserved_counter_name_is_rejected(run_map, name):
    with pytest.raises(zmr.JobFailed, match=name):
        run_map(lambda _: zmr.count(name))


def test_evaluate_inside_a_task_preserves_the_counters_of_the_task(run_map):
    def evaluate_nested_job(line):
        zmr.count("outer")
        zmr.evaluate(zmr.Job(map=lambda _: zmr.count("inner"), reducers=0), [line])
        zmr.count("outer")

    counters = run_map(evaluate_nested_job).counters

    assert (counters["outer"], counters.get("inner"), counters["zmr.input_records"]) == (2, None, 1)


def test_count_outside_a_task_works_after_a_sequential_run():
    environment = dict(os.environ)
    zmr.evaluate(zmr.Job(map=lambda _: zmr.count("calls"), reducers=0), [1])

    assert zmr.count("calls") is None
    assert dict(os.environ) == environment
