"""The lease of a running job protects its output directory from jobs on the same host and on other hosts."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import zmr
from tests.support import webhdfs
from tests.support.cluster import run_zmr, start_zmr, wait_for_command, wait_until
from tests.support.gated_job import GATED_JOB


def submit_from_another_host(gated_job, output, monkeypatch):
    """Run a job that cannot see the first job's processes or file locks, and return its error message."""
    monkeypatch.setattr("socket.gethostname", lambda: "another-host")
    monkeypatch.setattr("fcntl.flock", lambda *arguments: None)
    options = {"input": gated_job.directory / "in.txt", "scratch": gated_job.directory / "scratch", "sequential": True}
    with pytest.raises(zmr.JobFailed) as failure:
        zmr.run(zmr.Job(), output=output, overwrite=True, **options)
    return str(failure.value)


def test_sequential_job_holds_lease_on_remote_store(gated_job, monkeypatch):
    with webhdfs.serve_webhdfs() as (url, _):
        options = gated_job.build_options(output=f"{url}/out")
        gated_job.close_gates("map7")
        command = start_zmr("submit", GATED_JOB, sequential=True, json=True, **options)
        try:
            gated_job.wait_at_gate("map7")
            messages = [
                run_zmr(
                    "submit",
                    GATED_JOB,
                    exit_status=2,
                    overwrite=True,
                    **gated_job.build_options(output=f"{url}/out", gates=gated_job.directory),
                ).stderr,
                submit_from_another_host(gated_job, f"{url}/out", monkeypatch),
            ]
        finally:
            gated_job.open_gates()
            report = wait_for_command(command).report

    assert all(report["id"] in message for message in messages)


def test_job_waiting_for_slot_renews_its_lease(start_cluster, gated_job, tmp_path, monkeypatch):
    cluster, gate = start_cluster(1), tmp_path / "gate"
    gate.touch()
    (tmp_path / "job.py").write_text(
        "import os, time, zmr\n"
        "def wait_for_gate(key, values):\n"
        f"    while os.path.exists({str(gate)!r}):\n"
        "        time.sleep(0.01)\n"
        "    yield key\n"
        "job = zmr.Job(map=lambda line: [(line, 1)], reduce=wait_for_gate, reducers=1)\n"
    )
    job_ids = []
    for name in ("running", "waiting"):  # The first job occupies the only reduce slot.
        options = {"input": tmp_path / "in.txt", "output": tmp_path / name, "detach": True}
        job_ids.append(cluster.submit_job(tmp_path / "job.py", **options).report["id"])
        wait_until(lambda: len(cluster.list_completed_tasks("map-")) == len(job_ids), "the job's map")

    assert job_ids[1] in submit_from_another_host(gated_job, tmp_path / "waiting", monkeypatch)
    gate.unlink()

    wait_until(lambda: [report.state for report in cluster.list_reports()] == ["done", "done"], "both jobs")
    cluster.wait_until_clean()


def test_lease_is_renewed_with_store_settings_from_client_environment(embedded_cluster, tmp_path, monkeypatch):
    (tmp_path / "in").write_text("line\n")
    gate = tmp_path / "gate"
    gate.touch()

    def wait_for_gate(line):
        while gate.exists():
            time.sleep(0.01)
        yield line

    with webhdfs.serve_webhdfs() as (url, hdfs), ThreadPoolExecutor(1) as executor:
        hdfs.token = "token"
        monkeypatch.setenv("ZMR_WEBHDFS_TOKEN", hdfs.token)
        job = zmr.Job(map=wait_for_gate, reducers=0)
        future = executor.submit(embedded_cluster.run, job, input=tmp_path / "in", output=f"{url}/out")
        try:
            wait_until(lambda: future.done() or any("/renewal-" in path for path in list(hdfs.nodes)), "a renewal")
        finally:
            gate.unlink()

        assert future.result().state == "done"
