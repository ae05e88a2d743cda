"""`cluster.submit`, `cluster.get_job` and `zmr wait`."""

import contextlib

import pytest

import zmr
from tests.support.cluster import run_zmr
from tests.support.gated_job import GATED_JOB


def build_keywords(gated_job):
    options = gated_job.build_options()
    del options["no_backups"]
    return options


def test_job_outlives_its_client(healthy_cluster, gated_job):
    connection_options = healthy_cluster.connection_options
    gated_job.close_gates("map0")
    with zmr.Cluster(**connection_options) as cluster:
        job_id = cluster.submit(GATED_JOB, **build_keywords(gated_job)).id

    with zmr.Cluster(**connection_options) as cluster:
        handle = cluster.get_job(job_id)
        with pytest.raises(TimeoutError, match=job_id):
            handle.wait(timeout=0)
        assert isinstance(handle, zmr.JobHandle) and handle.get_report().state == "running"
        gated_job.open_gates()
        report = handle.wait()
        with pytest.raises(zmr.UsageError, match="unknown job id missing"):
            cluster.get_job("missing")

    assert report.counters["lines"] == gated_job.map_count
    assert handle.cancel() == handle.get_report() == report
    assert str(gated_job.output) in run_zmr("wait", job_id, **connection_options).stdout


def test_wait_raises_for_a_cancelled_job(embedded_cluster, gated_job):
    gated_job.close_gates("map0")
    handle = embedded_cluster.submit(GATED_JOB, **build_keywords(gated_job))

    assert handle.cancel().state == "cancelled"
    with pytest.raises(zmr.JobFailed, match=f"job {handle.id} was cancelled") as raised:
        embedded_cluster.get_job(handle.id).wait()
    assert "--" not in str(raised.value)


def test_error_from_wait_names_keywords(embedded_cluster, tmp_path):
    (tmp_path / "notes.txt").touch()
    handle = embedded_cluster.submit([zmr.from_items(["a"]).write_text(tmp_path, lazy=True)])

    with pytest.raises(zmr.JobFailed, match="add overwrite=True"):
        handle.wait()


def test_submitted_sinks_need_no_work_directory(healthy_cluster, tmp_path):
    letters = zmr.from_items(["a", "b"]).map(str.upper).persist()
    with contextlib.closing(zmr.Cluster(**healthy_cluster.connection_options)) as cluster:
        report = cluster.submit([letters.write_text(tmp_path / name, lazy=True) for name in "xy"]).wait()

    assert [list(zmr.read(output.path)) for output in report.outputs] == [["A", "B"], ["A", "B"]]
