"""Finds the output directories of a pipeline file. The client never runs a job file, so a dry run loads it."""

from collections.abc import Callable

from msgspec.structs import replace

from zmr.errors import UsageError
from zmr.protocol.client_messages import SubmitJob
from zmr.report import JobFailed, Report


def discover_outputs(submission: SubmitJob, run_job: Callable[[SubmitJob], Report]) -> SubmitJob:
    """Return `submission` with the outputs that its pipeline file names. Return any other submission unchanged."""
    spec = submission.spec
    if not spec.is_pipeline_file:
        return submission
    report = run_job(replace(submission, spec=replace(spec, id=f"{spec.id}-load", dry_run=True)))
    if report.failure and report.failure.wrong_call and not report.failure.detail:
        raise UsageError(report.failure.message)
    if report.state != "done":
        raise JobFailed(report)
    first_path, *other_paths = (output.path for output in report.outputs)
    return replace(submission, spec=replace(spec, output=first_path, extra_outputs=tuple(other_paths)))
