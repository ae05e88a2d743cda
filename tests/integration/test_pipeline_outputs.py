"""Jobs with several sinks, end to end: pipeline files, and a commit task that is killed at each step."""

import itertools
import json
import os
import shutil

import pytest

import zmr
from tests.support.cluster import run_zmr, wait_until, write_file
from tests.support.store_fixtures import local_root, read_files, s3_client, s3_root  # noqa: F401
from zmr.storage.job_output import find_report

PIPELINE = """
import zmr

def parse(line):
    return int(line)

numbers = zmr.read_text("in.txt").map(parse)
job = [
    numbers.filter(lambda number: number % 2).write_jsonl("odd", lazy=True),
    numbers.map(lambda number: {"square": number**2}).write_parquet("squares", lazy=True),
]
"""
EXPECTED_RECORDS = [[1, 3], [{"square": 1}, {"square": 4}, {"square": 9}]]


@pytest.fixture
def pipeline_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "in.txt", "1\n2\n3\n")
    write_file(tmp_path / "code/pipeline.py", PIPELINE)
    return "code/pipeline.py"


def read_outputs(*outputs):
    return [list(zmr.read(output)) for output in outputs or ("odd", "squares")]


@pytest.mark.parametrize("sequential", [False, True])
def test_submit_runs_pipeline_file_and_lists_each_output(pipeline_file, tmp_path, sequential):
    flags = ["--sequential"] * sequential
    outcome, odd_line, squares_line = run_zmr("submit", pipeline_file, *flags).stdout.splitlines()

    assert read_outputs() == EXPECTED_RECORDS
    assert outcome.startswith("Done in ")
    assert odd_line.startswith("  2 records") and odd_line.endswith(f" in {tmp_path}/odd")
    assert squares_line.startswith("  3 records") and squares_line.endswith(f" in {tmp_path}/squares")
    assert run_zmr("submit", pipeline_file, "--resume", *flags).stdout.startswith("Nothing ran, since all outputs")


def test_detached_pipeline_file_runs_on_cluster(pipeline_file, healthy_cluster):
    job_id = healthy_cluster.submit_job(pipeline_file, detach=True).report["id"]

    assert wait_until(lambda: find_report(os.path.abspath("odd"))).id == job_id
    assert read_outputs() == EXPECTED_RECORDS


def test_plan_of_pipeline_file_writes_nothing(pipeline_file):
    assert json.loads(run_zmr("plan", pipeline_file, json=True).stdout)["input_bytes"] == 6
    assert sorted(os.listdir()) == ["code", "in.txt"]


def test_failed_pipeline_file_can_be_replayed_and_resumed(pipeline_file, tmp_path, embedded_cluster):
    write_file(tmp_path / "in.txt", "1\n2\nx\n3\n")
    with pytest.raises(zmr.JobFailed) as error:
        embedded_cluster.run(pipeline_file)

    replay_arguments = error.value.report.failure.replay.split()[1:]
    assert "invalid literal" in run_zmr(*replay_arguments, exit_status=1, cwd="/").stderr
    embedded_cluster.run(pipeline_file, resume=True, skip_bad_records=1)
    assert read_outputs() == EXPECTED_RECORDS


def test_first_load_of_pipeline_file_determines_output_paths(pipeline_file, tmp_path, embedded_cluster):
    source = """
import time, zmr

def job(prefix):
    return [zmr.read_text("in.txt").write_text(f"{prefix}-{time.time_ns()}", lazy=True)]
"""
    report = embedded_cluster.run(write_file(tmp_path / "code/timestamp.py", source), param={"prefix": "copy"})

    assert [str(path) for path in tmp_path.glob("copy-*")] == [report.output]
    assert read_outputs(report.output) == [["1", "2", "3"]]


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ("code/pipeline.py", {"input": "in.txt", "output": "out"}, "is a pipeline, which names its own inputs"),
        ("code/pipeline.py", {"output": "out"}, "defines a list of sinks, omit"),
        ("code/pipeline.py", {"input": "in.txt"}, "defines a list of sinks, omit"),
        ("zmr.examples.grep", {"param": {"pattern": "a"}}, "is a zmr.Job, so .*input and .*output are required"),
    ],
)
def test_paths_come_from_either_job_file_or_options(pipeline_file, embedded_cluster, job, options, message):
    with pytest.raises((zmr.UsageError, zmr.JobFailed), match=message):
        embedded_cluster.run(job, **options)

    assert sorted(os.listdir()) == ["code", "in.txt"]


