"""A worker bounds the memory of idle task processes, and counts scratch files on tmpfs."""

import tempfile
from pathlib import Path

import pytest

import zmr
from tests.support.cluster import run_zmr, wait_until, write_file

JOB_COUNT = 6


@pytest.mark.parametrize("options", [{}, {"env": "NAME=value"}])
def test_idle_processes_are_bounded_and_their_jobs_retain_leases(start_cluster, tmp_path, options):
    cluster, gate_path = start_cluster(1), write_file(tmp_path / "gate", "")
    source = f"""
        import os, time, zmr

        def wait_for_gate(key, values):
            while os.path.exists({str(gate_path)!r}):
                time.sleep(0.01)
            yield key

        job = zmr.Job(map=lambda line: [(line, 1)], reduce=wait_for_gate, reducers=1)
    """
    job_path, input_path = write_file(tmp_path / "job.py", source), write_file(tmp_path / "in", "a\n")
    outputs = [tmp_path / f"out-{index}" for index in range(JOB_COUNT)]
    job_ids = []
    for output in outputs:  # The first job occupies the only reduce slot, so the others wait after their map.
        result = cluster.submit_job(job_path, input=input_path, output=output, detach=True, **options)
        job_ids.append(result.report["id"])
        wait_until(lambda: len(cluster.list_completed_tasks("map-")) == len(job_ids), "the job's map")

    # The daemon, its fork server, the lease holder, and two task processes, which with --env have a server each.
    max_process_count = 7 if options else 5
    wait_until(lambda: len(cluster.workers[0].list_process_tree()) <= max_process_count, "idle processes to stop", 10)
    with pytest.raises(zmr.JobFailed, match=job_ids[1]):
        zmr.run(job_path, input=input_path, output=outputs[1], overwrite=True, **cluster.connection_options)
    gate_path.unlink()
    run_zmr("logs", job_ids[-1], follow=True, **cluster.connection_options)
    wait_until(lambda: all(report.state != "running" for report in cluster.list_reports()), "the jobs to end")

    assert [list(zmr.read(output)) for output in outputs] == [["a"]] * JOB_COUNT
    cluster.wait_until_clean()


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
@pytest.mark.parametrize("file_type", ["TemporaryFile", "NamedTemporaryFile"])
def test_scratch_files_on_tmpfs_count_towards_the_memory_limit(start_cluster, tmp_path, file_type):
    source = f"""
        import tempfile, time, zmr

        def write_temporary_file(line):
            with tempfile.{file_type}() as file:
                for _ in range(int(line)):
                    file.write(bytes(1_000_000))
                time.sleep(0.5 if line == "1" else 10)  # The monitor only polls.
            yield line

        job = zmr.Job(map=write_temporary_file, reducers=0)
    """
    job_path, cluster = write_file(tmp_path / "job.py", source), start_cluster(0, max_tries=1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        worker = cluster.add_worker(scratch=scratch, memory_limit="250MB")
        Path(scratch, "unrelated").write_bytes(bytes(250_000_000))

        cluster.submit_job(job_path, input=write_file(tmp_path / "small", "1\n"), output=tmp_path / "small-out")
        result = cluster.submit_job(job_path, 1, input=write_file(tmp_path / "large", "250\n"), output=tmp_path / "out")

        assert scratch in result.stderr and "tmpfs" in result.stderr
        assert worker.process.poll() is None
