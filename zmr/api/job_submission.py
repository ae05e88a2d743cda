"""Turns the `job` argument of the Python API into a submission, and runs a submission on a cluster or sequentially."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from zmr.api.keywords import INPUT_TYPES
from zmr.client.environment import add_environment_changes
from zmr.client.job_handle import run_job
from zmr.client.output_discovery import discover_outputs
from zmr.client.progress_display import is_interactive, open_live_display
from zmr.client.session import Session
from zmr.client.submission import build_submission, parse_assignments
from zmr.config import JobOptions, RunOptions
from zmr.errors import UsageError
from zmr.graph.job import Job
from zmr.graph.pipeline import Sink
from zmr.graph.stage import StageSpec
from zmr.protocol.client_messages import SubmitJob
from zmr.report import JobFailed, Report

JobLike = Job | Sink | Sequence[Sink] | Callable[..., Job | Sequence[Sink]] | str | os.PathLike[str]
"""A job, the sinks of datasets, a function that returns either, the path of a job file, or a module name."""

_sequential_lock = threading.RLock()
"""A sequential job changes the working directory and the environment of the process."""


def resolve_job(job: JobLike, options: JobOptions) -> str | Job | list[Sink]:
    """Return `job` as a `Job`, a list of sinks, or the name of a file or module for the workers to load."""
    has_input = bool(options.input or options.input_list)
    if isinstance(job, str | os.PathLike):
        if options.output and not has_input:
            raise UsageError(f"input is required: {INPUT_TYPES}. If the job file defines a list of sinks, omit output")
        return os.fspath(job)
    if not isinstance(job, Job) or options.param:
        from zmr.graph.parameters import make_job

        job = make_job(job, parse_assignments(options.param, "param"), "the job")
    if isinstance(job, Job) and not has_input:
        raise UsageError(f"input is required: {INPUT_TYPES}")
    if isinstance(job, list) and (has_input or options.output):
        raise UsageError("a list of sinks takes no input or output, since its datasets name their paths")
    return job


def build_cluster_submission(job: str | Job, options: JobOptions) -> SubmitJob:
    """Return the submission of `job` for other processes, which cannot share its captured variables."""
    submission = build_submission(job, options)
    if isinstance(job, Job):
        from zmr.code_package.captured_variables import check_captured_variables

        check_captured_variables(job)
    return submission


def complete_submission(session: Session, submission: SubmitJob, environment: Mapping[bytes, bytes]) -> SubmitJob:
    """Add this process's changes to `environment`, which it had when `session` started, and a pipeline's outputs."""
    submission = add_environment_changes(submission, environment if session.is_embedded else None)
    return discover_outputs(submission, partial(run_job, session))


def run_on_cluster(
    session: Session, submission: SubmitJob, options: JobOptions, environment: Mapping[bytes, bytes]
) -> Report:
    """Run `submission` through `session`. `environment` is this process's environment when `session` started."""
    submission = complete_submission(session, submission, environment)
    if not (options.progress and is_interactive()):
        return require_success(run_job(session, submission))
    with open_live_display(session) as show_report:
        return require_success(run_job(session, submission, show_report))


def run_sequentially(submission: SubmitJob, options: RunOptions, stages: list[StageSpec] | None) -> Report:
    """Run `submission` in this thread. With `stages`, its code is not loaded again."""
    from zmr.local.sequential import SequentialRunner

    with _sequential_lock:
        submission = discover_outputs(submission, lambda dry_run: SequentialRunner(dry_run, options.scratch).run_job())
        return require_success(SequentialRunner(submission, options.scratch, stages).run_job())


def require_success(report: Report) -> Report:
    """Return `report`, or raise `JobFailed` unless its job is done."""
    if report.state != "done":
        raise JobFailed(report)
    return report


def _reset_lock() -> None:
    global _sequential_lock
    _sequential_lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
