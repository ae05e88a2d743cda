"""`zmr submit` from the command line: results, progress, usage errors and interrupts."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import zlib

import psutil
import pytest

from tests.integration import WORD_COUNT
from tests.support.cluster import (
    BIN_DIRECTORY,
    build_flags,
    find_free_port,
    is_running,
    read_part_files,
    run_zmr,
    start_zmr,
    wait_for_command,
    wait_until,
    write_file,
)
from tests.support.gated_job import GATED_JOB


@pytest.fixture
def input_file(tmp_path):
    return write_file(tmp_path / "in.txt", "b a\nc a\n")


def get_single_error(result):
    """Assert that a command printed one error and no engine traceback, and return the message."""
    assert result.stdout == ""
    assert result.stderr.count("error: ") == 1, result.stderr
    assert "/zmr/executor/" not in result.stderr and "/zmr/cli/" not in result.stderr
    return result.stderr.partition("error: ")[2]


def test_job_runs_without_configuration_and_stores_its_report_in_success_file(tmp_path, input_file):
    result = run_zmr("submit", WORD_COUNT, input="in.txt", output="out", json=True, cwd=tmp_path)

    [(name, content)] = read_part_files(tmp_path / "out").items()
    stored_report = json.loads((tmp_path / "out/_SUCCESS").read_text())
    stages = [stage | {"heaviest_keys": []} for stage in result.report["steps"]]
    assert stored_report | {"dependencies": ""} == result.report | {"steps": stages, "heaviest_keys": [], "outputs": []}
    assert result.report["files"] == [
        {"name": name, "size": len(content), "checksum": f"crc32:{zlib.crc32(content):08x}"}
    ]
    assert [result.report[field] for field in ("version", "state", "maps", "reducers")] == [1, "done", 1, 1]
    assert result.report["counters"]["zmr.input_records"] == 2
    assert [key for key in result.report["heaviest_keys"] if key["key"] == "'a'"]
    assert sorted(os.listdir(tmp_path / "out")) == ["_SUCCESS", name]


@pytest.mark.parametrize("mode", [{"slots": 1}, {"sequential": True}])
def test_resuming_a_completed_job_reports_that_nothing_ran(tmp_path, input_file, mode):
    options = {"input": input_file, "output": tmp_path / "out", "resume": True, **mode}

    first_stdout, second_stdout = (run_zmr("submit", WORD_COUNT, **options).stdout for _ in range(2))

    assert first_stdout.startswith("Done in ")
    assert second_stdout == "Nothing ran, since the output was complete: " + first_stdout.partition(": ")[2]


def test_typed_parameters_local_modules_files_and_variables_reach_the_tasks(tmp_path, input_file, healthy_cluster):
    write_file(tmp_path / "code/helper.py", "from tools.nested import SUFFIX")
    write_file(tmp_path / "code/tools/__init__.py", "")
    write_file(
        tmp_path / "code/tools/nested.py",
        "import pathlib\nSUFFIX = pathlib.Path(__file__).with_name('suffix').read_text()",
    )
    write_file(tmp_path / "code/tools/suffix", "!")
    write_file(tmp_path / "data/table.txt", "from a file")
    job = write_file(
        tmp_path / "code/my-job.py",
        """
        import datetime, os, zmr

        def job(repeat_count: int, day: datetime.date, tags: list[str], verbose: bool = False, ratio=0.5):
            def describe_line(line):
                import helper
                file_content = open("table.txt").read()
                text = line * repeat_count + helper.SUFFIX
                yield [text, day.month, tags, verbose, ratio, file_content, os.environ["X"]]
            return zmr.Job(map=describe_line, reducers=0)
        """,
    )
    params = ["repeat_count=2", "day=2024-03-01", 'tags=["a"]', "verbose=true", "ratio=2"]
    options = {"input": input_file, "param": params, "file": tmp_path / "data/table.txt", "env": "X=a=b"}

    healthy_cluster.submit_job(job, output=tmp_path / "out", **options)
    run_zmr("submit", job, output=tmp_path / "seq", sequential=True, **options)

    first_record = json.loads(run_zmr("cat", tmp_path / "out").stdout.splitlines()[0])
    assert first_record == ["b ab a!", 3, ["a"], True, 2.0, "from a file", "a=b"]
    assert read_part_files(tmp_path / "out") == read_part_files(tmp_path / "seq")


@pytest.mark.parametrize(
    ("source", "options", "exit_status", "expected"),
    [
        ("job = zmr.Job()", {"input": "missing.txt"}, 2, ["missing.txt"]),
        ("job = zmr.Job()", {"input": "*.nothing"}, 2, ["*.nothing"]),
        ("job = zmr.Job()", {"memory": "lots"}, 2, ["'lots' is not a size"]),
        ("job = zmr.Job()", {"no_such_flag": 1}, 2, ["--no-such-flag"]),
        ("job = zmr.Job()", {"python": "/no/such/python"}, 2, ["/no/such/python"]),
        ("job = zmr.Job(write='xml')", {}, 2, ["xml", "jsonl"]),
        ("task = zmr.Job()", {}, 2, ["job.py defines no `job`"]),
        ("def job(:", {}, 2, ["SyntaxError", 'job.py", line 2']),
        ("import no_such_module", {}, 2, ["no_such_module", sys.executable, os.uname().nodename]),
        ("def job(size: int): return zmr.Job()", {"param": "size=x"}, 2, ["--param size must be of type int"]),
        ("def job(size: int): return zmr.Job()", {}, 2, ["needs --param size="]),
        ("job = zmr.Job(map=lambda line: [({}, 1)])", {}, 1, ["in.txt, line 1", "dict"]),
        ("job = zmr.Job(map=lambda line: ('ab', 'cd'))", {}, 1, ["in.txt, line 1", "yield"]),
        (
            "job = zmr.Job(map=lambda line: [(line, 1 // (line != 'c a'))])",
            {},
            1,
            ["in.txt, line 2", "ZeroDivisionError", '{directory}/job.py", line 2', "zmr replay"],
        ),
    ],
)
def test_invalid_input_prints_one_error_and_leaves_no_output(
    tmp_path, input_file, source, options, exit_status, expected
):
    write_file(tmp_path / "job.py", f"import zmr\n{source}\n")

    result = run_zmr(
        "submit", "job.py", cwd=tmp_path, exit_status=exit_status, **{"input": input_file, "output": "out"} | options
    )

    message = get_single_error(result)
    for fragment in expected:
        assert fragment.format(directory=tmp_path) in message
    assert not read_part_files(tmp_path / "out") and not (tmp_path / "out/_SUCCESS").exists()


def test_failed_job_can_be_fixed_and_resubmitted(tmp_path, input_file):
    write_file(tmp_path / "job.py", "import zmr\njob = zmr.Job(map=lambda line: [(line, 1 / 0)])")
    run_zmr("submit", "job.py", input=input_file, output="out", cwd=tmp_path, exit_status=1)
    write_file(tmp_path / "job.py", "import zmr\njob = zmr.Job(map=lambda line: [(line, 1)])")

    run_zmr("submit", "job.py", input=input_file, output="out", cwd=tmp_path)

    assert run_zmr("cat", tmp_path / "out").stdout == '["b a",1]\n["c a",1]\n'


def test_job_completes_if_stderr_is_closed_or_stdout_is_replaced(tmp_path, gated_job):
    gated_job.close_gates("map7")
    command = start_zmr("submit", GATED_JOB, **gated_job.build_options())
    command.stderr.close()
    gated_job.wait_at_gate("map7")
    gated_job.open_gates()
    assert command.wait() == 0 and (gated_job.output / "_SUCCESS").exists()

    job = write_file(tmp_path / "job.py", "import sys, zmr\nsys.stdout = object()\njob = zmr.Job(reducers=0)")
    run_zmr("submit", job, input=gated_job.directory / "in.txt", output=tmp_path / "copy")


def test_summary_counts_the_records_of_the_last_stage(tmp_path, input_file):
    job = write_file(
        tmp_path / "job.py", "import zmr\njob = zmr.Job(reducers=0).then(map=lambda _: [(0, 1)], combine=sum)"
    )

    assert ": 1 record (" in run_zmr("submit", job, input=input_file, output=tmp_path / "out").stdout


def test_missing_job_file_is_named_in_the_error(tmp_path, input_file):
    assert "nope.py" in get_single_error(
        run_zmr("submit", "nope.py", input=input_file, output=tmp_path / "out", exit_status=2)
    )


def test_invalid_key_or_unreachable_master_is_reported(tmp_path, input_file, healthy_cluster):
    def get_error(**overrides):
        options = healthy_cluster.connection_options | overrides
        return get_single_error(
            run_zmr("submit", WORD_COUNT, input=input_file, output=tmp_path / "out", exit_status=2, **options)
        )

    run_zmr("keygen", tmp_path / "other")
    assert "refuses this key" in get_error(key=tmp_path / "other/client.key")
    assert "needs client.key" in get_error(key=healthy_cluster.key_directory / "worker.key")
    assert "not a zmr key file" in get_error(key=input_file)
    assert "No such file" in get_error(key=tmp_path / "none.key")
    assert "no zmr master answers" in get_error(master=f"127.0.0.1:{find_free_port()}")
    assert "HOST:PORT" in get_error(master="localhost")


@pytest.mark.parametrize("mode", [{}, {"sequential": True}])
def test_ctrl_c_cancels_the_job_and_leaves_no_process_or_file(tmp_path, gated_job, mode):
    """No map has completed, so there is no work to keep."""
    gated_job.close_gates(*(f"map{index}" for index in range(gated_job.map_count)))
    command = start_zmr("submit", GATED_JOB, scratch=tmp_path / "scratch", **gated_job.build_options(), **mode)
    gated_job.wait_at_gate("map0")
    child_processes = psutil.Process(command.pid).children(recursive=True)
    assert list((tmp_path / "scratch").glob("maps-*")) and (child_processes or mode)

    os.killpg(command.pid, signal.SIGINT)

    stderr = wait_for_command(command, 130).stderr
    assert "Traceback" not in stderr and "--resume" not in stderr
    assert not any(map(is_running, child_processes))
    assert not list((tmp_path / "scratch").iterdir())
    assert not gated_job.output.exists()


def test_ctrl_c_cancels_a_job_on_a_cluster(gated_job, healthy_cluster):
    gated_job.close_gates(*(f"map{index}" for index in range(gated_job.map_count)))
    command = healthy_cluster.start_job(GATED_JOB, **gated_job.build_options())
    gated_job.wait_at_gate("map0")

    command.send_signal(signal.SIGINT)

    wait_for_command(command, 130)
    assert healthy_cluster.list_reports()[-1].state == "cancelled"
    healthy_cluster.wait_until_clean(allow_map_output=True)  # Other tests' failed jobs retain map output.
    assert not gated_job.output.exists()


def test_progress_is_live_on_a_terminal_and_plain_elsewhere(gated_job):
    gated_job.close_gates("map7")
    terminal, child_terminal = pty.openpty()
    arguments = [BIN_DIRECTORY / "zmr", "submit", GATED_JOB, *build_flags(**gated_job.build_options())]
    command = subprocess.Popen(
        arguments, stderr=child_terminal, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}
    )
    os.close(child_terminal)
    terminal_output = b""
    while b"7/8" not in terminal_output:
        terminal_output += os.read(terminal, 65536)
    gated_job.open_gates()
    with contextlib.suppress(OSError):
        while os.read(terminal, 65536):
            pass
    os.close(terminal)
    assert "━".encode() in terminal_output and b"\x1b[" in terminal_output
    assert command.communicate()[0].startswith(b"Done in")

    gated_job.close_gates("map7")
    piped_command = start_zmr("submit", GATED_JOB, overwrite=True, **gated_job.build_options())
    line = piped_command.stderr.readline()
    gated_job.open_gates()
    wait_for_command(piped_command)
    assert "map " in line and "\x1b" not in line


def test_embedded_cluster_prints_task_output_to_stderr(tmp_path, input_file):
    write_file(tmp_path / "job.py", "import zmr\njob = zmr.Job(map=lambda line: print('read\\x1b[2J', line))")

    result = run_zmr("submit", "job.py", input=input_file, output="out", cwd=tmp_path)

    assert "read\\x1b[2J b a\nread\\x1b[2J c a\n" in result.stderr


def test_flag_overrides_environment_which_overrides_settings_file(tmp_path, input_file):
    config = write_file(tmp_path / "zmr.toml", "reducers = 2")

    def get_reducer_count(environment, **options):
        arguments = ("plan", WORD_COUNT, "--config", config)
        result = run_zmr(*arguments, input=input_file, json=True, environment=environment, **options)
        return json.loads(result.stdout)["reducers"]

    assert get_reducer_count({}) == 2
    assert get_reducer_count({"ZMR_REDUCERS": "3"}) == 3
    assert get_reducer_count({"ZMR_REDUCERS": "3"}, reducers=4) == 4


def test_plan_prints_statistics_and_runs_no_task(tmp_path, gated_job):
    gated_job.set_map_count(100)

    statistics = json.loads(
        run_zmr("plan", GATED_JOB, json=True, workers=3, **gated_job.build_options(reducers=2)).stdout
    )

    assert statistics == {
        "input_bytes": 400,
        "maps": 100,
        "reducers": 2,
        "region_table_bytes": 200,
        "mean_region_bytes": 2,
        "workers": 3,
        "fetches": 8,
    }
    assert not gated_job.output.exists() and not list(gated_job.gate_directory.iterdir())


def test_neither_daemon_loads_pyarrow(tmp_path, input_file, healthy_cluster):
    healthy_cluster.submit_job(WORD_COUNT, input=input_file, output=tmp_path / "out", reducers=3)

    def has_loaded_arrow(process):
        return any("libarrow" in memory_map.path for memory_map in process.memory_maps())

    for daemon in (healthy_cluster.master, *healthy_cluster.workers):
        assert not has_loaded_arrow(psutil.Process(daemon.process.pid))
    fork_server = psutil.Process(healthy_cluster.workers[0].process.pid).children()[0]
    assert wait_until(lambda: has_loaded_arrow(fork_server))
