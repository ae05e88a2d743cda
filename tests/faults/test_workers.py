"""Workers that are killed, paused, drained or added, or that lose map output."""

import os
import signal
import socket

import pytest

import zmr
from tests.support.cluster import find_free_port, read_part_files, run_zmr, wait_for_command, wait_until, write_file
from tests.support.gated_job import GATED_JOB


def block_last_map(cluster, gated_job, **settings):
    """Start the job with its last map task blocked, and return the command once all other maps have completed."""
    gate = f"map{gated_job.map_count - 1}"
    gated_job.close_gates(gate)
    command = cluster.start_job(GATED_JOB, **gated_job.build_options(**settings))
    gated_job.wait_at_gate(gate)
    wait_until(lambda: len(cluster.list_completed_tasks("map-")) >= gated_job.map_count - 1, "the other maps")
    return command


def test_completed_maps_are_rerun_when_worker_is_killed(start_cluster, gated_job):
    cluster = start_cluster(3)
    command = block_last_map(cluster, gated_job)
    killed_worker = max(cluster.workers, key=lambda worker: len(worker.list_map_outputs()))
    output_count = len(killed_worker.list_map_outputs())

    killed_worker.kill_process()
    assert cluster.master.wait_for_event("worker.lost")["worker"] == killed_worker.id
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report)
    assert len(cluster.master.read_events("map.lost")) == output_count > 0
    cluster.wait_until_clean()


def test_worker_restarted_on_same_port_registers_with_new_id(start_cluster, gated_job):
    cluster = start_cluster(0, dead_after="10m")
    settings = {"listen": f"127.0.0.1:{find_free_port()}", "scratch": gated_job.directory / "scratch"}
    old_worker = cluster.add_worker(**settings)
    command = block_last_map(cluster, gated_job)

    old_worker.kill_process()
    new_worker = cluster.add_worker(**settings)
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report)
    assert new_worker.id != old_worker.id
    assert cluster.master.wait_for_event("worker.lost")["reason"] == "a new worker has its address"
    assert len(cluster.master.read_events("map.lost")) == gated_job.map_count - 1
    cluster.wait_until_clean()


def test_job_completes_when_worker_is_replaced_five_times(start_cluster, gated_job):
    cluster = start_cluster(0)
    settings = {"listen": f"127.0.0.1:{find_free_port()}", "scratch": gated_job.directory / "scratch"}
    gated_job.close_gates("map3")
    command = cluster.start_job(GATED_JOB, **gated_job.build_options())
    for worker_index in range(5):
        worker = cluster.add_worker(**settings)
        wait_until(lambda: str(worker_index) in gated_job.list_workers_at_gate("map3"), "the blocked map to restart")
        worker.kill_process()
    gated_job.open_gates()
    cluster.add_worker(**settings)

    gated_job.check_output(wait_for_command(command).report)
    assert len(cluster.master.read_events("worker.lost")) == 5


def delete_file(path):
    """Delete a map output."""
    path.unlink()


def corrupt_each_region(path):
    """Flip one payload bit in each of the four regions of a map output."""
    data = bytearray(path.read_bytes())
    for partition in range(4):
        offset = int.from_bytes(data[24 * partition :][:8], "little")
        data[offset + 20] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    """Truncate a map output to 150 bytes."""
    os.truncate(path, 150)


def zero_file(path):
    """Overwrite a map output with zeros."""
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("corrupt_file", [delete_file, corrupt_each_region, truncate_file, zero_file])
def test_corrupt_map_output_is_regenerated(start_cluster, gated_job, corrupt_file):
    cluster = start_cluster(2)
    gated_job.close_gates("map3", "map4")
    command = cluster.start_job(GATED_JOB, **gated_job.build_options())
    wait_until(lambda: len(cluster.list_completed_tasks("map-")) == 3, "three maps, too few for a fetch round")
    for path in [path for worker in cluster.workers for path in worker.list_map_outputs()]:
        corrupt_file(path)
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report)
    assert {event["task"] for event in cluster.master.read_events("map.lost")} == {"map-0-0", "map-0-1", "map-0-2"}
    cluster.wait_until_clean()


