"""Stores the state changes of accepted jobs. A failed write must not stop the master, so it is retried."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from zmr import logs
from zmr.config import MasterSettings
from zmr.errors import UsageError
from zmr.master.job_store import JobStore, StateDirectoryError, get_state_directory
from zmr.master.stored_jobs import DurableJobState
from zmr.report import UNSTORED_STATE_WARNING, Report

RETRY_INTERVAL_SECONDS = 5.0


@contextmanager
def open_state_directory(
    settings: MasterSettings, on_event: Callable[[logs.LogEvent], None]
) -> Iterator[StateWriter | None]:
    """Yield the writer, or None if there is no state directory. Only an unexpected exception counts as a crash."""
    if not (directory := get_state_directory(settings)):
        yield None
        return
    with closing(JobStore(directory)) as store:
        writer = StateWriter(store, on_event)
        try:
            yield writer
        except UsageError:  # For example, the dashboard's port is in use.
            writer.record_shutdown()
            raise
        writer.record_shutdown()


class StateWriter:
    """Writes to `store`, and passes a log event for each failure to `on_event`."""

    def __init__(self, store: JobStore, on_event: Callable[[logs.LogEvent], None]) -> None:
        self.store, self._on_event = store, on_event
        self._pending_values: dict[str, DurableJobState | Report] = {}
        """The newest value that is not stored yet, by job id."""
        self._retry_timer: asyncio.TimerHandle | None = None

    def write_value(self, job_id: str, value: DurableJobState | Report) -> None:
        """Store the state or the final report of a job. Until that succeeds, the report has a warning."""
        self._pending_values[job_id] = value
        self.flush_values()

    def record_shutdown(self) -> None:
        """Make a last attempt to store the pending values, and record a normal exit."""
        self.flush_values()
        with suppress(StateDirectoryError):
            self.store.record_shutdown()

    def flush_values(self) -> None:
        """Try to store the pending values, and schedule a retry if any remain."""
        if self._retry_timer:
            self._retry_timer.cancel()
        for job_id, value in list(self._pending_values.items()):
            try:
                if isinstance(value, Report):
                    value.hints = [hint for hint in value.hints if not hint.startswith(UNSTORED_STATE_WARNING)]
                    self.store.save_final_report(job_id, value)
                else:
                    self.store.save_job_state(job_id, value)
                del self._pending_values[job_id]
            except StateDirectoryError as error:
                if isinstance(value, Report):
                    value.hints.append(f"{UNSTORED_STATE_WARNING}: {error}")
                self._on_event(logs.make_event("error", "state.write_failed", job=job_id, reason=str(error)))
        if self._pending_values:
            self._retry_timer = asyncio.get_running_loop().call_later(RETRY_INTERVAL_SECONDS, self.flush_values)
