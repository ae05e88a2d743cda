"""Rendering and buffering of log events, and their list in the documentation."""

import ast
import io
import json
import os
import re

from tests.support import PROJECT_DIRECTORY
from zmr import logs
from zmr.master.event_log import EventLogBuffer
from zmr.protocol.client_messages import ReadLog

CONTROL_TEXT = "\x1b[2J\x9b2J\r\n<3>forged"


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def test_documentation_lists_exactly_the_events_that_are_logged():
    logged_names = {"job.done", "job.failed", "job.cancelled"}  # These names are computed from the job's state.
    for path in (PROJECT_DIRECTORY / "zmr").rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            if re.search(r"(make_event|log_event|log_warning)$", ast.unparse(call.func)):
                for argument in call.args[:2]:
                    logged_names.update(re.findall(r"'(\w+\.\w+)'", ast.unparse(argument)))
    documentation = (PROJECT_DIRECTORY / "docs/monitoring.md").read_text()

    assert set(re.findall(r"^\| `(\w+\.\w+)` \|", documentation, re.MULTILINE)) == logged_names


def test_event_is_one_json_line_if_the_stream_is_not_a_terminal():
    stream = io.StringIO()
    printer = logs.EventPrinter("info", stream)

    printer(logs.make_event("debug", "task.started"))
    printer(logs.make_event("warning", "task.failed", job="j", attempt=2, reason=CONTROL_TEXT))

    (line,) = stream.getvalue().splitlines()
    assert line.isprintable()
    assert json.loads(line).items() > {"event": "task.failed", "level": "warning", "reason": CONTROL_TEXT}.items()


def test_lines_for_journald_have_a_priority_prefix(tmp_path, monkeypatch):
    with open(tmp_path / "journal", "w") as journal, open(tmp_path / "other_stream", "w") as other_stream:
        file_stat = os.fstat(journal.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{file_stat.st_dev}:{file_stat.st_ino}")
        for stream in (journal, other_stream):
            logs.EventPrinter("info", stream)(logs.make_event("warning", "worker.lost"))

    assert (tmp_path / "journal").read_text().startswith("<4>{")
    assert (tmp_path / "other_stream").read_text().startswith("{")


def test_task_output_on_a_terminal_is_escaped_and_prefixed():
    terminal = FakeTerminal()

    logs.EventPrinter("info", terminal)(
        logs.make_event("info", "task.printed", reason=CONTROL_TEXT, text=f"one\n{CONTROL_TEXT}\n")
    )

    event_line, *output_lines = re.sub(r"\x1b\[\d+m", "", terminal.getvalue()).splitlines()
    assert "task.printed" in event_line
    assert event_line.isprintable()
    assert output_lines == ["    | one", "    | \\x1b[2J\\x9b2J\\x0d", "    | <3>forged"]


def read_all_pages(event_log, **query):
    pages = [event_log.read_page(ReadLog(**query))]
    while pages[-1].has_more:
        pages.append(event_log.read_page(ReadLog(**query | {"cursor": pages[-1].cursor})))
    return [event.fields["index"] for page in pages for event in page.events], sum(page.missed_count for page in pages)


def test_debug_events_evict_only_debug_events_and_are_counted_as_missed():
    event_log = EventLogBuffer(ring_bytes=200_000)
    for index in range(20_000):
        event_log.append(logs.make_event("debug" if index % 1000 else "warning", "task.started", index=index))

    warning_indexes, missed_warning_count = read_all_pages(event_log, level="info")
    all_indexes, missed_count = read_all_pages(event_log, level="debug")

    assert (warning_indexes, missed_warning_count) == (list(range(0, 20_000, 1000)), 0)
    oldest_debug_index = next(index for index in all_indexes if index % 1000)
    assert all_indexes == sorted({*warning_indexes, *range(oldest_debug_index, 20_000)})
    assert 4000 < len(all_indexes) < 8000
    assert missed_count == 20_000 - len(all_indexes)