@pytest.mark.parametrize("corrupt_file", [delete_file, truncate_file, zero_file])
def test_small_local_regions_are_copied_and_regenerated_if_corrupt(start_cluster, tmp_path, corrupt_file):
    cluster, gate = start_cluster(1), write_file(tmp_path / "gate", "")
    source = f"""
        import os, time, zmr

        def emit_pairs(line):
            while line == "3" and os.path.exists({str(gate)!r}):
                time.sleep(0.01)
            yield from ((key, int(line)) for key in range(400))

        job = zmr.Job(map=emit_pairs, reduce=lambda key, values: [list(values)], reducers=40)
    """
    options = {
        "input": write_file(tmp_path / "in.txt", "0\n1\n2\n3\n4\n5\n"),
        "output": tmp_path / "out",
        "split_size": "2B",
    }
    command = cluster.start_job(write_file(tmp_path / "job.py", source), **options)
    wait_until(lambda: len(cluster.list_completed_tasks("map-")) == 3, "three maps, too few for a fetch round")
    corrupt_file(cluster.workers[0].list_map_outputs()[1])
    gate.unlink()

    report = wait_for_command(command).report
    assert list(zmr.read(tmp_path / "out")) == [[0, 1, 2, 3, 4, 5]] * 400
    assert [event["task"] for event in cluster.master.read_events("map.lost")] == ["map-0-1"]
    assert not cluster.master.read_events("task.failed"), "a reduce failed, so it read the map output and not a copy"
    assert not report["steps"][0]["fetches"]


def test_single_slot_worker_reruns_lost_map_while_reducer_waits(start_cluster, gated_job):
    cluster = start_cluster(1)
    command = block_last_map(cluster, gated_job, reducers=1)
    cluster.workers[0].list_map_outputs()[0].unlink()
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report, reducers=1)
    assert [event["task"] for event in cluster.master.read_events("map.lost")] == ["map-0-0"]


def test_nondeterministic_map_lost_after_reduce_yields_each_item_once(start_cluster, gated_job):
    gated_job.set_map_count(20)
    cluster = start_cluster(2)
    gated_job.close_gates(*(f"reduce{key}-on-1" for key in range(12)))
    command = cluster.start_job(GATED_JOB, **gated_job.build_options(random_keys=True, sleep_seconds=0.05))
    wait_until(
        lambda: cluster.list_completed_tasks("reduce-") and list(gated_job.gate_directory.glob("reached-reduce*-on-1"))
    )

    cluster.workers[1].kill_process()

    report = wait_for_command(command).report
    assert cluster.master.read_events("reduce.restarted")
    assert gated_job.list_items() == list(range(1000))
    assert (report["counters"]["lines"], report["counters"]["keys"]) == (20, 12)


def test_paused_attempt_is_killed_when_backup_completes(start_cluster, gated_job):
    cluster = start_cluster(2, dead_after="10m")
    gated_job.close_gates("reduce0")
    command = cluster.start_job(GATED_JOB, **gated_job.build_options(backups=True))
    paused_worker = cluster.workers[gated_job.wait_at_gate("reduce0")]
    os.kill(int(wait_until(next(gated_job.gate_directory.glob("reached-reduce0-*")).read_text)), signal.SIGSTOP)
    gated_job.open_gates()

    report = wait_for_command(command).report
    initial_stats = {path: path.stat() for path in gated_job.output.iterdir()}
    cluster.wait_until_clean()

    assert report["steps"][0]["reducers"]["backups"] >= 1
    kill_events = cluster.master.read_events("task.killed")
    assert ("reduce", paused_worker.id) in [(event["task"][:6], event["worker"]) for event in kill_events]
    assert {path: path.stat() for path in gated_job.output.iterdir()} == initial_stats
    gated_job.check_output(report)


def test_worker_paused_until_job_completes_leaves_output_unchanged_and_registers_again(start_cluster, gated_job):
    cluster = start_cluster(2)
    gated_job.close_gates("reduce0")
    command = cluster.start_job(GATED_JOB, **gated_job.build_options(backups=True))
    paused_worker = cluster.workers[gated_job.wait_at_gate("reduce0")]
    old_id = paused_worker.id
    paused_worker.pause_process_tree()
    gated_job.open_gates()

    report = wait_for_command(command).report
    initial_stats = {path: path.stat() for path in gated_job.output.iterdir()}
    cluster.master.wait_for_event("worker.lost")
    paused_worker.resume_process_tree()
    paused_worker.wait_for_event("worker.connected", 2)
    cluster.wait_until_clean()

    assert paused_worker.id != old_id
    assert {path: path.stat() for path in gated_job.output.iterdir()} == initial_stats
    gated_job.check_output(report)


