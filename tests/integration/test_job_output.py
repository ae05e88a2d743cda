"""Permissions and verification of a job's output directory."""

import json
import os
import stat

import pytest

import zmr
from tests.integration import FAILING_JOB, WORD_COUNT
from tests.support.cluster import run_zmr, write_file


def test_output_without_success_file_is_readable_only_by_glob(tmp_path, embedded_cluster):
    copy_job = zmr.Job(reducers=0, write="lines")
    embedded_cluster.run(copy_job, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out")
    (tmp_path / "out/_SUCCESS").unlink()

    with pytest.raises(zmr.JobFailed, match="has no _SUCCESS"):
        embedded_cluster.run(copy_job, input=tmp_path / "out", output=tmp_path / "next")
    embedded_cluster.run(copy_job, input=tmp_path / "out/part-*", output=tmp_path / "next")

    assert list(zmr.read(tmp_path / "next")) == ["a"]


def test_temporary_directory_of_a_failed_job_is_inaccessible_to_other_users(tmp_path, embedded_cluster, paths):
    with pytest.raises(zmr.JobFailed):
        embedded_cluster.run(write_file(tmp_path / "job.py", FAILING_JOB), **paths)

    assert not (paths["output"] / "_temporary").stat().st_mode & stat.S_IRWXO


def test_strict_umask_applies_in_a_directory_that_is_not_group_writable(tmp_path, paths):
    tmp_path.chmod(0o755)

    run_zmr("submit", WORD_COUNT, prefix=["sh", "-c", 'umask 077 && exec "$@"', "sh"], **paths)

    assert {stat.S_IMODE(path.stat().st_mode) for path in paths["output"].iterdir()} == {0o600}


def test_modified_or_missing_part_file_is_detected(tmp_path, embedded_cluster, paths):
    embedded_cluster.run(WORD_COUNT, reducers=2, **paths)
    part = max(paths["output"].glob("part-*"), key=os.path.getsize)
    part.write_bytes(part.read_bytes().replace(b"1", b"7").replace(b"2", b"7"))

    with pytest.raises(zmr.UsageError, match=f"{part.name} has changed"):
        list(zmr.read(paths["output"]))
    part.unlink()
    with pytest.raises(zmr.JobFailed, match=f"{part.name} is missing"):
        embedded_cluster.run(WORD_COUNT, input=paths["output"] / "part-*", output=tmp_path / "again")


def test_glob_over_an_output_requires_only_the_matching_part_files(tmp_path, embedded_cluster, paths):
    embedded_cluster.run(
        zmr.Job(map=lambda line: [{"d": line[0], "n": 1}], reducers=0, write=zmr.Jsonl(by="d")), **paths
    )
    (paths["output"] / "d=b/part-00000.jsonl").unlink()

    embedded_cluster.run(WORD_COUNT, input=paths["output"] / "d=[c]/part-*", output=tmp_path / "matched")
    with pytest.raises(zmr.JobFailed, match="is missing"):
        embedded_cluster.run(WORD_COUNT, input=paths["output"] / "*/part-*", output=tmp_path / "all")


def test_cat_writes_utf_8_in_any_locale(tmp_path, embedded_cluster):
    embedded_cluster.run(zmr.Job(reducers=0), input=write_file(tmp_path / "in", "é\n"), output=tmp_path / "out")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    assert json.loads(run_zmr("cat", tmp_path / "out", environment=ascii_locale).stdout) == "é"
