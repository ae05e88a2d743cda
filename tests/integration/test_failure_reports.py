"""Failures, warnings and replays name their cause."""

import re
import subprocess

import pytest

import zmr
from tests.integration import FAILING_JOB, WORD_COUNT
from tests.support.cluster import run_zmr, wait_until, write_file


@pytest.mark.parametrize("hidden_directory", ["input", "output"])
def test_worker_without_access_to_a_directory_is_excluded_and_reported(tmp_path, start_cluster, hidden_directory):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    (tmp_path / "output").mkdir()
    mount_command = f'mount -t tmpfs none {tmp_path / hidden_directory} && exec "$@"'
    cluster, gate = start_cluster(1), write_file(tmp_path / "gate", "")
    job = f"""
        import os, time, zmr

        def wait_for_gate(line):
            while os.path.exists({str(gate)!r}):
                time.sleep(0.01)
            yield line, 1

        job = zmr.Job(map=wait_for_gate)
    """
    input_file = write_file(tmp_path / "input/in", "a\n" * 20)
    command = cluster.start_job(
        write_file(tmp_path / "job.py", job), input=input_file, output=tmp_path / "output/out", split_size=2
    )
    cluster.master.wait_for_event("step.started")

    isolated_worker = cluster.add_worker(prefix=["unshare", "-rm", "sh", "-c", mount_command, "sh"])
    failure_count = 2 if hidden_directory == "input" else 1
    wait_until(lambda: len(cluster.master.read_events("task.failed")) >= failure_count, "failures on the new worker")
    gate.unlink()

    assert command.wait() == 0 and len(list(zmr.read(tmp_path / "output/out"))) == 20
    failure, exclusion = map(cluster.master.wait_for_event, ("task.failed", "worker.excluded"))
    assert (
        failure["worker"] == exclusion["worker"] == isolated_worker.id
        and str(tmp_path / hidden_directory) in failure["reason"]
    )
    assert hidden_directory == "input" or str(tmp_path / "output/out") in exclusion["reason"]


def test_flags_suggested_by_a_failure_complete_the_job(tmp_path, paths):
    job = write_file(tmp_path / "job.py", FAILING_JOB)

    suggested_flags = run_zmr("submit", job, exit_status=1, **paths).stderr.split("add: ")[1].split()

    assert "has no record 0:9" in run_zmr("replay", paths["output"], "map-0-0", "0:9", exit_status=2).stderr
    assert run_zmr("submit", job, *suggested_flags, json=True, **paths).report["counters"]["zmr.skipped_records"] == 1


def test_replay_of_changed_input_prints_no_engine_traceback(tmp_path, paths):
    run_zmr("submit", write_file(tmp_path / "job.py", FAILING_JOB), exit_status=1, **paths)
    write_file(paths["input"], "b a\n")

    stderr = run_zmr("replay", paths["output"], "map-0-0", "0:1", exit_status=1).stderr

    assert stderr == f"error: {paths['input']} has changed since the job was planned\n"


def test_error_of_a_skipped_record_may_contain_surrogates(embedded_cluster, paths):
    def raise_error(line):
        raise ValueError("caf\udce9")

    report = embedded_cluster.run(zmr.Job(map=raise_error), skip_bad_records=2, **paths)

    assert [skipped.cause for skipped in report.skipped] == [r"ValueError: caf\udce9"] * 2


def test_input_file_ignored_for_its_name_produces_a_warning(tmp_path, embedded_cluster):
    for name in ("a.txt", "_b\udce9.txt", "_SUCCESS", "_metadata"):
        write_file(tmp_path / "in" / name, "a")

    [warning] = embedded_cluster.run(WORD_COUNT, input=tmp_path / "in", output=tmp_path / "out").hints

    assert warning.endswith(rf"{tmp_path}/in/_b\udce9.txt")


def test_file_written_to_the_working_directory_produces_a_warning(tmp_path, paths):
    job = write_file(tmp_path / "job.py", "import zmr\njob = zmr.Job(map=lambda _: open('rejects.txt', 'a').close())")

    assert "a task wrote rejects.txt" in run_zmr("submit", job, file=paths["input"], **paths).stderr


def test_crash_traceback_has_only_user_frames(tmp_path, embedded_cluster, paths):
    job = write_file(tmp_path / "job.py", "import os, zmr\njob = zmr.Job(map=lambda _: os.abort())")

    with pytest.raises(zmr.JobFailed) as failure:
        embedded_cluster.run(job, **paths)

    assert re.findall(r'File "(.*)"', failure.value.report.failure.detail) == ["job.py"]


def test_replay_of_a_batch_job_uses_the_edited_job_file(tmp_path, paths):
    source = "import zmr\njob = zmr.Job(read=zmr.Csv(types={'a': int}), map_batch=lambda batch: batch, reducers=0)"
    write_file(paths["input"], "a\n1\n2.5\n")
    run_zmr("submit", write_file(tmp_path / "job.py", source), exit_status=1, **paths)
    write_file(tmp_path / "job.py", source.replace("int", "float"))

    assert "2.5" in run_zmr("replay", paths["output"], "map-0-0", "0:1").stdout


@pytest.mark.parametrize(
    ("job", "task", "message"),
    [
        ("Job(map=lambda line: [([line], 1)])", "map-0-0", "a key cannot be of type list"),
        ("Job(map=lambda line: open('rates.csv'))", "map-0-0", "only the files passed with --file"),
        ("Job(reducers=0).then(map=lambda line: 1 / 0)", "map-1-0", "the record 'b a' from the previous step"),
    ],
)
def test_failure_and_its_replay_report_the_same_cause(tmp_path, paths, job, task, message):
    job_file = write_file(tmp_path / "job.py", f"import zmr\njob = zmr.{job}")

    assert message in run_zmr("submit", job_file, exit_status=1, **paths).stderr
    assert message in run_zmr("replay", paths["output"], task, "0:0", exit_status=1).stderr
