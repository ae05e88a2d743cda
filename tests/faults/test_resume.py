"""Resumed jobs, and a master that is killed or paused."""

import signal

import psutil

from tests.support.cluster import (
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


def test_completed_maps_are_reused_after_master_is_killed(start_cluster, gated_job):
    gated_job.set_map_count(20)
    cluster = start_cluster(2, listen=f"127.0.0.1:{find_free_port()}")
    gated_job.close_gates("map18", "map19")
    command = cluster.start_job(GATED_JOB, resume=True, **gated_job.build_options())
    wait_until(lambda: len(cluster.list_completed_tasks("map-")) == 18, "90% of the maps")

    cluster.restart_master()
    cluster.master.wait_for_event("worker.joined", 2)
    gated_job.open_gates()
    report = wait_for_command(command).report

    assert sorted(event["task"] for event in cluster.list_completed_tasks("map-")) == ["map-0-18", "map-0-19"]
    assert report["steps"][0]["maps"]["reused"] == 18
    gated_job.check_output(report)
    cluster.wait_until_clean()

    repeated_report = cluster.submit_job(GATED_JOB, resume=True, **gated_job.build_options()).report
    assert repeated_report["id"] == report["id"] and len(cluster.list_completed_tasks("map-")) == 2


def test_new_workers_recover_map_output_of_terminated_cluster(start_cluster, gated_job):
    scratch = gated_job.directory / "scratch"
    old_cluster = start_cluster(0, client_wait="1s")
    old_cluster.add_worker(scratch=scratch)
    gated_job.close_gates("map6")
    command = old_cluster.start_job(GATED_JOB, resume=True, **gated_job.build_options())
    wait_until(lambda: len(old_cluster.list_completed_tasks("map-")) == 6)
    old_cluster.close()
    wait_for_command(command, 3)
    gated_job.open_gates()

    new_cluster = start_cluster(0)
    new_cluster.add_worker(scratch=scratch)
    new_cluster.add_worker(scratch=scratch)
    report = new_cluster.submit_job(GATED_JOB, resume=True, **gated_job.build_options()).report

    assert report["steps"][0]["maps"]["reused"] == 6 and len(new_cluster.list_completed_tasks("map-")) == 2
    gated_job.check_output(report)


def kill_after_first_reduce(gated_job, options):
    """Open one reduce gate at a time, and kill the run once a reduce has committed. Return the commit count."""

    def list_reached_gates():
        return [name for name in gates if gated_job.list_workers_at_gate(name)]

    gates = [f"reduce{key}" for key in range(12)]
    gated_job.close_gates(*gates)
    command = start_zmr("submit", GATED_JOB, slots=1, **options)
    while True:
        name = wait_until(list_reached_gates)[0]
        if commit_records := list(gated_job.output.rglob("commit-*")):
            break
        gates.remove(name)
        gated_job.open_gates(name)
    descendants = psutil.Process(command.pid).children(recursive=True)
    command.kill()
    wait_for_command(command, -signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, descendants)), "the killed run's processes to exit")
    gated_job.open_gates()
    return len(commit_records)


def test_killed_embedded_run_retains_completed_maps_and_reduces(gated_job):
    options = gated_job.build_options(reducers=12) | {"scratch": gated_job.directory / "scratch"}
    commit_count = kill_after_first_reduce(gated_job, options)

    assert "--resume" in run_zmr("submit", GATED_JOB, exit_status=2, **options).stderr
    report = run_zmr("submit", GATED_JOB, resume=True, json=True, **options).report

    stage_report = report["steps"][0]
    assert (stage_report["maps"]["reused"], stage_report["maps"]["attempts"]) == (8, 0)
    assert (
        stage_report["reducers"]["reused"] == commit_count > 0
        and stage_report["reducers"]["attempts"] == 12 - commit_count
    )
    gated_job.check_output(report, reducers=12)
    assert not list((gated_job.directory / "scratch").iterdir())


def test_completed_reduces_of_nondeterministic_maps_are_not_mixed_with_new_reduces(gated_job):
    options = gated_job.build_options(reducers=12, random_keys=True)
    assert kill_after_first_reduce(gated_job, options | {"scratch": gated_job.directory / "lost"})

    run_zmr("submit", GATED_JOB, resume=True, scratch=gated_job.directory / "new", **options)

    assert gated_job.list_items() == list(range(400))


def test_resume_skips_completed_stage_and_rejects_changed_job(tmp_path):
    source = """
        import os, pathlib, zmr

        def record_call(line):
            with open(os.environ["CALL_LOG"], "a") as file:
                file.write(line)
            yield line, 1

        def check_failure_flag(pair):
            assert not os.path.exists(os.environ["CALL_LOG"] + "-fail")
            yield pair

        def job(version: int = 1):
            return zmr.Job(map=record_call, combine=sum).then(map=check_failure_flag)
    """
    job_file, call_log = write_file(tmp_path / "job.py", source), tmp_path / "call_log"
    options = {
        "input": write_file(tmp_path / "in", "a\nb\na\n"),
        "output": tmp_path / "out",
        "env": f"CALL_LOG={call_log}",
    }
    (tmp_path / "call_log-fail").touch()
    run_zmr("submit", job_file, exit_status=1, **options)
    (tmp_path / "call_log-fail").unlink()

    def get_resume_error(job_file=job_file, **changes):
        return run_zmr("submit", job_file, resume=True, exit_status=2, **options | changes).stderr

    assert "code" in get_resume_error(write_file(tmp_path / "new/job.py", source + "    CHANGED = True"))
    assert "parameters" in get_resume_error(param="version=2")
    assert "input" in get_resume_error(input=write_file(tmp_path / "other", "a\n"))
    run_zmr("submit", job_file, resume=True, **options)

    assert call_log.read_text() == "aba"
    assert b"".join(read_part_files(tmp_path / "out").values()) == b'["a",2]\n["b",1]\n'


def test_paused_master_declares_no_worker_lost(start_cluster, gated_job):
    cluster = start_cluster(2)
    gated_job.close_gates("map7")
    command = cluster.start_job(GATED_JOB, **gated_job.build_options())
    gated_job.wait_at_gate("map7")

    cluster.master.pause_process_tree()
    # A second cluster signals when the worker timeout has elapsed.
    timer_cluster = start_cluster(1)
    timer_cluster.workers[0].pause_process_tree()
    timer_cluster.master.wait_for_event("worker.lost")
    cluster.master.resume_process_tree()
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report)
    assert not cluster.master.read_events("worker.lost")


def test_second_job_with_same_output_directory_is_rejected_on_any_cluster(healthy_cluster, gated_job):
    gated_job.close_gates("map7")
    command = healthy_cluster.start_job(GATED_JOB, **gated_job.build_options())
    gated_job.wait_at_gate("map7")
    job_id = healthy_cluster.list_reports()[-1].id

    assert (
        job_id
        in healthy_cluster.submit_job(GATED_JOB, exit_status=2, overwrite=True, **gated_job.build_options()).stderr
    )
    assert job_id in run_zmr("submit", GATED_JOB, exit_status=2, overwrite=True, **gated_job.build_options()).stderr
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report)
