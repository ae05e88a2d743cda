"""Functional tests of the benchmark harness. They assert nothing about timing."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def test_suite_verifies_record_and_batch_jobs_and_chart_shows_each_workload(tmp_path, pytestconfig):
    def run_benchmark(*arguments):
        subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=pytestconfig.rootpath, check=True)

    directory_flags = f"--data={tmp_path}", f"--results={tmp_path}"
    run_benchmark("suite", "--size=200KB", "--repeats=1", *directory_flags, "--engines", "zmr", "zmr-batch")
    (results_path,) = tmp_path.glob("suite-*.json")
    run_benchmark("chart", results_path, tmp_path / "chart.svg")

    row_names = [row["workload"] for row in json.loads(results_path.read_text())["rows"]]
    assert row_names == ["words", "links", "sort", "visits", "geometric mean"]
    assert set(row_names[:-1]) < set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


def test_benchmark_exits_when_outputs_differ_or_are_unsorted(tmp_path):
    from benchmarks.comparisons import time_engines
    from benchmarks.engines import WorkloadRun

    def make_runner(*part_contents):
        def write_parts(run):
            run.output_directory.mkdir()
            for index, text in enumerate(part_contents):
                (run.output_directory / f"part-{index}").write_text(text)
            return 1.0

        return write_parts

    def compare_outputs(workload_name, **runners):
        time_engines(WorkloadRun(workload_name, [], tmp_path / workload_name), runners, repeat_count=1)

    compare_outputs("words", first=make_runner("a\nb\n"), second=make_runner("b\n", "a\n"))
    with pytest.raises(SystemExit, match="differ"):
        compare_outputs("words", first=make_runner("a\nb\n"), second=make_runner("a\nc\n"))
    with pytest.raises(SystemExit, match="not sorted"):
        compare_outputs("sort", first=make_runner("b\n", "a\n"))
