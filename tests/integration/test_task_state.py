"""Process state of user code never leaks from a sample task or a discarded attempt into another attempt."""

import importlib
import sys

import pytest

import zmr
from tests.support.cluster import run_zmr, wait_for_command, wait_until, write_file
from tests.support.scenario import Scenario
from zmr.protocol import worker_messages

RECORD_COUNT = 3000
DEDUPLICATING_JOB = """
    import zmr

    emitted_lines = set()

    def emit_once(line):
        if line not in emitted_lines:
            emitted_lines.add(line)
            yield line, 1

    job = zmr.Job(map=emit_once, partition="range", reducers=3)
"""


@pytest.mark.parametrize("mode", ["cluster", "sequential=True", "--sequential", "evaluate"])
def test_sampling_leaks_no_state_into_map_tasks(tmp_path, monkeypatch, embedded_cluster, mode):
    path = write_file(tmp_path / "deduplicate.py", DEDUPLICATING_JOB)
    lines = [f"{index:05}" for index in range(RECORD_COUNT)]
    paths = {"input": write_file(tmp_path / "in", "\n".join(lines)), "output": tmp_path / "out"}
    monkeypatch.syspath_prepend(tmp_path)
    job = importlib.import_module("deduplicate").job
    try:
        if mode == "cluster":
            embedded_cluster.run(path, **paths)
        elif mode == "sequential=True":
            zmr.run(job, sequential=True, **paths)
        elif mode == "--sequential":
            run_zmr("submit", path, sequential=True, **paths)
        records = zmr.evaluate(job, lines) if mode == "evaluate" else zmr.read(paths["output"])
    finally:
        del sys.modules["deduplicate"]

    assert [key for key, _ in records] == lines
    for part in paths["output"].glob("part-*"):
        assert len(part.read_text().splitlines()) > RECORD_COUNT / 6


def test_map_with_lost_output_is_rerun_without_its_earlier_state(start_cluster, tmp_path):
    cluster, barrier_path = start_cluster(1), write_file(tmp_path / "barrier_path", "")
    source = f"""
        import os, time, zmr

        emitted_lines = set()

        def emit_once(line):
            while line == "3" and os.path.exists({str(barrier_path)!r}):
                time.sleep(0.01)
            if line not in emitted_lines:
                emitted_lines.add(line)
                yield from ((key, int(line)) for key in range(400))

        job = zmr.Job(map=emit_once, reduce=lambda key, values: [list(values)], reducers=40)
    """
    paths = {"input": write_file(tmp_path / "in", "0\n1\n2\n3\n4\n5\n"), "output": tmp_path / "out"}
    command = cluster.start_job(write_file(tmp_path / "job.py", source), split_size="2B", **paths)
    wait_until(lambda: len(cluster.list_completed_tasks("map-")) == 3, "three maps")
    cluster.workers[0].list_map_outputs()[1].unlink()
    barrier_path.unlink()
    wait_for_command(command)

    assert cluster.master.read_events("map.lost")
    assert list(zmr.read(paths["output"])) == [[0, 1, 2, 3, 4, 5]] * 400


def test_only_the_worker_of_a_superseded_attempt_replaces_its_processes():
    scenario = Scenario(2)
    assignments = scenario.capture_messages(worker_messages.AssignTask)
    scenario["h1"].slowdown_factor = 100
    scenario.run_job(8, 2)

    superseded_worker = scenario.list_events("task.killed")[0].fields["worker"]
    assert {message.worker_id for message in assignments if message.body.assignment.process_generation} == {
        superseded_worker
    }


def test_bad_record_is_listed_when_state_from_its_first_call_suppresses_the_second(tmp_path, embedded_cluster):
    seen_lines = set()

    def divide_once(line):
        if line in seen_lines:
            zmr.count("duplicates")
            return
        seen_lines.add(line)
        yield 6 // int(line), line

    input_path, output_directory = write_file(tmp_path / "in", "1\n0\n2\n"), tmp_path / "out"

    report = embedded_cluster.run(
        zmr.Job(map=divide_once), input=input_path, output=output_directory, skip_bad_records=1
    )

    assert list(zmr.read(output_directory)) == [[3, "2"], [6, "1"]]
    assert [skipped.record for skipped in report.skipped] == ["'0'"]
    assert "ZeroDivisionError" in report.skipped[0].cause
    assert "duplicates" not in report.counters
