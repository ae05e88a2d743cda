"""The master refuses submissions beyond its limits on unfinished jobs, and those for an output that is in use."""

import pytest

from zmr.errors import UsageError
from zmr.model.jobs import JobSpec
from zmr.protocol import client_messages


def submit_job(cluster, job_id, code_bytes=0, **options):
    """Submit a job with `code_bytes` of code, and return its report."""
    spec = JobSpec(id=job_id, name=job_id, inputs=(), output=f"/{job_id}", **options)
    request = client_messages.SubmitJob(spec, bytes(code_bytes))
    return cluster.send_request(request, client_messages.ReportList).reports[0]


def test_unfinished_job_count_is_limited_by_default(start_cluster):
    cluster = start_cluster(0, state_directory="")
    for index in range(1000):
        submit_job(cluster, f"job{index}")

    with pytest.raises(UsageError, match="max-jobs=1000"):
        submit_job(cluster, "extra")

    assert submit_job(cluster, "job0").state == "running"  # A duplicate request is not a new job.
    cluster.send_request(client_messages.CancelJob("job0"), client_messages.ReportList)
    assert submit_job(cluster, "extra").state == "running"


def test_code_size_of_unfinished_jobs_is_limited(start_cluster):
    cluster = start_cluster(0, code_memory="1MB")
    submit_job(cluster, "first", 600_000)

    with pytest.raises(UsageError, match="code-memory=1MB"):
        submit_job(cluster, "second", 600_000)

    assert submit_job(cluster, "small", 100_000).state == "running"
    cluster.send_request(client_messages.CancelJob("first"), client_messages.ReportList)
    assert submit_job(cluster, "second", 600_000).state == "running"


def test_job_is_refused_if_any_of_its_outputs_is_in_use(start_cluster):
    cluster = start_cluster(0)
    submit_job(cluster, "first", extra_outputs=("/shared", "/second"))

    for job_id, extra_outputs, path in ("second", (), "/second"), ("third", ("/shared",), "/shared"):
        report = submit_job(cluster, job_id, extra_outputs=extra_outputs)
        assert report.failure.message == f"job first is still writing to {path}"