def test_exception_in_pipeline_file_is_reported_with_its_line(pipeline_file, tmp_path):
    write_file(tmp_path / pipeline_file, "import zmr\n1 / 0\n")

    failure = json.loads(run_zmr("submit", pipeline_file, "--sequential", "--json", exit_status=2).stdout)["failure"]

    assert "ZeroDivisionError" in failure["message"] and 'pipeline.py", line 2' in failure["detail"]


def test_resume_runs_nothing_until_an_output_is_deleted(pipeline_file, embedded_cluster):
    def run_sinks():
        numbers = zmr.read_text("in.txt").map(int).persist()
        sinks = [numbers.write_jsonl("numbers", lazy=True), numbers.map(str).write_text("text", lazy=True)]
        report = embedded_cluster.run(sinks, resume=True)
        assert [(output.record_count, output.format) for output in report.outputs] == [(3, "jsonl"), (3, "lines")]
        return report

    first_report = run_sinks()
    assert run_sinks().id == first_report.id

    shutil.rmtree("text")
    assert run_sinks().id != first_report.id
    assert read_outputs("numbers", "text") == [[1, 2, 3], ["1", "2", "3"]]


CRASHING_PIPELINE = """
import itertools, os, signal, sys, zmr

call_indexes = itertools.count()

def is_change(event, arguments):
    if event == "http.client.send":
        return bytes(arguments[1][:4]) in (b"PUT ", b"POST", b"DELE")
    return event in ("os.rename", "os.link")

def is_committing():
    frames = sys._current_frames().values()
    return any(frame.f_code.co_name == "commit_job" for top in frames for frame, _ in walk_stack(top))

def kill_commit_task(event, arguments):
    if is_change(event, arguments) and os.path.lexists(CONTROL) and is_committing():
        call_index, recovery = os.readlink(CONTROL).split()
        if next(call_indexes) == int(call_index):
            os.unlink(CONTROL)
            if recovery == "resume":
                os.symlink("0 resume", CONTROL)  # Every retry is killed too, so the job fails.
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_commit_task)

def job(first_output, second_output, value):
    records = zmr.from_items([value])
    return [records.write_jsonl(first_output, lazy=True), records.map(str.upper).write_text(second_output, lazy=True)]
"""


@pytest.mark.parametrize("recovery", ["retry", "resume"])
@pytest.mark.parametrize("store", ["local", pytest.param("s3", marks=pytest.mark.services)])
@pytest.mark.timeout(600)
def test_killed_commit_task_loses_no_output(request, tmp_path, store, recovery):
    root, control_path = request.getfixturevalue(f"{store}_root"), tmp_path / "control"
    source = f"from traceback import walk_stack\nCONTROL = {str(control_path)!r}\n{CRASHING_PIPELINE}"
    job_file = write_file(tmp_path / "code/crashing.py", source)
    outputs = {"first_output": f"{root}/first", "second_output": f"{root}/second"}
    # The unit tests kill the commit at every call. STRIDE=1 does so here.
    stride = int(os.environ.get("STRIDE", 4 if store == "local" else 29))

    with zmr.Cluster(slots=1) as cluster:
        cluster.run(job_file, param=outputs | {"value": "initial"})
        for call_index in itertools.count(0, stride):
            value, control = f"value {call_index}", f"{call_index:03} {recovery}"
            control_path.symlink_to(control)
            try:
                cluster.run(job_file, param=outputs | {"value": value}, overwrite=True)
            except zmr.JobFailed:
                assert recovery == "resume"
                assert len({report.id for output in outputs.values() if (report := find_report(output))}) <= 1
            was_killed = not control_path.is_symlink() or os.readlink(control_path) != control
            control_path.unlink(missing_ok=True)
            if recovery == "resume":
                cluster.run(job_file, param=outputs | {"value": value}, resume=True)

            assert read_outputs(*outputs.values()) == [[value], [value.upper()]]
            assert not [name for output in outputs.values() for name in read_files(output) if "_temporary" in name]
            if not was_killed:
                break
    assert call_index > 10
