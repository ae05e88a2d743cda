"""A sequential run provides the same environment as a task process."""

import shlex
import subprocess
import sys
import time

import pytest

import zmr
from tests.support.cluster import BIN_DIRECTORY, TIMEOUT_SECONDS, build_flags, read_part_files, run_zmr, write_file

ECHO_JOB = """
    import zmr

    def job(word: str = "default"):
        def emit_word(line):
            print("debug output")
            yield word

        return zmr.Job(map=emit_word, reducers=0)
"""


@pytest.fixture
def echo_arguments(tmp_path):
    """The command-line arguments of a sequential run that writes its parameter to `out`."""
    options = build_flags(input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out", sequential=True)
    return ["submit", str(write_file(tmp_path / "job.py", ECHO_JOB)), *options]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (["TZ=JST-9"], [9, "utf-8"]),
        (["TZ=UTC", "OPENBLAS_NUM_THREADS=2", "LC_ALL=C", "PYTHONUTF8=0"], [0, "ascii"]),
        (["TZ=UTC", "LC_ALL=", "LC_CTYPE=C"], [0, "utf-8"]),
    ],
)
def test_sequential_run_has_the_time_zone_locale_and_thread_count_of_a_task(tmp_path, env, expected):
    job = write_file(
        tmp_path / "job.py",
        """
        import datetime, sys, numpy as np, zmr

        vector = np.random.default_rng(1).random(1_000_000)
        properties = datetime.datetime.fromtimestamp(0).hour, sys.getfilesystemencoding(), float(vector @ vector)
        job = zmr.Job(map=lambda _: [properties], reducers=0)
        """,
    )
    options = {"input": write_file(tmp_path / "in", "a\n"), "env": env, "environment": {"LC_ALL": "C.UTF-8"}}

    run_zmr("submit", job, output=tmp_path / "out", **options)
    run_zmr("submit", job, output=tmp_path / "sequential", sequential=True, **options)

    assert list(zmr.read(tmp_path / "out")) == [[*expected, pytest.approx(333_329.041)]]
    assert read_part_files(tmp_path / "out") == read_part_files(tmp_path / "sequential")


def test_sequential_run_restores_the_time_zone(tmp_path):
    job = zmr.Job(map=lambda _: [time.localtime(0).tm_min], reducers=0)
    initial_time, options = time.localtime(0), {"input": write_file(tmp_path / "in", "a\n"), "output": tmp_path / "out"}

    zmr.run(job, sequential=True, env={"TZ": "ODD-9:07"}, **options)

    assert list(zmr.read(tmp_path / "out")) == [7] and time.localtime(0) == initial_time


@pytest.mark.parametrize("env", [{"A=B": "1"}, {"": "1"}, {"A": "a\0b"}, {1: "1"}])
def test_invalid_environment_variable_is_rejected(tmp_path, env):
    with pytest.raises(zmr.UsageError, match=r"^env cannot set"):
        zmr.run("zmr.examples.word_count", input=tmp_path, output=tmp_path / "out", env=env, sequential=True)


def test_options_are_decoded_in_the_user_locale_and_task_output_goes_to_stderr(tmp_path, echo_arguments):
    result = run_zmr(*echo_arguments, param="word=café", env=["LC_ALL=C", "PYTHONUTF8=0"], json=True)

    assert list(zmr.read(tmp_path / "out")) == ["café"]
    assert result.report["state"] == "done" and "debug output" in result.stderr


def test_config_file_may_be_a_pipe(tmp_path, echo_arguments):
    command = [BIN_DIRECTORY / "zmr", *echo_arguments, "--config", "/dev/stdin"]

    subprocess.run(command, input=b'param = {word = "set"}', check=True, timeout=TIMEOUT_SECONDS)

    assert list(zmr.read(tmp_path / "out")) == ["set"]


def test_debugger_breakpoints_are_preserved(tmp_path, echo_arguments):
    launcher = "import pdb; from zmr.cli.main import main; pdb.runcall(main)"
    command = [sys.executable, "-c", launcher, *echo_arguments, "--env", "NEW=1"]
    debugger_commands = f"break {tmp_path / 'job.py'}:6\ncontinue\n!print('stopped at', line)\nclear 1\ncontinue\n"

    result = subprocess.run(command, input=debugger_commands, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    assert "stopped at a" in result.stdout and "PYTHONHASHSEED=0" in result.stderr


def test_replay_requires_the_thread_count_variable_of_the_job(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    job = write_file(tmp_path / "job.py", "import zmr\njob = zmr.Job(map=lambda line: [(1 / 0, 1)])\n")
    options = {"input": write_file(tmp_path / "in", "a\n"), "output": tmp_path / "out", "env": "OMP_NUM_THREADS=2"}
    report = run_zmr("submit", job, sequential=True, json=True, exit_status=1, **options).report

    assert "put OMP_NUM_THREADS=..." in run_zmr(*shlex.split(report["failure"]["replay"])[1:], exit_status=2).stderr


@pytest.mark.parametrize("module_path", ["statistics.py", "statistics/__init__.py"])
def test_module_that_shadows_the_standard_library_is_rejected(tmp_path, module_path):
    write_file(tmp_path / "lib/statistics.py", "")
    job = write_file(tmp_path / "job.py", "import statistics, lib.statistics, zmr\njob = zmr.Job()\n")
    options = {"input": write_file(tmp_path / "in", ""), "output": tmp_path / "out", "sequential": True}
    zmr.run(job, **options)
    write_file(tmp_path / module_path, "")

    with pytest.raises(zmr.UsageError, match=f"both a standard module and {tmp_path}/statistics"):
        zmr.run(job, overwrite=True, **options)


def test_audit_hook_is_silent_at_interpreter_exit_under_a_profiler(tmp_path):
    source = """
        import sys, zmr

        call_names = []
        # Reading `f_code` raises an audit event, also during shutdown.
        sys.setprofile(lambda frame, event, argument: call_names.append(frame.f_code.co_name))
        zmr.run(zmr.Job(map=lambda line: [(line, 1)]), input=sys.argv[1], output=sys.argv[2], sequential=True)
    """
    script = write_file(tmp_path / "script.py", source)
    command = [sys.executable, script, write_file(tmp_path / "in", "a\n"), tmp_path / "out"]

    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    assert (result.returncode, result.stderr) == (0, "")
