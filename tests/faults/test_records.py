"""Records that raise, crash, hang or print, and how they are reported, replayed and skipped."""

import json
import shlex
import subprocess

import pytest

import zmr
from tests.support.cluster import BIN_DIRECTORY, run_zmr, write_file

JOB_SOURCE = """
    import ctypes, os, signal, zmr

    def inject_fault(fault):
        if fault == "raise":
            raise ValueError("injected error")
        if fault == "debug":
            breakpoint()
        if fault == "abort":
            os.abort()
        if fault == "segfault":
            ctypes.string_at(0)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        while fault == "hang":
            pass

    def job(map_faults: dict[int, str] = {}, reduce_faults: dict[int, str] = {}):
        def map_line(line):
            yield int(line), int(line)
            zmr.count("mapped")
            inject_fault(map_faults.get(int(line)))

        def reduce_first(key, values):
            yield key, values[0]
            inject_fault(reduce_faults.get(key))

        return zmr.Job(map=map_line, reduce=reduce_first)
"""
CAUSES = {
    "raise": "injected error",
    "abort": "SIGABRT",
    "segfault": "SIGSEGV",
    "kill": "SIGKILL",
    "hang": "no progress",
}


@pytest.fixture
def submitter(tmp_path):
    """A function that runs the job with faults by record number and by key, and asserts its exit status."""
    job_file = write_file(tmp_path / "job.py", JOB_SOURCE)
    input_file = write_file(tmp_path / "numbers.txt", "".join(f"{value}\n" for value in range(1, 101)))

    def submit_job(exit_status, map_faults=None, reduce_faults=None, **options):
        parameters = [f"map_faults={json.dumps(map_faults or {})}", f"reduce_faults={json.dumps(reduce_faults or {})}"]
        has_hang = "hang" in [*(map_faults or {}).values(), *(reduce_faults or {}).values()]
        options = {"split_size": "100B", "task_timeout": "1s" if has_hang else "1m", "json": True} | options
        return run_zmr(
            "submit",
            job_file,
            input=input_file,
            output=tmp_path / "out",
            param=parameters,
            exit_status=exit_status,
            **options,
        )

    return submit_job


@pytest.mark.parametrize("fault", CAUSES)
def test_map_failure_reports_file_line_and_cause(submitter, fault):
    failure = submitter(1, map_faults={42: fault}).report["failure"]

    assert "numbers.txt, line 42" in failure["message"] and CAUSES[fault] in failure["message"]


@pytest.mark.parametrize("fault", ["raise", "segfault", "hang"])
def test_reduce_failure_reports_key(submitter, fault):
    failure = submitter(1, reduce_faults={42: fault}).report["failure"]

    assert "key 42" in failure["message"] and CAUSES[fault] in failure["message"]
    assert "without this key and all its values" in failure["advice"]


def test_crashing_and_hanging_records_are_skipped_without_output(submitter, tmp_path):
    report = submitter(0, map_faults={42: "abort", 77: "hang"}, skip_bad_records=2).report

    assert sum(value for _, value in zmr.read(tmp_path / "out")) == 4931
    assert report["counters"]["mapped"] == 98
    skipped_records = [json.loads(line) for line in (tmp_path / "out/_skipped.jsonl").read_text().splitlines()]
    assert skipped_records == report["skipped"]
    assert [(entry["where"].rpartition(" ")[2], entry["record"]) for entry in skipped_records] == [
        ("42", "'42'"),
        ("77", "'77'"),
    ]
    assert "SIGABRT" in skipped_records[0]["cause"] and "no progress" in skipped_records[1]["cause"]


def test_failing_reduce_keys_are_skipped_without_output(submitter, tmp_path):
    report = submitter(0, reduce_faults={7: "raise", 8: "kill"}, skip_bad_records=2).report

    assert [key for key, _ in zmr.read(tmp_path / "out")] == [key for key in range(1, 101) if key not in (7, 8)]
    assert [entry["where"] for entry in report["skipped"]] == ["key 7", "key 8"]
    assert report["counters"]["zmr.skipped_keys"] == 2


