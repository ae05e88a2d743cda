"""Failed and cancelled jobs retain their completed work, and a resumed run may have different options."""

import os
import signal

import pytest

import zmr
from tests.support.cluster import run_zmr, start_zmr, wait_for_command, wait_until, write_file
from tests.support.gated_job import GATED_JOB

JOB_SOURCE = """
    import os, zmr

    def parse_line(line):
        yield "sum", int(line)

    def check_failure_flag(pair):
        assert not os.path.exists(os.environ["FAILURE_FLAG"])
        yield pair

    def job(stage_count: int = 1):
        first_stage = zmr.Job(map=parse_line, combine=sum)
        return first_stage.then(map=check_failure_flag) if stage_count == 2 else first_stage
"""


@pytest.fixture
def job_file(tmp_path):
    """A job that sums integers, with an optional second stage that fails on request."""
    return write_file(tmp_path / "sum_job.py", JOB_SOURCE)


@pytest.fixture
def options(tmp_path):
    """The options of a job with five map tasks, of which the last has a bad record."""
    return {
        "input": write_file(tmp_path / "in.txt", "1\n2\n3\n4\nx\n"),
        "output": tmp_path / "out",
        "split_size": "2B",
        "env": [f"FAILURE_FLAG={tmp_path / 'flag'}"],
    }


@pytest.fixture(params=["embedded", "sequential", "cluster"])
def runner(request, tmp_path, start_cluster):
    """The options that select a runner with one slot, and its scratch directory."""
    scratch = tmp_path / "scratch"
    if request.param == "cluster":
        cluster = start_cluster(0, resume_wait="0s")
        cluster.add_worker(scratch=scratch, slots=1)
        return cluster.connection_options, scratch
    return {"scratch": scratch, **({"slots": 1} if request.param == "embedded" else {"sequential": True})}, scratch


def list_map_outputs(scratch):
    """Return the paths of the map output files in `scratch`."""
    return list(scratch.glob("maps-*/[0-9]*"))


def test_failed_job_retains_map_output_until_resumed(job_file, options, runner):
    runner_options, scratch = runner
    with pytest.raises(zmr.JobFailed) as failure:
        zmr.run(job_file, **options, **runner_options)
    assert failure.value.report.steps[0].maps.completed == 4

    report = zmr.run(job_file, resume=True, skip_bad_records=1, **options, **runner_options)

    assert report.steps[0].maps.reused == 4
    assert list(zmr.read(options["output"])) == [["sum", 10]]
    wait_until(lambda: not list(scratch.glob("maps-*")), "the map output to be deleted")


def test_overwriting_failed_job_deletes_only_its_map_output(job_file, options, runner, tmp_path):
    runner_options, scratch = runner
    with pytest.raises(zmr.JobFailed):
        zmr.run(job_file, **options | {"output": tmp_path / "other"}, **runner_options)
    other_outputs = set(list_map_outputs(scratch))
    with pytest.raises(zmr.JobFailed):
        zmr.run(job_file, **options, **runner_options)
    assert (len(other_outputs), len(list_map_outputs(scratch))) == (4, 8)

    report = zmr.run(job_file, overwrite=True, skip_bad_records=1, **options, **runner_options)

    assert report.steps[0].maps.reused == 0
    wait_until(lambda: set(list_map_outputs(scratch)) == other_outputs, "the map output to be deleted")


def test_map_output_of_failed_job_is_evicted_above_keep_maps_size(job_file, options, start_cluster):
    cluster = start_cluster(0)
    cluster.add_worker(keep_maps_size="1B")

    cluster.submit_job(job_file, exit_status=1, **options)

    cluster.wait_until_clean()
    assert len(cluster.list_completed_tasks("map-")) == 4


def test_resume_with_skip_limit_below_completed_stage_count_fails_only_that_job(job_file, options, tmp_path):
    options["param"] = {"stage_count": 2}
    with zmr.Cluster(slots=1, scratch=tmp_path / "scratch") as cluster:
        (tmp_path / "flag").touch()
        with pytest.raises(zmr.JobFailed):
            cluster.run(job_file, skip_bad_records=1, **options)
        (tmp_path / "flag").unlink()

        with pytest.raises(zmr.JobFailed, match=r"skip_bad_records=0.*in\.txt"):
            cluster.run(job_file, resume=True, **options)

        report = cluster.run(job_file, resume=True, skip_bad_records=1, **options)
    assert len(report.skipped) == 1
    assert list(zmr.read(options["output"])) == [["sum", 10]]


def interrupt_at_gate(gated_job, gate, **options):
    """Run the gated job until a task reaches `gate`, send SIGINT, and return the command's stderr."""
    gated_job.close_gates(gate)
    command = start_zmr("submit", GATED_JOB, **gated_job.build_options(), **options)
    gated_job.wait_at_gate(gate)
    os.killpg(command.pid, signal.SIGINT)
    stderr = wait_for_command(command, 130).stderr
    gated_job.open_gates()
    return stderr


def test_sigint_retains_work_of_current_and_earlier_runs(gated_job, runner):
    runner_options, _ = runner

    assert "--resume" in interrupt_at_gate(gated_job, "map3", **runner_options)
    assert "--resume" in interrupt_at_gate(gated_job, "map6", resume=True, **runner_options)
    report = run_zmr("submit", GATED_JOB, resume=True, json=True, **gated_job.build_options(), **runner_options).report

    assert report["steps"][0]["maps"]["reused"] == 6
    gated_job.check_output(report)


def test_sigint_during_resumed_run_retains_completed_stage(tmp_path, options):
    source = f"""
        import pathlib, time, zmr

        def record_call(line):
            with open({str(tmp_path / "calls")!r}, "a") as file:
                file.write(line)
            yield line, 1

        def wait_at_gate(pair):
            assert not pathlib.Path({str(tmp_path / "fail")!r}).exists()
            while pathlib.Path({str(tmp_path / "gate")!r}).exists():
                pathlib.Path({str(tmp_path / "waiting")!r}).touch()
                time.sleep(0.01)
            yield pair

        job = zmr.Job(map=record_call, combine=sum).then(map=wait_at_gate)
    """
    job_file = write_file(tmp_path / "two_stages.py", source)
    (tmp_path / "fail").touch()
    run_zmr("submit", job_file, exit_status=1, **options)
    (tmp_path / "fail").rename(tmp_path / "gate")
    command = start_zmr("submit", job_file, resume=True, **options)
    wait_until((tmp_path / "waiting").exists, "the second stage to start")

    os.killpg(command.pid, signal.SIGINT)

    stderr = wait_for_command(command, 130).stderr
    (tmp_path / "gate").unlink()
    run_zmr("submit", job_file, resume=True, **options)
    assert sorted((tmp_path / "calls").read_text()) == list("1234x")
    assert "--resume" in stderr


def test_cancel_command_retains_completed_maps(gated_job, start_cluster):
    cluster = start_cluster(1, resume_wait="0s")
    gated_job.close_gates("map5")
    job_id = cluster.submit_job(GATED_JOB, detach=True, **gated_job.build_options()).report["id"]
    gated_job.wait_at_gate("map5")

    assert "--resume" in run_zmr("cancel", job_id, **cluster.connection_options).stdout

    gated_job.open_gates()
    assert (
        cluster.submit_job(GATED_JOB, resume=True, **gated_job.build_options()).report["steps"][0]["maps"]["reused"]
        == 5
    )
    cluster.wait_until_clean()
