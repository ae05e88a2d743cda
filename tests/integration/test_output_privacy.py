"""An output directory contains no key that the job did not write."""

import pytest

import zmr
from tests.support.cluster import write_file

EMAIL_ADDRESS = "ada@example.org"


def list_files_containing(directory, text):
    return [path.name for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def count_values(_key, values):
    yield len(values)


def test_largest_keys_are_in_the_returned_report_but_not_in_the_output(tmp_path, embedded_cluster):
    job = zmr.Job(map=lambda line: [(line, "x" * 2**20)] * 20, reduce=count_values, reducers=2)

    report = embedded_cluster.run(job, input=write_file(tmp_path / "in", f"{EMAIL_ADDRESS}\n"), output=tmp_path / "out")

    assert list_files_containing(tmp_path / "out", EMAIL_ADDRESS) == []
    assert [entry.key for entry in report.heaviest_keys] == [repr(EMAIL_ADDRESS)]
    assert any(EMAIL_ADDRESS in warning for warning in report.hints)


def test_failed_job_stores_no_largest_keys(tmp_path, embedded_cluster):
    job = zmr.Job(map=lambda line: [(line, 1)], reduce=count_values).then(map=lambda count: [count / 0])

    with pytest.raises(zmr.JobFailed) as error_info:
        embedded_cluster.run(job, input=write_file(tmp_path / "in", f"{EMAIL_ADDRESS}\n"), output=tmp_path / "out")

    assert list_files_containing(tmp_path / "out", EMAIL_ADDRESS) == []
    assert [entry.key for entry in error_info.value.report.heaviest_keys] == [repr(EMAIL_ADDRESS)]


def test_names_of_files_that_tasks_read_are_not_in_the_output(tmp_path, embedded_cluster):
    profile_directory = write_file(tmp_path / "profiles" / EMAIL_ADDRESS, "1").parent
    job = zmr.Job(map=lambda line: [(profile_directory / line).read_text()], reducers=0)

    embedded_cluster.run(job, input=write_file(tmp_path / "in", f"{EMAIL_ADDRESS}\n"), output=tmp_path / "out")

    assert list_files_containing(tmp_path / "out", EMAIL_ADDRESS) == []