def test_summary_counts_skipped_keys_and_records_separately_and_ignores_breakpoint(submitter, tmp_path):
    result = submitter(0, map_faults={1: "raise", 2: "debug"}, reduce_faults={7: "raise"}, skip_bad_records=3, json=[])

    assert "Skipped 1 bad record and all values of 1 key: see" in result.stdout
    assert "breakpoint() stops only under --sequential" in result.stderr
    assert [key for key, _ in zmr.read(tmp_path / "out")] == [key for key in range(2, 101) if key != 7]


@pytest.mark.parametrize("fault", ["raise", "abort"])
def test_skip_limit_applies_to_entire_job(submitter, tmp_path, fault):
    failure = submitter(1, map_faults={1: fault, 50: fault, 99: fault}, skip_bad_records=2).report["failure"]

    assert "--skip-bad-records 2" in failure["message"]
    assert not (tmp_path / "out/_SUCCESS").exists()


@pytest.mark.parametrize("parameter", ["map_faults", "reduce_faults"])
def test_replay_command_runs_only_failed_record_with_current_code(submitter, tmp_path, parameter):
    result = submitter(1, **{parameter: {42: "raise"}}, reducers=3)
    arguments = shlex.split(result.report["failure"]["replay"])[1:]
    assert result.report["failure"]["replay"] in result.stderr

    assert "injected error" in run_zmr(*arguments, exit_status=1).stderr
    debugger_result = subprocess.run(
        [BIN_DIRECTORY / "zmr", *arguments, "--pdb"], input="p fault\nq\n", capture_output=True, text=True
    )
    assert "(Pdb) 'raise'" in debugger_result.stdout

    write_file(tmp_path / "job.py", JOB_SOURCE.replace('raise ValueError("injected error")', "return"))
    assert run_zmr(*arguments).stdout == "(42, 42)\n"


def test_replay_requires_environment_variables_of_job(submitter):
    arguments = shlex.split(submitter(1, map_faults={42: "raise"}, env="FACTOR=3").report["failure"]["replay"])[1:]

    assert "FACTOR=..." in run_zmr(*arguments, exit_status=2).stderr
    assert "injected error" in run_zmr(*arguments, exit_status=1, environment={"FACTOR": "3"}).stderr


def test_slow_task_that_makes_progress_does_not_time_out(tmp_path):
    job_file = write_file(
        tmp_path / "job.py", "import time, zmr\njob = zmr.Job(map=lambda line: [(line, time.sleep(0.1))])"
    )

    options = {"input": write_file(tmp_path / "in", "x\n" * 40), "output": tmp_path / "out", "task_timeout": "2s"}
    report = run_zmr("submit", job_file, json=True, **options).report

    assert report["seconds"] > 4 and report["steps"][0]["maps"]["attempts"] == 1


def test_printed_output_is_truncated_in_task_log_and_does_not_affect_job(tmp_path, healthy_cluster):
    job_file = write_file(
        tmp_path / "job.py",
        """
        import os, sys, zmr

        def print_output(line):
            print("printed")
            os.write(1, b"to the descriptor \\xff\\n")
            for _ in range(20_000):
                sys.stderr.write("flood " * 100 + "\\n")
            print("the end")
            yield line, 1

        job = zmr.Job(map=print_output)
        """,
    )

    report = healthy_cluster.submit_job(
        job_file, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out"
    ).report

    assert list(zmr.read(tmp_path / "out")) == [["a", 1]]
    log_lines = run_zmr("logs", report["id"], task="map-0-0", **healthy_cluster.connection_options).stdout.splitlines()
    events = [json.loads(line) for line in log_lines]
    assert [event["event"] for event in events] == ["task.started", "task.printed", "task.succeeded"]
    text = events[1]["text"]
    assert text.startswith("printed\nto the descriptor \ufffd\nflood") and text.endswith("the end\n")
    assert events[1]["bytes"] > 12_000_000 and len(text) < 300_000
