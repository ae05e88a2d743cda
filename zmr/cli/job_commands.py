"""`zmr submit` and `zmr replay`."""

import contextlib
import os
import sys
from collections.abc import Collection
from functools import partial
from typing import Annotated, Any

from zmr.cli import app
from zmr.cli.app import FLATTENED, BooleanFlag, ConfigFile
from zmr.cli.environment import call_in_task_environment, set_single_thread_defaults
from zmr.cli.formatting import format_summary
from zmr.cli.progress import open_progress_display
from zmr.client import job_handle
from zmr.client.output_discovery import discover_outputs
from zmr.client.session import Session
from zmr.client.submission import PIPELINE_HINT, build_submission
from zmr.config import RunOptions
from zmr.errors import UsageError
from zmr.logs import escape_unprintable, print_to_stderr
from zmr.protocol.client_messages import SubmitJob
from zmr.report import JobFailed, Report, describe_failure
from zmr.storage import make_absolute


@app.declare_flags
class _RunFlags(RunOptions):
    """`RunOptions` as flags."""


RunFlags = Annotated[_RunFlags, FLATTENED]
DEFAULT_RUN_FLAGS = _RunFlags()


def submit_job(
    job: str,
    /,
    *,
    options: RunFlags = DEFAULT_RUN_FLAGS,
    detach: BooleanFlag = False,
    json: BooleanFlag = False,
    config: ConfigFile = None,
) -> int:
    """Run a job.

    Args:
        job: A Python file that defines `job`, or a module such as zmr.examples.word_count.
        detach: With --master: print the job's id and exit while the job runs.
        json: Print the job's report as JSON.
    """
    if options.output and not (options.input or options.input_list):
        raise UsageError(f"at least one --input is required. {PIPELINE_HINT}")
    if detach and (options.sequential or not options.master):
        raise UsageError("--detach requires --master: a job on this machine ends when this command exits")
    submission = build_submission(job, options)
    if options.sequential:
        command = partial(_run_sequentially, submission, options, json)
        return call_in_task_environment(command, submission.spec.env)
    set_single_thread_defaults()
    with Session(options) as session:
        session.print_dashboard_url()
        try:
            submission = discover_outputs(submission, partial(job_handle.run_job, session))
        except JobFailed as error:
            return print_result(error.report, submission.spec.id, json)
        if detach:
            report = job_handle.submit_job(session, submission)
        else:
            with open_progress_display(session, is_enabled=options.progress) as show_progress:
                print_job_id = partial(_print_job_id, session, submission.spec.id)
                report = job_handle.run_job(
                    session, submission, show_progress, ignore_late_interrupt=True, on_submitted=print_job_id
                )
    return print_result(report, submission.spec.id, json)


def _print_job_id(session: Session, job_id: str) -> None:
    if not session.is_embedded:  # No other command can reach an embedded cluster.
        print_to_stderr(f"submitted job {job_id}")


def _run_sequentially(submission: SubmitJob, options: RunOptions, json: bool) -> int:
    from zmr.local.sequential import SequentialRunner

    scratch = options.scratch
    task_stdout = sys.stderr if json else sys.stdout  # Task output must not corrupt the JSON.
    with (
        open_progress_display(None, is_enabled=options.progress) as show_progress,
        contextlib.redirect_stdout(task_stdout),
    ):
        try:
            submission = discover_outputs(submission, lambda dry_run: SequentialRunner(dry_run, scratch).run_job())
            report = SequentialRunner(submission, scratch).run_job(show_progress, ignore_late_interrupt=True)
        except JobFailed as error:
            report = error.report
    return print_result(report, submission.spec.id, json)


def print_result(report: Report, job_id: str, json: bool) -> int:
    """Print the result of the job `job_id`, and return the exit status."""
    if json:
        sys.stdout.buffer.write(report.to_json())
    elif report.state == "running":
        print(report.id)
    elif report.state == "done":
        # If --resume finds the output complete, the report is the earlier job's, with that job's id.
        print(format_summary(report, is_reused=report.id != job_id))
    if report.state in ("done", "running"):
        for warning in report.hints:
            print_to_stderr(f"hint: {escape_unprintable(warning)}")
    else:
        app.print_error(describe_failure(report))
    return app.get_exit_status(report)


def replay_record(output: str, task: str, record: str, /, *, pdb: BooleanFlag = False, scratch: str = "") -> int:
    """Run one record of a failed job in this process, and print its output. The job's error shows this command.

    Args:
        output: The failed job's output directory.
        task: The task name, such as map-0-3.
        record: The record's id within the task, such as 0:41.
        pdb: Start the debugger on an exception or Ctrl-C.
        scratch: The directory for the map output that the replay of a reduce task recomputes.
    """
    command = partial(_run_replay, make_absolute(output), task, record, scratch, set(os.environ), pdb)
    return call_in_task_environment(command, {})


def _run_replay(output: str, task: str, record: str, scratch: str, variable_names: Collection[str], pdb: bool) -> int:
    import faulthandler

    from zmr.executor.error_classification import classify_error
    from zmr.local import replay

    def print_value(value: Any) -> None:
        print(escape_unprintable(repr(value)), flush=True)

    faulthandler.enable()
    try:
        replay.replay_record(output, task, record, scratch, variable_names, print_value)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, UsageError) or (isinstance(error, KeyboardInterrupt) and not pdb):
            raise
        result = classify_error(error, "this machine", {})
        app.print_error(f"{result.message}\n\n{result.detail}".rstrip())
        if pdb:
            from pdb import post_mortem

            post_mortem((error.__cause__ or error).__traceback__)
        return app.EXIT_FAILURE
    return 0
