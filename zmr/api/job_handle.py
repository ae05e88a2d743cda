"""`zmr.JobHandle`, with which a script monitors a job that it does not wait for."""

import math
import time

from zmr.api.error_messages import rewrite_error
from zmr.client.job_handle import LogReader, cancel_job, create_log_reader, poll_report, submit_job, wait_for_job
from zmr.client.session import Session
from zmr.protocol.client_messages import SubmitJob
from zmr.report import JobFailed, Report


class JobHandle:
    """A job that runs independently of its client. `Cluster.submit` and `Cluster.get_job` return one."""

    def __init__(
        self, session: Session, job_id: str, log_reader: LogReader | None = None, stored_inputs: object = None
    ) -> None:
        self.id = job_id
        self._session, self._log_reader = session, log_reader
        self._stored_inputs = stored_inputs
        """Keeps the persisted datasets that the job reads from being deleted."""
        self._final_report: Report | None = None

    def __repr__(self) -> str:
        return f"<zmr.JobHandle {self.id}>"

    def get_report(self) -> Report:
        """Return the job's current report."""
        return self._final_report or self._record_report(poll_report(self._session, self.id))

    def wait(self, timeout: float | None = None) -> Report:
        """Return the final report, or raise `JobFailed`, or `TimeoutError` after `timeout` seconds.

        Neither a timeout nor Ctrl-C cancels the job.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def check_deadline(_: Report) -> None:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {self.id} is still running after timeout={timeout} seconds")

        report = self._record_report(wait_for_job(self._session, self.get_report(), self._log_reader, check_deadline))
        if report.state != "done":
            error = JobFailed(report)
            rewrite_error(error)
            raise error
        return report

    def cancel(self) -> Report:
        """Cancel the job unless it has ended or is committing, and return its final report."""
        return self._final_report or self._record_report(cancel_job(self._session, self.id, self._log_reader))

    def _record_report(self, report: Report) -> Report:
        if report.state != "running":
            self._final_report, self._stored_inputs = report, None
        return report


def start_job(session: Session, submission: SubmitJob, stored_inputs: object = None) -> JobHandle:
    """Submit a job, and return its handle once the master has accepted it."""
    handle = JobHandle(session, submission.spec.id, create_log_reader(session, submission.spec.id), stored_inputs)
    handle._record_report(submit_job(session, submission))
    return handle
