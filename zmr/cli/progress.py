"""Shows a running job's progress on stderr: progress bars on a terminal, and otherwise plain lines."""

from contextlib import AbstractContextManager, nullcontext

from zmr.client.job_handle import ProgressCallback
from zmr.client.progress_display import is_interactive, open_live_display
from zmr.client.progress_text import format_progress_line
from zmr.client.session import Session
from zmr.logs import print_to_stderr
from zmr.report import Report
from zmr.units import format_duration

_LINE_INTERVAL_SECONDS = 10.0


def open_progress_display(session: Session | None, *, is_enabled: bool) -> AbstractContextManager[ProgressCallback]:
    """Yield a function that displays a report. A sequential job has no `session`, and its tasks use the terminal."""
    if is_enabled and session and is_interactive():
        return open_live_display(session)
    return nullcontext(_LinePrinter() if is_enabled else lambda _: None)


class _LinePrinter:
    """Prints a line when the job's phase changes, and every `_LINE_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self._last_state: object = None
        self._last_print_seconds = 0.0

    def __call__(self, report: Report) -> None:
        state = ([stage.state for stage in report.steps], report.phase, report.waiting)
        is_relevant = report.phase in ("map", "reduce") or (report.waiting and report.seconds >= 1)
        is_due = report.seconds - self._last_print_seconds >= _LINE_INTERVAL_SECONDS
        if is_due or (is_relevant and state != self._last_state):
            self._last_state, self._last_print_seconds = state, report.seconds
            print_to_stderr(f"[{format_duration(report.seconds)}] {format_progress_line(report)}")
