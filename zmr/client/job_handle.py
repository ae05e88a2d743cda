"""Submits, monitors and cancels jobs, and reads their logs."""

from collections.abc import Callable, Iterator

import msgspec

from zmr.client.progress_display import print_task_output
from zmr.client.session import Session
from zmr.errors import MasterUnreachable, UsageError
from zmr.logs import LogEvent, print_to_stderr
from zmr.protocol import client_messages
from zmr.protocol.client_messages import SubmitJob
from zmr.report import Report, describe_failure

POLL_INTERVAL_SECONDS = 0.2

ProgressCallback = Callable[[Report], None]


def create_log_reader(session: Session, job_id: str) -> LogReader | None:
    """Return a reader if the client must print the job's task logs, since they are deleted with an embedded cluster."""
    return LogReader(session, client_messages.ReadLog(session.log_cursor, job_id)) if session.is_embedded else None


def run_job(
    session: Session,
    submission: SubmitJob,
    on_progress: ProgressCallback = lambda _: None,
    *,
    ignore_late_interrupt: bool = False,
    on_submitted: Callable[[], None] = lambda: None,
) -> Report:
    """Run a job and return its final report. An interrupt cancels the job, and is reraised once the job has ended.

    With `ignore_late_interrupt`, the report is returned instead if the job was done before it could be cancelled.
    """
    log_reader = create_log_reader(session, submission.spec.id)
    request_cancellation = session.prepare_request(client_messages.CancelJob(submission.spec.id))
    try:
        report = submit_job(session, submission)
        on_submitted()
        return wait_for_job(session, report, log_reader, on_progress)
    except KeyboardInterrupt as interrupt:
        request_cancellation()  # A second interrupt may arrive before `cancel_job` has sent its request.
        try:
            report = cancel_job(session, submission.spec.id, log_reader)
        except MasterUnreachable as error:
            print_to_stderr(f"the cancellation of job {submission.spec.id} is not confirmed: {error}")
            raise KeyboardInterrupt from None
        except KeyboardInterrupt as second_interrupt:
            if not session.is_embedded:
                second_interrupt.add_note(f"the cancellation of job {submission.spec.id} is not confirmed")
            raise
        except UsageError:  # The master never received the submission.
            raise KeyboardInterrupt from None
        if report.state == "done" and ignore_late_interrupt:
            return report
        interrupt.add_note(f"job {report.id} was already done" if report.state == "done" else describe_failure(report))
        raise


def submit_job(session: Session, submission: SubmitJob) -> Report:
    """Submit a job and return its first report."""
    if session.is_embedded:
        submission = submission.mark_single_host()
    try:
        return session.request_report(submission)
    except MasterUnreachable as error:
        raise _make_unknown_state_error(submission.spec.id, error) from None


def cancel_job(session: Session, job_id: str, log_reader: LogReader | None = None) -> Report:
    """Cancel a job, wait until it has ended, and return its final report."""
    report = session.request_report(client_messages.CancelJob(job_id))
    return wait_for_job(session, report, log_reader, lambda _: None)


def poll_report(session: Session, job_id: str, wait_seconds: float = 0) -> Report:
    """Return the report of a job that the master has acknowledged, or raise `MasterUnreachable`."""
    try:
        return session.request_report(client_messages.GetReport(job_id, wait_seconds))
    except MasterUnreachable as error:
        raise _make_unknown_state_error(job_id, error) from None
    except UsageError as error:
        # The job may have succeeded just before a restart, so this does not prove a failure.
        raise MasterUnreachable(
            f"{error}: the master has lost its state or discarded the report, so the job's result is unknown. "
            "Submit the job again with --resume, which continues it unless it is complete"
        ) from None


def _make_unknown_state_error(job_id: str, cause: MasterUnreachable) -> MasterUnreachable:
    return MasterUnreachable(
        f"{cause}. Job {job_id} may still be running, or continue when the master restarts: run `zmr wait {job_id}`. "
        "If the master does not know it, submit the job again with --resume"
    )


class LogReader:
    """Incrementally reads the events of the master's log that match `query`."""

    def __init__(self, session: Session, query: client_messages.ReadLog) -> None:
        self._session = session
        self._query = query
        self.missed_event_count = 0

    def read_new_events(self) -> Iterator[LogEvent]:
        """Yield the events since the last call. A `task.printed` event gets its `text`, if the worker retains it."""
        while True:
            page = self._session.send_request(self._query, client_messages.LogPage)
            self._session.log_cursor = page.cursor
            self.missed_event_count += page.missed_count
            self._query = msgspec.structs.replace(self._query, cursor=page.cursor, log_id=page.log_id)
            for event in page.events:
                if event.name == "task.printed":
                    request = client_messages.GetTaskLog.from_event(event)
                    event.fields["text"] = self._session.send_request(request, client_messages.TextResponse).text
                yield event
            if not page.has_more:
                return


def wait_for_job(
    session: Session, report: Report, log_reader: LogReader | None, on_progress: ProgressCallback
) -> Report:
    """Poll the job that `report` describes until it ends, and return its final report."""
    seen_task_logs: set[tuple[object, int]] = set()  # A retried task usually prints the same text again.
    while report.state == "running":
        on_progress(report)
        report = poll_report(session, report.id, POLL_INTERVAL_SECONDS)
        if log_reader:
            for event in log_reader.read_new_events():
                text = event.fields["text"] if event.name == "task.printed" else None
                if text and (event.fields["task"], hash(text)) not in seen_task_logs:
                    seen_task_logs.add((event.fields["task"], hash(text)))
                    print_task_output(str(text).removesuffix("\n"))
    return report
