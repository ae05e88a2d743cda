"""The commands that query or control a running cluster, and `zmr keygen`."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from zmr.cli import formatting
from zmr.cli.app import EXIT_FAILURE, FLATTENED, BooleanFlag, ConfigFile, get_exit_status, print_error
from zmr.cli.job_commands import print_result
from zmr.cli.progress import open_progress_display
from zmr.client import job_handle
from zmr.client.session import Session
from zmr.config import ClusterOptions, ConnectionOptions, LogLevel
from zmr.errors import UsageError
from zmr.logs import EventPrinter, escape_unprintable, print_to_stderr
from zmr.protocol import client_messages
from zmr.protocol.keys import write_keys
from zmr.report import describe_cancellation


@dataclass(frozen=True, kw_only=True)
class _ClientOptions(ConnectionOptions):
    json: BooleanFlag = False
    """Print JSON."""
    config: ConfigFile = None

    def open_session(self) -> Session:
        if not self.master:
            raise UsageError("pass --master HOST:PORT and --key FILE, or set ZMR_MASTER and ZMR_KEY")
        return Session(ClusterOptions(master=self.master, key=self.key))

    def print_result(self, value: object, text: str) -> None:
        """Print `value` with --json, and otherwise `text`."""
        print(msgspec.json.format(msgspec.json.encode(value).decode(), indent=2) if self.json else text)


_ClientFlags = Annotated[_ClientOptions, FLATTENED]
_DEFAULT_OPTIONS = _ClientOptions()


def print_status(job: str = "", /, *, options: _ClientFlags = _DEFAULT_OPTIONS) -> None:
    """List a cluster's jobs, or show the details of one.

    Args:
        job: A job id.
    """
    with options.open_session() as session:
        if job:
            report = session.request_report(client_messages.GetReport(job))
            options.print_result(report, formatting.format_job_details(report))
        else:
            reports = session.send_request(client_messages.ListJobs(), client_messages.ReportList).reports
            options.print_result(reports, formatting.format_job_table(reports))


def print_workers(*, options: _ClientFlags = _DEFAULT_OPTIONS) -> None:
    """List a cluster's workers."""
    with options.open_session() as session:
        workers = session.list_workers()
    options.print_result(workers, formatting.format_worker_table(workers))


def wait_for_job(job: str, /, *, progress: bool = True, options: _ClientFlags = _DEFAULT_OPTIONS) -> int:
    """Wait for a job, print its result, and exit with the same status as `zmr submit`. Ctrl-C does not cancel it.

    Args:
        job: The job id.
        progress: Show the job's progress on stderr.
    """
    with options.open_session() as session:
        report = session.request_report(client_messages.GetReport(job))
        with open_progress_display(session, is_enabled=progress) as show_progress:
            report = job_handle.wait_for_job(session, report, None, show_progress)
    return print_result(report, job, options.json)


def cancel_job(job: str, /, *, options: _ClientFlags = _DEFAULT_OPTIONS) -> int:
    """Cancel a job. Its completed tasks are retained for --resume.

    Args:
        job: The job id.
    """
    with options.open_session() as session:
        report = job_handle.cancel_job(session, job)
    is_cancelled = report.state == "cancelled"
    if is_cancelled or options.json:
        options.print_result(report, describe_cancellation(report))
    if not is_cancelled:
        print_error(f"job {job} has already ended: its state is {report.state}")
    return 0 if is_cancelled else EXIT_FAILURE


def print_logs(
    job: str = "",
    /,
    *,
    follow: Annotated[BooleanFlag, Parameter(alias="-f")] = False,
    task: str = "",
    worker: str = "",
    level: LogLevel | None = None,
    options: _ClientFlags = _DEFAULT_OPTIONS,
) -> int:
    """Print the cluster's event log, including the stdout and stderr of tasks.

    Args:
        job: Print only the events of this job.
        follow: Print new events until the job ends. Then exit with the same status as `zmr submit`.
        task: Print only the events of this task, such as map-0-3, at every level.
        worker: Print only the events of this worker.
        level: The minimum level of the printed events. Default: info.
    """
    query = client_messages.ReadLog(0, job, task, worker, level or ("debug" if task else "info"))
    print_event = EventPrinter(query.level, sys.stdout, json=options.json)
    has_events = False
    with options.open_session() as session:
        reader = job_handle.LogReader(session, query)
        report = session.request_report(client_messages.GetReport(job)) if job else None
        while True:
            for event in reader.read_new_events():
                print_event(event)
                has_events = True
            if reader.missed_event_count:
                print_to_stderr(f"the master has discarded up to {reader.missed_event_count:,} older events")
                reader.missed_event_count = 0
            if not follow or (report and report.state != "running"):
                break
            time.sleep(job_handle.POLL_INTERVAL_SECONDS)
            report = job_handle.poll_report(session, job) if job else None
    if not has_events and (task or worker):
        print_to_stderr("no event matches. --task takes a name such as map-0-3, and --worker an ID from `zmr workers`")
    return get_exit_status(report) if follow and report else 0


def print_dashboard_url(*, options: _ClientFlags = _DEFAULT_OPTIONS) -> None:
    """Print the URL of the master's dashboard, including its access token."""
    with options.open_session() as session:
        url = session.get_dashboard_url()
    address, _, token = url.partition("#token=")
    options.print_result({"link": url, "address": address, "token": token}, escape_unprintable(url))


def generate_keys(directory: Path, /) -> None:
    """Generate a new cluster's master.key, worker.key and client.key.

    Args:
        directory: The directory for the key files.
    """
    print(*write_keys(directory), sep="\n")
