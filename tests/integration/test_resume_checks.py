"""The changes that prevent --resume, and when an error suggests that flag."""

import os

import pytest

import zmr
from tests.integration import WORD_COUNT
from tests.support.cluster import write_file


def test_changed_variable_prevents_resume_but_renewed_credential_does_not(tmp_path, embedded_cluster):
    options = {"input": write_file(tmp_path / "in", "a\n"), "output": tmp_path / "out", "resume": True}
    first_report = embedded_cluster.run("zmr.examples.word_count", env={"FACTOR": 1, "API_TOKEN": "a"}, **options)

    assert (
        embedded_cluster.run("zmr.examples.word_count", env={"FACTOR": 1, "API_TOKEN": "b"}, **options).id
        == first_report.id
    )
    with pytest.raises(zmr.JobFailed, match="parameters"):
        embedded_cluster.run("zmr.examples.word_count", env={"FACTOR": 10, "API_TOKEN": "a"}, **options)


def test_changed_variable_that_only_resembles_a_credential_prevents_resume(embedded_cluster, paths):
    embedded_cluster.run(WORD_COUNT, env={"MAX_TOKENS": 1, "PAD_TOKEN": 1}, resume=True, **paths)

    for env in ({"MAX_TOKENS": 2, "PAD_TOKEN": 1}, {"MAX_TOKENS": 1, "PAD_TOKEN": 2}):
        with pytest.raises(zmr.JobFailed, match="parameters changed"):
            embedded_cluster.run(WORD_COUNT, env=env, resume=True, **paths)


def test_resume_is_suggested_only_if_completed_tasks_are_reusable(tmp_path, embedded_cluster, paths):
    source = "import zmr\njob = zmr.Job(reducers=0).then(map=lambda line: 1 / 0)"
    for job_source, message in (
        (source, "division"),
        (source, "add resume=True"),
        (f"{source}; x = 1", "add overwrite=True"),
    ):
        with pytest.raises(zmr.JobFailed, match=message):
            embedded_cluster.run(write_file(tmp_path / "job.py", job_source), **paths)


def test_resume_detects_replaced_input_with_the_same_size_and_fixed_mtime(embedded_cluster, paths):
    os.utime(paths["input"], (0, 0))
    first_report = embedded_cluster.run(WORD_COUNT, resume=True, **paths)
    assert embedded_cluster.run(WORD_COUNT, resume=True, **paths) == first_report.omit_keys()

    os.utime(write_file(paths["input"], "x y\nz y\n"), (0, 0))

    with pytest.raises(zmr.JobFailed, match="input changed"):
        embedded_cluster.run(WORD_COUNT, resume=True, **paths)