def test_maps_are_rerun_when_shuffle_port_is_unresponsive(start_cluster, gated_job):
    cluster = start_cluster(1)
    port = find_free_port()
    with socket.create_server(("127.0.0.2", port)):  # It accepts connections and never responds.
        cluster.add_worker(listen=f"127.0.0.1:{port}", advertise="127.0.0.2")
        report = cluster.submit_job(GATED_JOB, **gated_job.build_options(sleep_seconds=0.2)).report

    gated_job.check_output(report)
    assert f"127.0.0.2:{port}" in cluster.master.wait_for_event("worker.excluded")["reason"]
    assert cluster.master.read_events("map.lost")
    assert f"127.0.0.2:{port}" in report["hints"][0] and "--advertise" in report["hints"][0]


def test_worker_with_full_disk_is_excluded(start_cluster, gated_job):
    cluster = start_cluster(1)
    full_worker = cluster.add_worker(prefix=["prlimit", "--fsize=30000"])

    report = cluster.submit_job(GATED_JOB, **gated_job.build_options(padding_bytes=2000, sleep_seconds=0.1)).report

    gated_job.check_output(report, padding_bytes=2000)
    event = cluster.master.wait_for_event("worker.excluded")
    assert event["worker"] == full_worker.id and "File too large" in event["reason"]
    cluster.wait_until_clean()


def test_map_that_holds_gil_does_not_cause_worker_timeout(start_cluster, tmp_path):
    cluster = start_cluster(1)
    job_file = write_file(
        tmp_path / "job.py", "import ctypes, zmr\njob = zmr.Job(map=lambda line: [(line, ctypes.PyDLL(None).sleep(4))])"
    )

    report = cluster.submit_job(job_file, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out").report

    assert report["seconds"] > 4 and report["steps"][0]["maps"]["attempts"] == 1
    assert not cluster.master.read_events("worker.lost")


def test_worker_added_during_job_runs_maps_and_reduces(start_cluster, gated_job):
    cluster = start_cluster(1)
    gated_job.close_gates("map1-on-0", *(f"reduce{key}-on-0" for key in range(12)))
    command = cluster.start_job(GATED_JOB, **gated_job.build_options())
    gated_job.wait_at_gate("map1")

    new_worker = cluster.add_worker()
    wait_until(
        lambda: len(cluster.list_completed_tasks("map-")) == gated_job.map_count - 1,
        "the new worker to run the other maps",
    )
    gated_job.open_gates("map1-on-0")
    assert wait_until(lambda: cluster.list_completed_tasks("reduce-"))[0]["worker"] == new_worker.id
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report)


def test_sigterm_drains_worker_without_failing_job(start_cluster, gated_job):
    cluster = start_cluster(2)
    command = block_last_map(cluster, gated_job)
    draining_worker = cluster.workers[gated_job.wait_at_gate("map7")]

    draining_worker.process.send_signal(signal.SIGTERM)
    cluster.master.wait_for_event("worker.draining")
    gated_job.open_gates()

    gated_job.check_output(wait_for_command(command).report)
    assert draining_worker.process.wait(60) == 0
    assert not cluster.master.read_events("map.lost") and not list(draining_worker.scratch.iterdir())


def test_job_without_workers_reports_reason_and_fails_after_timeout(start_cluster, gated_job):
    cluster = start_cluster(0, worker_wait="2s")

    result = cluster.submit_job(GATED_JOB, exit_status=1, **gated_job.build_options())

    assert "waiting: no worker has joined" in result.stderr
    assert "no available worker for 2 s" in result.stderr


def test_worker_with_repeated_task_failures_is_excluded(start_cluster, tmp_path):
    cluster = start_cluster(2)
    job_file = write_file(
        tmp_path / "job.py",
        """
        import os, time, zmr

        def check_worker(line):
            assert os.environ["WORKER"] != "1", "this host is broken"
            time.sleep(0.1)
            yield line, 1

        job = zmr.Job(map=check_worker)
        """,
    )
    options = {
        "input": write_file(tmp_path / "in", "".join(f"{index:02}\n" for index in range(30))),
        "split_size": "3B",
    }

    cluster.submit_job(job_file, output=tmp_path / "out", **options)

    assert cluster.master.wait_for_event("worker.excluded")["worker"] == cluster.workers[1].id
    run_zmr("submit", job_file, output=tmp_path / "sequential", sequential=True, environment={"WORKER": "0"}, **options)
    assert read_part_files(tmp_path / "out") == read_part_files(tmp_path / "sequential")
