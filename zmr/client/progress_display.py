"""The live progress display of `zmr submit` and the Python API, in a terminal or in a Jupyter output cell.

rich and IPython are imported only once a job has run for `DISPLAY_DELAY_SECONDS`.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

from zmr.client.progress_text import TaskFractions, format_heading, list_stage_rows
from zmr.client.session import Session
from zmr.logs import print_to_stderr
from zmr.protocol.client_messages import GetTaskFractions, TaskFractionsResponse
from zmr.report import Report

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

DISPLAY_DELAY_SECONDS = 0.3
_BAR_WIDTH = 20
_MAX_NAME_WIDTH = 32
_NOTEBOOK_WIDTH = 120


class _TerminalDisplay:
    """The bottom lines of the terminal, which the jobs of all threads share."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._live: Live | None = None
        self._content_by_job: dict[object, RenderableType] = {}

    def show_content(self, job_key: object, content: RenderableType | None) -> None:
        """Replace the lines of one job, or with None remove them."""
        from rich.console import Console, Group
        from rich.live import Live

        with self._lock:
            if content is None:
                self._content_by_job.pop(job_key, None)
            else:
                self._content_by_job[job_key] = content
            if self._content_by_job:
                # Redirection would replace `sys.stdout` and `sys.stderr` for all the user's threads.
                options: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
                console = Console(stderr=True, force_jupyter=False)
                self._live = self._live or Live(console=console, transient=True, auto_refresh=False, **options)
                self._live.start()
                self._live.update(Group(*self._content_by_job.values()), refresh=True)
            elif live := self._live:
                self._live = None
                live.stop()

    def print_text(self, text: str) -> None:
        """Print `text` unchanged to stderr, above the display."""
        with self._lock:
            if self._live:
                from rich.segment import Segment, Segments

                self._live.console.print(Segments([Segment(f"{text}\n")]), crop=False)
            else:
                print_to_stderr(text)


class _NotebookDisplay:
    """One updatable output of a Jupyter cell. It is plain text, so it needs no extension and no escaping."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show_content(self, _: object, content: RenderableType | None) -> None:
        """Replace the output, or with None clear it."""
        from rich.console import Console

        console = Console(width=_NOTEBOOK_WIDTH, force_jupyter=False, color_system=None)
        with console.capture() as capture:
            console.print(content or "")
        data = {"text/plain": capture.get().rstrip()} if content else {}
        if self._handle:
            self._handle.update(data, raw=True)
        elif data:
            self._handle = import_module("IPython.display").DisplayHandle()  # Not a dependency of zmr.
            self._handle.display(data, raw=True)


_terminal_display = _TerminalDisplay()


def print_task_output(text: str) -> None:
    """Print `text` to stderr without corrupting the progress display."""
    _terminal_display.print_text(text)


def is_interactive() -> bool:
    """Return whether stderr is a terminal or the output of a Jupyter kernel."""
    return _is_notebook() or bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def open_live_display(session: Session) -> Iterator[Callable[[Report], None]]:
    """Yield a function that displays a report. The display is removed on exit."""
    display = _NotebookDisplay() if _is_notebook() else _terminal_display
    start_time, is_visible = time.monotonic(), False

    def show_report(report: Report) -> None:
        nonlocal is_visible
        if time.monotonic() - start_time >= DISPLAY_DELAY_SECONDS:
            response = session.send_request(GetTaskFractions(report.id), TaskFractionsResponse)
            content = _render_report(report, response.fractions)
            is_visible = True
            display.show_content(show_report, content)

    try:
        yield show_report
    finally:
        if is_visible:
            display.show_content(show_report, None)


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _render_report(report: Report, task_fractions: TaskFractions) -> RenderableType:
    """All content is `Text`, since rich would interpret brackets in a `str` as markup."""
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    columns = Column(max_width=_MAX_NAME_WIDTH), Column(no_wrap=True), Column(no_wrap=True), Column()
    grid = Table.grid(*columns, padding=(0, 2))
    for row in list_stage_rows(report, task_fractions):
        filled_width = int(row.fraction * _BAR_WIDTH)
        bar = Text.assemble(("━" * filled_width, "green"), ("─" * (_BAR_WIDTH - filled_width), "dim"))
        name, task_counts = Text(row.name, no_wrap=True), Text(row.task_counts, "dim", no_wrap=True)
        grid.add_row(name, bar, Text(f"{int(row.fraction * 100):>3}%  {row.byte_counts}"), task_counts)
    return Group(Text(format_heading(report), "bold", no_wrap=True, overflow="ellipsis"), grid)


def _forget_inherited_display() -> None:
    global _terminal_display
    _terminal_display = _TerminalDisplay()


os.register_at_fork(after_in_child=_forget_inherited_display)
