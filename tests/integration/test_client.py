"""What a client reports when it loses the master, its exit statuses, and its effect on the calling process."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import zmr
from tests.support.cluster import run_zmr, wait_for_command, write_file
from tests.support.gated_job import GATED_JOB


def test_lost_connection_is_a_connection_error_while_the_job_continues(start_cluster, gated_job):
    cluster = start_cluster(1, heartbeat="250ms", dead_after="1s", client_wait="1s")
    gated_job.close_gates("map0")
    options = gated_job.build_options()
    del options["no_backups"]
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(zmr.run, GATED_JOB, **options, **cluster.connection_options)
        gated_job.wait_at_gate("map0")
        [report] = cluster.list_reports()
        for daemon in (*cluster.workers, cluster.master):
            daemon.pause_process_tree()
        error = future.exception()
    for daemon in (cluster.master, *cluster.workers):
        daemon.resume_process_tree()
    gated_job.open_gates()

    assert isinstance(error, ConnectionError)
    assert isinstance(error, zmr.MasterUnreachable)
    assert report.id in str(error)
    run_zmr("logs", report.id, follow=True, exit_status=0, **cluster.connection_options)
    assert gated_job.list_items() == list(range(50 * gated_job.map_count))


def test_master_restart_without_its_state_gives_exit_status_3_and_no_report(start_cluster, gated_job):
    cluster = start_cluster(0, dead_after="60s")
    client = cluster.start_job(GATED_JOB, **gated_job.build_options())
    job_id = cluster.master.wait_for_event("job.submitted")["job"]
    client.stderr.readline()  # The line with the job id shows that the submission was acknowledged.
    cluster.master.kill_process()
    shutil.rmtree(cluster.state_directory)
    cluster.start_master()

    result = wait_for_command(client, exit_status=3)

    assert result.stdout == ""
    assert job_id in result.stderr


@pytest.mark.parametrize(
    ("source", "expected_status"),
    [("job = zmr.Job(map=lambda line: [(line, 1)])", 0), ("job = zmr.Job(map=lambda line: 1 / 0)", 1), ("job = 1", 2)],
)
def test_following_logs_exits_with_the_status_of_the_job(tmp_path, healthy_cluster, source, expected_status):
    job = write_file(tmp_path / "job.py", f"import zmr\n{source}")
    paths = {"input": write_file(tmp_path / "in", "a\n"), "output": tmp_path / "out"}
    job_id = run_zmr("submit", job, detach=True, **paths, **healthy_cluster.connection_options).stdout.strip()

    run_zmr("logs", job_id, follow=True, exit_status=expected_status, **healthy_cluster.connection_options)
    run_zmr("logs", job_id, exit_status=0, **healthy_cluster.connection_options)


def test_closing_a_cluster_does_not_interrupt_a_blocking_write(healthy_cluster):
    script = """
import os, select, sys, threading, zmr

def drain_pipe(descriptor):
    select.select([descriptor], [], [])
    threading.Event().wait(0.1)  # The interruption is asynchronous, so the write must stay blocked meanwhile.
    while os.read(descriptor, 1 << 20):
        pass

for _ in range(5):
    read_end, write_end = os.pipe()
    threading.Thread(target=drain_pipe, args=[read_end]).start()
    zmr.Cluster(master=sys.argv[1], key=sys.argv[2]).close()
    print(os.write(write_end, bytes(200_000)))
    os.close(write_end)
"""
    command = [sys.executable, "-c", script, *healthy_cluster.connection_options.values()]

    assert subprocess.check_output(command, text=True, timeout=60).split() == ["200000"] * 5


@pytest.mark.parametrize("variables", [{}, {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}])
def test_job_runs_when_warnings_are_errors(tmp_path, variables):
    script = "import zmr; zmr.run('zmr.examples.word_count', input='in', output='out'); print(list(zmr.read('out')))"
    write_file(tmp_path / "in", "a a\n")
    environment = os.environ | variables | {"PYTHONWARNINGS": "error"}

    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
    )

    assert (result.stdout, result.stderr) == ("[('a', '2')]\n", "")
